// The forward pass of cross_entropy and token_logprobs: either half of it, or both at once.
#include "token_lanes.cuh"

namespace fo {

template <class Real>
using Total = Array<Real, 2>;

// The whole block must call it.
template <class Real>
FO_DEVICE void leave_total(const TokenParams<Real>& p, const Seat& seat,
                           const typename Rules<Real>::fo_token_total& own) {
  if (!p.rules.extras.total || seat.split > 0) return;
  const Team block = {1, p.unit_bits > 0 ? int(blockDim.x) : 1};
  const Real loss = block.all_reduce(own.loss, Add());
  const Total<Real> total = {{loss, block.all_reduce(own.weight, Add())}};
  if (threadIdx.x == 0) store(p.totals + (seat.unit >> p.unit_bits) * sizeof total, total);
}

template <class Lane>
FO_KERNEL(FO_RESIDENT_BLOCKS(Lane::kAccess, 0))
void statistics_kernel(FO_PARAMS(typename Lane::P) p) {
  using S = typename Lane::S;
  const Seat seat = Lane::take_seat(p);
  Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  Lane lane(p, row, seat.rank);
  typename Lane::Tile tile;
  lane.load(p, 0, tile);  // before the target, so that both waits overlap
  const auto token = open_token(p, row);
  const auto logit = meet_target(p, row, token, seat.rank, lane, seat.rank == 0);

  typename S::State others = {-p.rules.highest, 0, 0, 0};
  FO_NO_UNROLL for (int first = 0; token.counted;) {
    lane.absorb(p, token, first, tile, others);
    first += Lane::kDepth;
    if (first >= lane.cursor.packs) break;
    lane.load(p, first, tile);
  }
  lane.absorb_edges(p, token, seat.rank, others);
  typename Lane::Real score = NAN;
  if (token.counted && seat.rank == 0)
    score = S::fo_target_score(&p.rules, token, widen(logit), &others);
  join_token_team(p, seat, others, true);

  typename S::fo_token_total total = {0, 0};
  const int lanes = 1 << p.lane_bits;
  if (seat.split == 0 && (seat.lane == 0 || seat.lane < p.rules.extras.picks)) {
    row = find_token(p, seat.unit);
    if (row.width > 0 && p.rules.stops_halfway) {
      S::fo_write_partial(&p.rules, row.at, token, others, score, seat.lane, lanes);
    } else if (row.width > 0) {
      if (seat.lane > 0) score = S::fo_picked_score(&p.rules, row.at, token, 0);
      total = S::fo_write_results(&p.rules, row.at, token, others, score, seat.lane, lanes);
    }
  }
  leave_team(p);
  leave_total(p, seat, total);
}

// A thread a token.
template <class Real>
FO_KERNEL(2)
void finish_kernel(FO_PARAMS(TokenParams<Real>) p) {
  using R = Rules<Real>;
  const Seat seat = find_seat<Walk::kColumns>(p);
  const Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  const auto token = open_token(p, row);
  typename R::fo_token_total total = {0, 0};
  if (row.width > 0) {
    typename R::fo_token_state others = {-p.rules.highest, 0, 0, 0};
    Real score = NAN;
    if (token.counted) others = R::fo_merge_partials(&p.rules, row.at, token, &score);
    total = R::fo_write_results(&p.rules, row.at, token, others, score, 0, 1);
  }
  leave_total(p, seat, total);
}

template <class Real>
struct TotalParams {
  typename Rules<Real>::fo_rules rules;
  const char* totals;
  int64_t count;
};

// One block adds the totals up in a fixed order.
template <class Real>
FO_KERNEL(1)
void total_kernel(FO_PARAMS(TotalParams<Real>) p) {
  constexpr int kInFlight = 16;
  double sums[2] = {0, 0};
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (int64_t first = threadIdx.x; first < p.count; first += kInFlight * blockDim.x) {
    Total<Real> totals[kInFlight] = {};
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      const int64_t index = first + k * blockDim.x;
      if (index < p.count) totals[k] = load<Total<Real>>(p.totals + index * sizeof(Total<Real>));
    }
    FO_UNROLL for (int i = 0; i < 2; ++i) {
      sums[i] += fold<kInFlight>(Add(), [&](int k) { return double(totals[k].item[i]); });
    }
  }
  const Team block = {1, int(blockDim.x)};
  FO_UNROLL for (double& sum : sums) sum = block.all_reduce(sum, Add());
  if (threadIdx.x == 0) Rules<Real>::fo_write_total(&p.rules, sums[0], sums[1]);
}

}  // namespace fo

bool fo_cuda_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* where,
                    fo_error* error) {
  using namespace fo;
  const fo_plan& teams = plan->teams;
  return with_lane(*job, teams, [&](auto* kind) {
    using Lane = std::remove_pointer_t<decltype(kind)>;
    using Real = typename Lane::Real;
    auto p = make_token_params<Real>(*job, teams, *where);
    p.totals = p.workspace + plan->totals_offset;
    const auto start = job->options.pass == FO_TOKENS_FINISH
                           ? launch<finish_kernel<Real>, decltype(p)>
                           : launch<statistics_kernel<Lane>, decltype(p)>;
    if (teams.blocks > 0 && !start(p, shape_of(teams), *where, error)) return false;
    const LaunchShape one_block = {1, FO_MAX_THREADS, FO_MAX_THREADS * sizeof(double),
                                   1, false,          teams.early_launch};
    return !job->extras.total ||
           launch<total_kernel<Real>>(TotalParams<Real>{p.rules, p.totals, plan->totals}, one_block,
                                      *where, error);
  });
}
