// Aligned 16-byte packs of one dtype.
#pragma once

#include "tiles/tiles.cuh"

namespace fo {

template <class Op, class T, int kDepth_ = FO_VECTOR_DEPTH>
struct VectorTile {
  using Real = float;
  static constexpr fo_access kAccess = FO_VECTOR;
  static constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  static constexpr int kDepth = kDepth_;
  using Packed = Pack<T, kWidth>;
  using Word = Pack<T, 4 / sizeof(T)>;

  Packed items[Op::kInputs][kDepth];

  template <class P>
  FO_DEVICE void load(const P& p, const Cursor& cursor, int first) {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      const char* from = pack_address(p, cursor, operand_of(input), first);
      FO_UNROLL for (int k = 0; k < kDepth; ++k, from += p.operand[operand_of(input)].pack_step) {
        items[input][k] = Packed::repeating(filler<T, Op::kFiller>());
        if (k < cursor.packs - first) items[input][k] = fo::load<Packed>(from);
      }
    }
  }

  template <class P>
  FO_DEVICE void refresh(const P&, const Cursor&, int) {}

  // `kept` has a bit for each pack.
  FO_DEVICE void hide_all_but(uint32_t kept) {
    FO_UNROLL for (int i = 0; i < Op::kInputs * kDepth; ++i) {
      if (!has_bit(kept, i % kDepth))
        items[i / kDepth][i % kDepth] = Packed::repeating(filler<T, Op::kFiller>());
    }
  }

  FO_DEVICE float get(int input, int k, int v) const { return items[input][k][v]; }

  FO_DEVICE Word word(int k, int i) const { return {{{items[0][k].words.item[i]}}}; }

  FO_DEVICE float scaled(float x) const { return x; }

  // Widened copies kept from the first pass would take twice the registers.
  FO_DEVICE void forget_widened() {
    if constexpr (Packed::kPaired) {
      FO_UNROLL for (int i = 0; i < Op::kInputs * kDepth; ++i) {
        FO_UNROLL for (uint32_t& word : items[i / kDepth][i % kDepth].words.item)
            forget_origin(word);
      }
    }
  }

  template <class P, class PackAt>
  static FO_DEVICE void write_packs(const P& p, const Cursor& cursor, int first, PackAt pack_at) {
    char* to = pack_address(p, cursor, FO_OUTPUT, first);
    FO_UNROLL for (int k = 0; k < kDepth; ++k, to += p.operand[FO_OUTPUT].pack_step) {
      if (k < cursor.packs - first) store(to, pack_at(k));
    }
  }

  template <class P, class ResultAt>
  FO_DEVICE void write(const P& p, const Cursor& cursor, int first, ResultAt result_at) const {
    write_packs(p, cursor, first,
                [&](int k) { return Packed::rounding([&](int v) { return result_at(k, v); }); });
  }
};

}  // namespace fo
