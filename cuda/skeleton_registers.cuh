// The registers strategy: an axis so short that one tile holds a thread's slices whole.
#pragma once

#include "skeleton_team.cuh"

namespace fo {

// Left alone, the compiler takes up to twice the registers that the tile needs.
template <class Op, class Tile>
constexpr int resident_blocks_for() {
  constexpr int held = Op::kInputs * Tile::kDepth * 4 + (Op::kMaps ? 3 * Tile::kWidth + 8 : 0);
  return held <= 32 ? 4 : held <= 48 ? 3 : held <= 80 ? 2 : 1;
}

template <class Op, class Tile>
FO_KERNEL((resident_blocks_for<Op, Tile>()))
void registers_kernel(FO_PARAMS(Params<float>) p) {
  using State = typename Op::template State<float>;
  const int64_t unit = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  Cursor cursor = find_unit<Walk::kColumns, Tile::kWidth>(p, unit);
  cursor.packs = int(p.dims[kAxis].size);
  wait_for_earlier_kernels();
  if (cursor.width == 0) return;

  if constexpr (Op::kMaps) Op::prefetch_slices(p, cursor);
  Tile tile;
  tile.load(p, cursor, 0);
  State states[Tile::kWidth];
  FO_UNROLL for (int v = 0; v < Tile::kWidth; ++v) {
    states[v] = State::of(p, TileBatch<Tile, Tile::kWidth>{tile, v});
  }
  if constexpr (Op::kMaps) {
    if constexpr (Tile::kAccess == FO_VECTOR) tile.forget_widened();
    typename Op::template Map<float> maps[Tile::kWidth];
    Op::make_maps(p, cursor, states, maps);
    map_tile(p, cursor, 0, tile, maps);
  } else {
    Op::finish(p, cursor, states);
  }
}

}  // namespace fo
