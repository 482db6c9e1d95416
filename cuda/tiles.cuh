// The ways in which a thread moves a tile: kDepth packs of kWidth elements, of each input.
//
// Each has load(p, cursor, first_pack), get(input, k, v), and write(p, cursor, first_pack, f),
// which stores f(k, v) for the elements that exist. `items` is all that must survive between two
// passes.
#pragma once

#include "fold.cuh"
#include "operands.cuh"

namespace fo {

FO_DEVICE constexpr int operand_of(int input) { return input == 0 ? FO_INPUT : FO_UPSTREAM; }

template <class Real>
FO_DEVICE char* pack_address(const Params<Real>& p, const Cursor& cursor, int operand, int pack) {
  return cursor.at[operand] + unsigned(pack) * p.operand[operand].pack_step;
}

// Aligned 16-byte packs of one dtype.
template <class Op, class T, int kDepth_ = FO_VECTOR_DEPTH>
struct VectorTile {
  using Real = float;
  static constexpr fo_access kAccess = FO_VECTOR;
  static constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  static constexpr int kDepth = kDepth_;
  using Packed = Pack<T, kWidth>;

  Packed items[Op::kInputs][kDepth];

  FO_DEVICE void load(const Params<float>& p, const Cursor& cursor, int first) {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      const char* from = pack_address(p, cursor, operand_of(input), first);
      FO_UNROLL for (int k = 0; k < kDepth; ++k, from += p.operand[operand_of(input)].pack_step) {
        items[input][k] = Packed::repeating(filler<T, Op::kFiller>());
        if (k < cursor.packs - first) items[input][k] = fo::load<Packed>(from);
      }
    }
  }

  FO_DEVICE void refresh(const Params<float>&, const Cursor&, int) {}

  FO_DEVICE float get(int input, int k, int v) const { return items[input][k][v]; }

  FO_DEVICE float largest_at(int v) const {
    return fold<kDepth>([](Packed a, Packed b) { return a.larger(b); },
                        [&](int k) { return items[0][k]; })[v];
  }

  // Widened copies kept from the first pass would take twice the registers.
  FO_DEVICE void forget_widened() {
    if constexpr (Packed::kPaired) {
      FO_UNROLL for (int i = 0; i < Op::kInputs * kDepth; ++i) {
        FO_UNROLL for (uint32_t& word : items[i / kDepth][i % kDepth].words.item)
            forget_origin(word);
      }
    }
  }

  template <class ResultAt>
  FO_DEVICE void write(const Params<float>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    char* to = pack_address(p, cursor, FO_OUTPUT, first);
    FO_UNROLL for (int k = 0; k < kDepth; ++k, to += p.operand[FO_OUTPUT].pack_step) {
      if (k < cursor.packs - first) {
        store(to, Packed::rounding([&](int v) { return result_at(k, v); }));
      }
    }
  }
};

// Columns of one dtype, an element at a time.
template <class Op, class T, int kDepth_ = FO_SCALAR_DEPTH(sizeof(T), Op::kInputs),
          int kWidth_ = FO_SCALAR_WIDTH>
struct ScalarTile {
  using Real = float;
  static constexpr fo_access kAccess = FO_SCALAR;
  static constexpr int kWidth = kWidth_;
  static constexpr int kDepth = kDepth_;

  T items[Op::kInputs][kDepth][kWidth];

  // Calls visit(k, v, address) for the elements that exist. Whole packs woven by warp, the usual
  // case on a long line, get constant offsets: that halves the instructions for an access.
  template <class Visit>
  static FO_DEVICE void for_each(const Params<float>& p, const Cursor& cursor, int operand,
                                 int first, Visit visit) {
    constexpr int64_t kWovenStep = FO_WARP * sizeof(T);
    const Operand& steps = p.operand[operand];
    char* pack = pack_address(p, cursor, operand, first);
    if (kWidth == 1 || (cursor.width == kWidth && steps.element_step == kWovenStep)) {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, pack = settled(pack + steps.pack_step)) {
        FO_UNROLL for (int v = 0; v < kWidth; ++v) {
          if (k < cursor.packs - first) visit(k, v, pack + v * kWovenStep);
        }
      }
    } else {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, pack = settled(pack + steps.pack_step)) {
        const int width = k < cursor.packs - first ? cursor.width : 0;
        char* element = pack;
        FO_UNROLL for (int v = 0; v < kWidth;
                       ++v, element = settled(element + steps.element_step)) {
          if (v < width) visit(k, v, element);
        }
      }
    }
  }

  FO_DEVICE void load(const Params<float>& p, const Cursor& cursor, int first) {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      FO_UNROLL for (int i = 0; i < kDepth * kWidth; ++i) {
        items[input][i / kWidth][i % kWidth] = filler<T, Op::kFiller>();
      }
      for_each(p, cursor, operand_of(input), first,
               [&](int k, int v, const char* from) { items[input][k][v] = fo::load<T>(from); });
    }
  }

  FO_DEVICE void refresh(const Params<float>&, const Cursor&, int) {}

  FO_DEVICE float get(int input, int k, int v) const { return widen(items[input][k][v]); }

  template <class ResultAt>
  FO_DEVICE void write(const Params<float>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    for_each(p, cursor, FO_OUTPUT, first,
             [&](int k, int v, char* to) { store(to, round_to<T>(result_at(k, v))); });
  }
};

// Any dtypes and strides, with scale, bias and mask applied on the way in.
template <class Op, class Real_, Walk kWalk>
struct GeneralTile {
  using Real = Real_;
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  static constexpr fo_access kAccess = kWide ? FO_WIDE : FO_GENERAL;
  static constexpr int kWidth = FO_SCALAR_WIDTH;
  static constexpr int kDepth = FO_GENERAL_DEPTH(kWide);
  static constexpr int kSize = kWidth * kDepth;
  static constexpr uint32_t kAll = (1U << kSize) - 1;
  using Values = Real[kDepth][kWidth];

  Values items[Op::kInputs];
  uint32_t present, kept;

  template <class Visit>
  static FO_DEVICE void for_each(Visit visit) {
    FO_UNROLL for (int i = 0; i < kSize; ++i) visit(i / kWidth, i % kWidth);
  }

  FO_DEVICE void read(const Params<Real>& p, const Cursor& cursor, int operand, int first,
                      Values& values) const {
    read_values(p.operand[operand], pack_address(p, cursor, operand, first), present, values);
  }

  FO_DEVICE void find_present(const Cursor& cursor, int first) {
    const int packs = min(cursor.packs - first, kDepth + 1);
    if constexpr (kWalk == Walk::kRows) {
      present = low_bits(packs > 0 ? (packs - 1) * kWidth + cursor.width : 0) & kAll;
    } else {
      present = low_bits(packs * kWidth) & low_bits(cursor.width) * (kAll / low_bits(kWidth));
    }
  }

  FO_DEVICE void find_kept(const Params<Real>& p, const Cursor& cursor, int first) {
    kept = present;
    if (p.operand[FO_MASK].data) {
      kept = read_mask<kDepth, kWidth>(p.operand[FO_MASK], pack_address(p, cursor, FO_MASK, first),
                                       present);
    }
  }

  FO_DEVICE void apply_scale_and_bias(const Params<Real>& p, const Cursor& cursor, int first) {
    Values& z = items[0];
    Values other;
    if (p.operand[FO_SCALE].data) {
      read(p, cursor, FO_SCALE, first, other);
      for_each([&](int k, int v) { z[k][v] *= other[k][v]; });
    }
    if (p.operand[FO_BIAS].data) {
      read(p, cursor, FO_BIAS, first, other);
      for_each([&](int k, int v) { z[k][v] = fma(z[k][v], p.scale, other[k][v]); });
    } else if (p.scaled) {
      for_each([&](int k, int v) { z[k][v] *= p.scale; });
    }
    // An fp32 job comes here for its many dims. Its stats must hold the maximum exactly.
    if (kWide && p.operand[FO_STATS].data && p.operand[FO_STATS].dtype != FO_F64) {
      for_each([&](int k, int v) { z[k][v] = float(z[k][v]); });
    }
  }

  FO_DEVICE void load(const Params<Real>& p, const Cursor& cursor, int first) {
    find_present(cursor, first);
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      read(p, cursor, operand_of(input), first, items[input]);
    }
    find_kept(p, cursor, first);
    if constexpr (Op::kInputs == 1) apply_scale_and_bias(p, cursor, first);
    if (kept == kAll) return;
    for_each([&](int k, int v) {
      FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
        if (!has_bit(kept, k * kWidth + v)) items[input][k][v] = filler<Real, Op::kFiller>();
      }
    });
  }

  // Completes a tile whose items came back from shared memory.
  FO_DEVICE void refresh(const Params<Real>& p, const Cursor& cursor, int first) {
    find_present(cursor, first);
    find_kept(p, cursor, first);
  }

  FO_DEVICE Real get(int input, int k, int v) const { return items[input][k][v]; }

  template <class ResultAt>
  FO_DEVICE void write(const Params<Real>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    Values results;
    for_each([&](int k, int v) { results[k][v] = result_at(k, v); });
    if (p.operand[FO_FACTOR].data || p.factored) {
      Values factors;
      for_each([&](int k, int v) { factors[k][v] = p.factor; });
      if (p.operand[FO_FACTOR].data) read(p, cursor, FO_FACTOR, first, factors);
      // An entry of no weight has no gradient, even where the factor is infinite.
      for_each([&](int k, int v) { results[k][v] *= results[k][v] == 0 ? 1 : factors[k][v]; });
    }
    if (kept != present) {
      const Real dropped = Op::masked_result(p);
      for_each([&](int k, int v) {
        if (!has_bit(kept, k * kWidth + v)) results[k][v] = dropped;
      });
    }
    write_values(p.operand[FO_OUTPUT], pack_address(p, cursor, FO_OUTPUT, first), present, results);
  }
};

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
    if constexpr (Tile::kAccess == FO_VECTOR) {
      return fold<kEach>(Larger(), [&](int v) { return tile.largest_at(slice + v); });
    } else {
      return fold<kCount>(Larger(), [&](int i) { return get(0, i); });
    }
  }
};

}  // namespace fo
