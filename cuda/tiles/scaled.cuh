// Vector tiles along rows, with the options that attention scores come with.
#pragma once

#include "tiles/shifts.cuh"
#include "tiles/vector.cuh"

namespace fo {

// From the aligned words that hold it. A plan's `reserve` keeps the last of them within the row.
template <class Words>
FO_DEVICE Words load_unaligned(const char* from) {
  constexpr int kCount = sizeof(Words) / 4;
  constexpr int kEach = kCount > 1 ? 2 : 1;
  const unsigned skipped = reinterpret_cast<uintptr_t>(from) % (4 * kEach);
  uint32_t words[kCount + kEach];
  FO_UNROLL for (int i = 0; i < kCount + kEach; i += kEach) {
    const auto loaded = load<Array<uint32_t, kEach>>(from - skipped + 4 * i);
    FO_UNROLL for (int j = 0; j < kEach; ++j) words[i + j] = loaded.item[j];
  }
  if constexpr (kEach == 2) {
    FO_UNROLL for (int i = 0; i <= kCount; ++i) words[i] = skipped & 4 ? words[i + 1] : words[i];
  }
  Array<uint32_t, kCount> found;
  FO_UNROLL for (int i = 0; i < kCount; ++i) {
    found.item[i] = uint32_t((uint64_t(words[i + 1]) << 32 | words[i]) >> (8 * skipped & 31));
  }
  return same_bits<Words>(found);
}

// A tile's packs of an operand that is dense along the row, but may be out of step with it.
template <class P, class Words, int kDepth>
FO_DEVICE void load_beside(const P& p, const Cursor& cursor, int operand, int first,
                           Words (&packs)[kDepth]) {
  const int64_t step = p.operand[operand].pack_step;
  const char* from = pack_address(p, cursor, operand, first);
  if (kIsSimple<P> || p.operand[operand].form == FO_CONTIGUOUS) {
    FO_UNROLL for (int k = 0; k < kDepth; ++k, from += step) {
      packs[k] = {};
      if (k < cursor.packs - first) packs[k] = load<Words>(from);
    }
  } else if (first < cursor.packs) {
    // With no test between them, the loads are in flight together. An absent pack gets a copy.
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      if (k > 0 && k < cursor.packs - first) from += step;
      packs[k] = load_unaligned<Words>(from);
    }
    FO_UNROLL for (int k = 1; k < kDepth; ++k) {
      if (k >= cursor.packs - first) packs[k] = {};
    }
  } else {
    FO_UNROLL for (int k = 0; k < kDepth; ++k) packs[k] = {};
  }
}

// Times a positive number and under a mask.
template <class Op, class T, int kDepth = FO_VECTOR_DEPTH>
struct ScaledTile : VectorTile<Op, T, kDepth> {
  using Base = VectorTile<Op, T, kDepth>;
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

  template <class P>
  FO_DEVICE void refresh(const P& p, const Cursor& cursor, int first) {
    scale = p.scale;
    if (p.operand[FO_MASK].data) load_flags(p, cursor, FO_MASK, first);
  }

  template <class P>
  FO_DEVICE void load_flags(const P& p, const Cursor& cursor, int operand, int first) {
    load_beside(p, cursor, operand, first, flags);
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      FO_UNROLL for (uint32_t& word : flags[k].item) word = flag_true_bytes(word);
    }
  }

  // Only a sum needs this. What is written is masked on its way out.
  FO_DEVICE void hide_masked(const SliceParams<float>& p) {
    if (!p.operand[FO_MASK].data) return;
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      auto& packs = this->items[input];
      FO_UNROLL for (int k = 0; k < Base::kDepth; ++k) {
        packs[k] = masked(packs[k], k, Packed::repeating(filler<T, Op::kFiller>()));
      }
    }
  }

  template <class P>
  FO_DEVICE void load(const P& p, const Cursor& cursor, int first) {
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

// And plus a bias of the same dtype.
template <class Op, class T, int kDepth = FO_VECTOR_DEPTH>
struct BiasedTile : ScaledTile<Op, T, kDepth> {
  using Base = ScaledTile<Op, T, kDepth>;
  using Word = Pack<float, 1>;
  static constexpr fo_access kAccess = FO_BIASED;

  typename Base::Packed biases[kDepth];

  template <class P>
  FO_DEVICE void refresh(const P& p, const Cursor& cursor, int first) {
    load_beside(p, cursor, FO_BIAS, first, biases);
    if constexpr (!Op::kWeighs) Base::refresh(p, cursor, first);
  }

  template <class P>
  FO_DEVICE void load(const P& p, const Cursor& cursor, int first) {
    Base::Base::load(p, cursor, first);
    refresh(p, cursor, first);
  }

  // Or an infinite bias would make NaN of a hidden element.
  FO_DEVICE void hide_masked(const SliceParams<float>& p) {
    if (Op::kWeighs || !p.operand[FO_MASK].data) return;
    Base::hide_masked(p);
    FO_UNROLL for (int k = 0; k < kDepth; ++k) biases[k] = this->masked(biases[k], k, {});
  }

  FO_DEVICE float get(int input, int k, int v) const {
    if constexpr (Op::kWeighs) return input == 0 ? this->items[0][k][v] : biases[k][v];
    return fma(this->items[0][k][v], this->scale, biases[k][v]);
  }

  FO_DEVICE Word word(int k, int v) const { return {{{get(0, k, v)}}}; }

  FO_DEVICE float scaled(float x) const { return x; }
};

}  // namespace fo
