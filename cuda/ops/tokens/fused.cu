// A loss's partial states and the gradient of its logits, which may replace them, from one read.
#include "ops/tokens/portions.cuh"

namespace fo {

// As in normalise_kernel, the second half runs backwards from the tile that is still in registers.
template <class Lane>
FO_KERNEL(FO_RESIDENT_BLOCKS(Lane::kAccess, 1))
void fused_kernel(FO_PARAMS(typename Lane::P) p) {
  using S = typename Lane::S;
  constexpr bool kCaches = Lane::kAccess <= FO_SCALED;
  constexpr int kDepth = Lane::kDepth;
  const Seat seat = Lane::take_seat(p);
  Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  Lane lane(p, row, seat.rank);
  const int last = unsigned(max(lane.cursor.packs - 1, 0)) / kDepth;
  const int cached = kCaches ? min(p.cached_tiles, last) : 0;
  const auto fetch = [&](int index, typename Lane::Tile& tile) {
    if constexpr (kCaches) {
      if (index < cached) return typename Lane::Cache(p).restore(index, tile);
    }
    lane.load(p, index * kDepth, tile);
  };
  if constexpr (kCaches) typename Lane::Cache(p).start_fetch(p, lane.cursor, cached);
  typename Lane::Tile tile;
  lane.load(p, cached * kDepth, tile);
  const auto token = open_token(p, row);
  const auto logit = meet_target(p, row, token, seat.rank, lane, true);

  typename S::State others = {-p.rules.highest, 0, 0, 0};
  FO_NO_UNROLL for (int index = cached;; lane.load(p, ++index * kDepth, tile)) {
    lane.absorb(p, token, index * kDepth, tile, others);
    if (index == last) break;
  }
  if constexpr (kCaches) {
    tile.forget_widened();
    wait_for_own_copies();
    FO_NO_UNROLL for (int index = 0; index < cached; ++index) {
      typename Lane::Tile fetched;
      fetch(index, fetched);
      lane.absorb(p, token, index * kDepth, fetched, others);
    }
  }
  lane.absorb_edges(p, token, seat.rank, others);
  row = find_token(p, seat.unit);
  // Before the join, after which another lane may write over the target's logit.
  const auto score = S::fo_target_score(&p.rules, token, widen(logit), &others);
  join_token_team(p, seat, others);

  const auto map =
      S::fo_make_map(&p.rules, row.at, token, S::fo_add_target(&p.rules, token, others, score));
  if (row.width > 0 && seat.rank == 0)
    S::fo_write_partial(&p.rules, row.at, token, others, score, 0, 1);
  lane.write_edges(p, token, map, row, seat.rank);
  FO_NO_UNROLL for (int index = last;; fetch(--index, tile)) {
    lane.write(p, token, map, index * kDepth, tile);
    if (index == 0) break;
  }
  if (lane.target != kElsewhere) {
    row = find_token(p, seat.unit);
    S::fo_write_picked_gradient(&p.rules, row.at, token, &map, token.target, widen(logit), 0);
  }
  leave_team(p);
}

}  // namespace fo

bool fo_cuda_tokens_fused(const fo_token_job* job, const fo_token_plan* plan,
                          const fo_launch* where, fo_error* error) {
  using namespace fo;
  return with_lane(*job, *plan, *where, [&](auto* lane, const auto& p) {
    return launch<fused_kernel<std::remove_pointer_t<decltype(lane)>>>(p, shape_of(plan->teams),
                                                                       *where, error);
  });
}
