// The gradient of the logits, and of a scale for each token, from the saved stats.
#include "ops/tokens/portions.cuh"

namespace fo {

// A fourth block a multiprocessor leaves too few registers, and takes 5% longer.
template <class Portion>
FO_KERNEL(FO_RESIDENT_BLOCKS(Portion::kAccess, 1))
void tokens_backward_kernel(FO_PARAMS(typename Portion::P) p) {
  using S = typename Portion::S;
  const auto& rules = p.rules;
  const Seat seat = Portion::take_seat(p);
  Cursor row = find_token(p, seat.unit);
  const bool exists = row.width > 0;
  wait_for_earlier_kernels();
  Portion portion(p, row, seat.rank);
  typename Portion::Tile tile;
  // The first tile's wait overlaps the token's. Vectors wait in L2, for want of registers.
  constexpr bool kVectors = FO_MOVES_VECTORS(Portion::kAccess);
  if constexpr (kVectors) {
    FO_UNROLL for (int k = 0; k < Portion::kDepth; ++k) {
      if (k < portion.cursor.packs) prefetch(pack_address(p, portion.cursor, FO_LOGITS, k));
    }
  } else {
    portion.load(p, 0, tile);
  }
  typename S::fo_token_stats stats = {};
  if (exists) stats = S::fo_read_stats(&rules, row.at);
  auto token = open_token(p, row);
  const auto logit = meet_target(p, row, token, seat.rank, portion, false);
  if (masks_target<Portion>(p, row, token)) portion.target = kElsewhere;
  if (Portion::kMasks && exists) S::fo_recall_classes(&rules, row.at, &token);
  typename S::Map map = {};
  const bool several = S::picks_several(rules);
  typename S::fo_later_picks later = {0, 0, 0};
  if (several) {
    if (token.counted)
      later = S::fo_sum_later_picks(&rules, row.at, token, seat.lane, 1 << p.lane_bits);
    later = {seat.team.all_reduce(later.upstream, Add()), seat.team.all_reduce(later.pulls, Add()),
             seat.team.all_reduce(later.repeats, Add())};
  }
  if (exists) map = S::fo_make_map_with(&rules, row.at, token, stats, later);
  const bool repeats_target = later.repeats != 0;

  auto scale_gradient = portion.write_edges(p, token, map, row, seat.rank);
  FO_NO_UNROLL for (int first = 0; first < portion.cursor.packs; first += Portion::kDepth) {
    if (kVectors || first > 0) portion.load(p, token.counted ? first : portion.cursor.packs, tile);
    scale_gradient += portion.write(p, token, map, first, tile);
  }

  if (!several && !S::sums_gradient(rules) && portion.target == kElsewhere) return;
  row = find_token(p, seat.unit);
  if (several) {
    sync_block();  // or the lane that holds an index writes its gradient last
    if (token.counted) {
      scale_gradient += S::fo_write_picked_gradients(&rules, row.at, token, &map, repeats_target,
                                                     seat.lane, 1 << p.lane_bits);
    }
  } else if (portion.target != kElsewhere) {
    scale_gradient +=
        S::fo_write_picked_gradient(&rules, row.at, token, &map, token.target, widen(logit), 0);
  }
  if (!S::sums_gradient(rules)) return;
  scale_gradient = seat.team.all_reduce(token.counted ? scale_gradient : 0, Add());
  if (exists && seat.lane == 0) S::fo_write_scale_gradient(&rules, row.at, scale_gradient);
}

}  // namespace fo

bool fo_cuda_tokens_backward(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                             fo_error* error) {
  using namespace fo;
  const auto start = [&](auto* portion, const auto& p) {
    return launch<tokens_backward_kernel<std::remove_pointer_t<decltype(portion)>>>(
        p, shape_of(*plan), *where, error);
  };
  if (loads_weights_in_packs(*job, *plan)) return with_weighted_portion(*job, *plan, *where, start);
  if (fo_has(&job->operands, FO_CLASS_MASK))
    return with_one_of<MaskedPortions>(*job, *plan, *where, start);
  return with_writing_portion(*job, *plan, *where, start);
}
