// The strategies for an axis so short that one tile a thread holds it: no loop and no cache.
#pragma once

#include "skeletons/team.cuh"

namespace fo {

// Left alone, the compiler takes up to twice the registers that the tile needs.
template <class Op, class Tile, int kSlices>
constexpr int resident_blocks_for() {
  constexpr int held = int(sizeof(Tile) - sizeof(Tile::items)) / 4 +
                       Op::kInputs * Tile::kDepth * 4 + (Op::kMaps ? 3 * kSlices + 8 : 0);
  if (held <= 16 && kSlices > 4) return 5;
  return held <= 16 ? 6 : held <= 32 ? 4 : held <= 48 ? 3 : held <= 80 ? 2 : 1;
}

template <class Op, int kSlices, class Tile, class Unite>
FO_DEVICE void finish_tile(const SliceParams<float>& p, const Cursor& unit, const Cursor& cursor,
                           bool leads, Unite unite) {
  using State = typename Op::template State<float>;
  if constexpr (Op::kMaps) Op::prefetch_slices(p, unit);
  Tile tile;
  tile.load(p, cursor, 0);
  if constexpr (FO_SCALES_VECTORS(Tile::kAccess)) tile.hide_masked(p);
  State states[kSlices];
  FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s] =
      State::of(TileBatch<Tile, kSlices>{tile, s});
  unite(states);
  if constexpr (Op::kMaps) {
    if constexpr (FO_MOVES_VECTORS(Tile::kAccess)) tile.forget_widened();
    typename Op::template Map<float> maps[kSlices];
    Op::make_maps(p, unit, states, maps);
    map_tile(p, cursor, 0, tile, maps);
  } else if (leads) {
    Op::finish(p, unit, states);
  }
}

// A thread holds a few neighbouring slices whole.
template <class Op, class Tile>
FO_KERNEL((resident_blocks_for<Op, Tile, Tile::kWidth>()))
void registers_kernel(FO_PARAMS(SliceParams<float>) p) {
  const int64_t unit = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  Cursor cursor = find_unit<Walk::kColumns, Tile::kWidth>(p, unit);
  cursor.packs = int(p.dims[kAxis].size);
  wait_for_earlier_kernels();
  if (cursor.width > 0) finish_tile<Op, Tile::kWidth, Tile>(p, cursor, cursor, true, [](auto&) {});
}

// Part of a warp holds an aligned row.
template <class Op, class Tile>
FO_KERNEL((resident_blocks_for<Op, Tile, 1>()))
void short_rows_kernel(FO_PARAMS(SimpleRows) p) {
  const Seat seat = find_seat<Walk::kRows>(p);
  const Cursor unit = find_unit<Walk::kRows, Tile::kWidth>(p, seat.unit);
  const Cursor cursor = find_packs<Walk::kRows, Tile::kWidth>(p, unit, seat.lane, 0);
  wait_for_earlier_kernels();
  finish_tile<Op, 1, Tile>(p, unit, cursor, seat.lane == 0, [&](auto& states) {
    Op::template State<float>::unite(states, WarpTeam{1, seat.team.span});
  });
}

}  // namespace fo
