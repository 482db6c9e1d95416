// A tile is what a thread moves at once: kDepth packs of kWidth elements, of each input.
//
// Each kind (tile_*.cuh) has load(p, cursor, first_pack), get(input, k, v), and write(p, cursor,
// first_pack, f), which stores f(k, v) for the elements that exist. `items` is all that must
// survive between two passes: refresh(p, cursor, first_pack) completes a tile from it.
#pragma once

#include "fold.cuh"
#include "operands.cuh"

namespace fo {

FO_DEVICE constexpr int operand_of(int input) { return input == 0 ? FO_INPUT : FO_UPSTREAM; }

template <class Real>
FO_DEVICE char* pack_address(const Params<Real>& p, const Cursor& cursor, int operand, int pack) {
  return cursor.at[operand] + unsigned(pack) * p.operand[operand].pack_step;
}

template <class Op, class Real>
FO_DEVICE Real unfolded_factor(const Params<Real>& p) {
  return Op::kFoldsFactor ? 1 : p.factor;
}

// The part of a tile that belongs to one of its kSlices slices.
template <class Tile, int kSlices>
struct TileBatch {
  static constexpr int kEach = Tile::kWidth / kSlices;  // elements from each pack
  static constexpr int kCount = Tile::kDepth * kEach;
  const Tile& tile;
  int slice;

  FO_DEVICE auto get(int input, int i) const {
    return tile.get(input, i / kEach, slice + i % kEach);
  }

  // Vectors are compared as they lie, which takes half the instructions for 16 bits.
  FO_DEVICE auto largest() const {
    if constexpr (Tile::kAccess <= FO_SCALED) {
      const auto best = fold<Tile::kDepth>(Larger(), [&](int k) { return tile.items[0][k]; });
      return fold<kEach>(Larger(), [&](int v) { return tile.value_of(best, slice + v); });
    } else {
      return fold<kCount>(Larger(), [&](int i) { return get(0, i); });
    }
  }

  template <class Real>
  FO_DEVICE Real largest(Real (&others)[kCount - 1]) const {
    if constexpr (Tile::kAccess <= FO_SCALED) {
      typename Tile::Packed beaten[Tile::kDepth - 1];
      const auto best = knock_out<Tile::kDepth>(beaten, [&](int k) { return tile.items[0][k]; });
      FO_UNROLL for (int i = 0; i < kCount - kEach; ++i) {
        others[kEach - 1 + i] = tile.value_of(beaten[i / kEach], slice + i % kEach);
      }
      return knock_out<kEach>(others, [&](int v) { return tile.value_of(best, slice + v); });
    } else {
      return knock_out<kCount>(others, [&](int i) { return get(0, i); });
    }
  }
};

}  // namespace fo
