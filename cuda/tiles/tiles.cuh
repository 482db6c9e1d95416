// A tile is what a thread moves at once: kDepth packs of kWidth elements, of each input.
//
// Each kind has load(p, cursor, first_pack), get(input, k, v), and write(p, cursor,
// first_pack, f), which stores f(k, v) for the elements that exist. `items` is all that must
// survive between two passes: refresh(p, cursor, first_pack) completes a tile from it.
// Elements are compared a Word at a time, which for 16 bits is two: word(k, i) is input 0's, as it
// lies in memory, and scaled(x) takes one of its elements to what get() gives.
#pragma once

#include "device/fold.cuh"
#include "device/operands.cuh"

namespace fo {

FO_DEVICE constexpr int operand_of(int input) { return input == 0 ? FO_INPUT : FO_SECOND_INPUT; }

template <class P>
FO_DEVICE char* pack_address(const P& p, const Cursor& cursor, int operand, int pack) {
  return cursor.at[operand] + unsigned(pack) * p.operand[operand].pack_step;
}

template <class Op, class Real>
FO_DEVICE Real unfolded_factor(const SliceParams<Real>& p) {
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

  FO_DEVICE auto largest() const {
    const Word best = fold<kWords>(Larger(), [&](int i) { return word(i); });
    return fold<kInWord>(Larger(), [&](int v) { return value_of(best, v); });
  }

  template <class Real>
  FO_DEVICE Real largest(Real* others) const {
    Word beaten[kWords > 1 ? kWords - 1 : 1];
    const Word best = knock_out<kWords>(beaten, [&](int i) { return word(i); });
    FO_UNROLL for (int i = 0; i < kCount - kInWord; ++i) {
      others[kInWord - 1 + i] = value_of(beaten[i / kInWord], i % kInWord);
    }
    return knock_out<kInWord>(others, [&](int v) { return value_of(best, v); });
  }

 private:
  using Word = typename Tile::Word;
  static constexpr int kWordWidth = Word::kPaired ? 2 : 1;
  static constexpr int kInWord = kEach < kWordWidth ? kEach : kWordWidth;  // of this slice
  static constexpr int kWords = kCount / kInWord;

  FO_DEVICE Word word(int i) const {
    return tile.word(i * kInWord / kEach, (slice + i * kInWord % kEach) / kWordWidth);
  }

  FO_DEVICE auto value_of(const Word& word, int v) const {
    return tile.scaled(word[slice % kWordWidth + v]);
  }
};

}  // namespace fo
