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

// The same, times a positive number and under a mask, as attention scores come.
template <class Op, class T>
struct ScaledTile : VectorTile<Op, T> {
  using Base = VectorTile<Op, T>;
  using Packed = typename Base::Packed;
  using Flags = Array<uint32_t, Base::kWidth / 4>;
  static constexpr fo_access kAccess = FO_SCALED;

  Flags flags[Base::kDepth];
  float scale;

  FO_DEVICE Packed masked(const Packed& pack, int k, Packed otherwise) const {
    auto words = same_bits<Array<uint32_t, 4>>(pack);
    const uint32_t fill = same_bits<Array<uint32_t, 4>>(otherwise).item[0];
    FO_UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t keep = Packed::kPaired
                                ? spread_top_bits(flags[k].item[i / 2], i % 2 ? 0x3322 : 0x1100)
                                : spread_top_bits(flags[k].item[0], i * 0x1111);
      words.item[i] = (words.item[i] & keep) | (fill & ~keep);
    }
    return same_bits<Packed>(words);
  }

  FO_DEVICE void refresh(const SliceParams<float>& p, const Cursor& cursor, int first) {
    scale = p.scale;
    if (!p.operand[FO_MASK].data) return;
    const char* from = pack_address(p, cursor, FO_MASK, first);
    FO_UNROLL for (int k = 0; k < Base::kDepth; ++k, from += p.operand[FO_MASK].pack_step) {
      flags[k] = {};
      if (k < cursor.packs - first) flags[k] = fo::load<Flags>(from);
    }
    FO_UNROLL for (Flags& pack : flags) {
      FO_UNROLL for (uint32_t& word : pack.item) word = flag_true_bytes(word);
    }
  }

  // Only a sum needs this. What is written is masked on its way out.
  FO_DEVICE void hide_masked(const SliceParams<float>& p) {
    if (!p.operand[FO_MASK].data) return;
    FO_UNROLL for (auto& packs : this->items) {
      FO_UNROLL for (int k = 0; k < Base::kDepth; ++k) {
        packs[k] = masked(packs[k], k, Packed::repeating(filler<T, Op::kFiller>()));
      }
    }
  }

  FO_DEVICE void load(const SliceParams<float>& p, const Cursor& cursor, int first) {
    Base::load(p, cursor, first);
    refresh(p, cursor, first);
  }

  FO_DEVICE float scaled(float x) const { return Op::kInputs == 1 ? rounded_product(x, scale) : x; }

  FO_DEVICE float get(int input, int k, int v) const { return scaled(Base::get(input, k, v)); }

  template <class ResultAt>
  FO_DEVICE void write(const SliceParams<float>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    const Packed dropped = Packed::repeating(round_to<T>(Op::kMaskedResult));
    Base::write_packs(p, cursor, first, [&](int k) {
      const Packed pack =
          Packed::rounding([&](int v) { return result_at(k, v) * unfolded_factor<Op>(p); });
      return p.operand[FO_MASK].data ? masked(pack, k, dropped) : pack;
    });
  }
};

}  // namespace fo
