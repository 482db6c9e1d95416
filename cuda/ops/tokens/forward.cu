// The forward pass of cross_entropy and token_logprobs: either half of it, or both at once.
#include "ops/tokens/portions.cuh"

namespace fo {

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
  FO_NO_UNROLL for (int first = 0; token.counted && !p.resumes;) {
    lane.absorb(p, token, first, tile, others);
    first += Lane::kDepth;
    if (first >= lane.cursor.packs) break;
    lane.load(p, first, tile);
  }
  lane.absorb_edges(p, token, seat.rank, others);
  typename Lane::Real score = NAN;
  if (token.counted && seat.rank == 0)
    score = S::fo_target_score(&p.rules, token, widen(logit), &others);
  if (!join_token_team(p, seat, others)) return;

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
  const Team holders = {1, p.unit_bits > 0 ? int(blockDim.x) : 1};
  if (seat.split == 0) leave_total(p, seat.unit >> p.unit_bits, holders, total);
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
  leave_total(p, blockIdx.x, {1, int(blockDim.x)}, total);
}

}  // namespace fo

bool fo_cuda_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* where,
                    fo_error* error) {
  using namespace fo;
  return with_lane(*job, *plan, *where, [&](auto* lane, const auto& p) {
    using Lane = std::remove_pointer_t<decltype(lane)>;
    const fo_plan& teams = plan->teams;
    if (p.rules.finishes)
      return launch<finish_kernel<typename Lane::Real>>(p, shape_of(teams), *where, error);
    return launch_teams<statistics_kernel<Lane>>(p, Finishers::kFirstBlock, teams, *where, error);
  });
}
