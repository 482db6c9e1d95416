// A loss's partial states and the gradient of its logits, which may replace them, from one read.
#include "ops/tokens/portions.cuh"
#include "skeletons/two_passes.cuh"

namespace fo {

template <class Portion>
FO_KERNEL(FO_RESIDENT_BLOCKS(Portion::kAccess, 1))
void tokens_fused_kernel(FO_PARAMS(typename Portion::P) p) {
  using S = typename Portion::S;
  using Tile = typename Portion::Tile;
  const Seat seat = Portion::take_seat(p);
  Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  Portion portion(p, row, seat.rank);
  const TwoPasses<typename Portion::Cache, Portion::kDepth> passes(p, portion.cursor);
  const auto load = [&](int first, Tile& tile) { portion.load(p, first, tile); };
  Tile tile;
  load(passes.first_pack(), tile);  // before the target, so that both waits overlap
  const auto token = open_token(p, row);
  const auto logit = meet_target(p, row, token, seat.rank, portion, true);

  auto others = S::no_state(p.rules);
  passes.template sum<true>(p, portion.cursor, false, tile, load, [&](int first, Tile& each) {
    portion.absorb(p, token, first, each, others);
  });
  portion.absorb_edges(p, token, seat.rank, others);
  row = find_token(p, seat.unit);
  // Before the join, after which another lane may write over the target's logit.
  const auto score = S::fo_target_score(&p.rules, token, widen(logit), &others);
  if (p.join == FO_CLUSTER) release_to_cluster();
  join_token_team(p, seat, others);

  const auto map = S::fo_make_map_of_one(&p.rules, row.at, token,
                                         S::fo_add_target(&p.rules, token, others, score));
  if (row.width > 0 && seat.rank == 0 && p.rules.has[FO_TOKEN_STATS])
    S::fo_write_partial(&p.rules, row.at, token, others, score, 0, 1);
  portion.write_edges(p, token, map, row, seat.rank);
  passes.map(p, portion.cursor, tile, load,
             [&](int first, Tile& each) { portion.write(p, token, map, first, each); });
  if (portion.target != kElsewhere) {
    row = find_token(p, seat.unit);
    S::fo_write_picked_gradient(&p.rules, row.at, token, &map, token.target, widen(logit), 0);
  }
  leave_team(p);
}

}  // namespace fo

bool fo_cuda_tokens_fused(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                          fo_error* error) {
  using namespace fo;
  return with_writing_portion(*job, *plan, *where, [&](auto* portion, const auto& p) {
    return launch<tokens_fused_kernel<std::remove_pointer_t<decltype(portion)>>>(p, shape_of(*plan),
                                                                                 *where, error);
  });
}
