// The forward pass of cross_entropy and token_logprobs: its first half, or both at once.
#include "ops/tokens/details.cuh"
#include "ops/tokens/portions.cuh"

namespace fo {

// A mask comes with details only to be counted, for class weights, which packs then don't serve.
struct DescribingPortions {
  template <class Real>
  using Single = Masked<SinglePortion<DescribingStrips<Real>>>;
  template <class T>
  using Vector = VectorPortion<T, DescribingStrips<float, sizeof(T) == 2>>;
};

template <class Portion>
FO_KERNEL(FO_RESIDENT_BLOCKS(Portion::kAccess, 0))
void tokens_forward_kernel(FO_PARAMS(typename Portion::P) p) {
  using S = typename Portion::S;
  const Seat seat = Portion::take_seat(p);
  Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  Portion portion(p, row, seat.rank);
  typename Portion::Tile tile;
  portion.load(p, 0, tile);  // before the target, so that both waits overlap
  auto token = open_token(p, row);
  const auto logit = meet_target(p, row, token, seat.rank, portion, seat.rank == 0);
  const bool is_masked = masks_target<Portion>(p, row, token);

  auto others = S::no_state(p.rules);
  FO_NO_UNROLL for (int first = 0; token.counted && !p.resumes;) {
    portion.absorb(p, token, first, tile, others);
    first += Portion::kDepth;
    if (first >= portion.cursor.packs) break;
    portion.load(p, first, tile);
  }
  portion.absorb_edges(p, token, seat.rank, others);
  typename Portion::Real score = NAN;
  if (token.counted && seat.rank == 0) {
    score = is_masked ? S::fo_masked_target_score(&p.rules, token, &others)
                      : S::fo_target_score(&p.rules, token, widen(logit), &others);
  }
  if (!join_token_team(p, seat, others)) return;

  typename S::fo_token_total total = {0, 0};
  const int lanes = 1 << p.lane_bits;
  const int lane = S::picks_several(p.rules) ? seat.lane : 0;
  if (seat.split == 0 && seat.lane == lane && (lane == 0 || lane < p.rules.extras.picks)) {
    row = find_token(p, seat.unit);
    if constexpr (S::kDescribes) {
      if (row.width > 0 && seat.lane == 0)
        S::deliver(p.rules, row.at, token, others, token.counted && !is_masked, score);
    }
    if (row.width > 0 && p.rules.stops_halfway) {
      S::fo_write_partial(&p.rules, row.at, token, others, score, lane, lanes);
    } else if (row.width > 0) {
      if (lane > 0) score = S::fo_picked_score(&p.rules, row.at, token, 0);
      total = S::fo_write_results(&p.rules, row.at, token, others, score, lane, lanes);
    }
  }
  leave_team(p);
  const Team holders = {1, p.unit_bits > 0 ? int(blockDim.x) : 1};
  if (seat.split == 0) leave_total(p, seat.unit >> p.unit_bits, holders, total);
}

}  // namespace fo

bool fo_cuda_tokens_partial(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                            fo_error* error) {
  using namespace fo;
  const auto start = [&](auto* portion, const auto& p) {
    using Portion = std::remove_pointer_t<decltype(portion)>;
    return launch_teams<tokens_forward_kernel<Portion>>(p, Finishers::kFirstBlock, *plan, *where,
                                                        error);
  };
  if (job->extras.describes) return with_one_of<DescribingPortions>(*job, *plan, *where, start);
  if (loads_weights_in_packs(*job, *plan)) return with_weighted_portion(*job, *plan, *where, start);
  if (fo_has(&job->operands, FO_CLASS_MASK))
    return with_one_of<MaskedPortions>(*job, *plan, *where, start);
  return with_portion(*job, *plan, *where, start);
}

// The same kernel, whose rules then say to go on to the results.
bool fo_cuda_tokens_forward(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                            fo_error* error) {
  return fo_cuda_tokens_partial(job, plan, where, error);
}
