// Any dtypes and strides, with scale, bias and mask applied on the way in.
#pragma once

#include "tiles/tiles.cuh"

namespace fo {

template <class Op, class Real_, Walk kWalk>
struct GeneralTile {
  using Real = Real_;
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  static constexpr fo_access kAccess = kWide ? FO_WIDE : FO_GENERAL;
  static constexpr int kWidth = FO_SCALAR_WIDTH;
  static constexpr int kDepth = FO_GENERAL_DEPTH(kWide);
  static constexpr int kSize = kWidth * kDepth;
  static constexpr uint32_t kAll = (1U << kSize) - 1;
  using Word = Pack<Real, 1>;
  using Values = Real[kDepth][kWidth];

  Values items[Op::kValues];
  uint32_t present, kept;

  template <class Visit>
  static FO_DEVICE void for_each(Visit visit) {
    FO_UNROLL for (int i = 0; i < kSize; ++i) visit(i / kWidth, i % kWidth);
  }

  FO_DEVICE void read(const SliceParams<Real>& p, const Cursor& cursor, int operand, int first,
                      Values& values) const {
    const char* from = pack_address(p, cursor, operand, first);
    // A whole tile of fp32 is worth a second copy of the code, with no test for each element.
    if (!kWide && present == kAll && p.operand[operand].dtype == FO_F32) {
      read_elements<float, kDepth, kWidth>(p.operand[operand], from, kAll,
                                           [&](int k, int v, float item) { values[k][v] = item; });
    } else {
      read_values(p.operand[operand], from, present, values);
    }
  }

  FO_DEVICE void find_present(const Cursor& cursor, int first) {
    const int packs = min(cursor.packs - first, kDepth + 1);
    if constexpr (kWalk == Walk::kRows) {
      present = low_bits(packs > 0 ? (packs - 1) * kWidth + cursor.width : 0) & kAll;
    } else {
      present = low_bits(packs * kWidth) & low_bits(cursor.width) * (kAll / low_bits(kWidth));
    }
  }

  FO_DEVICE void find_kept(const SliceParams<Real>& p, const Cursor& cursor, int first) {
    kept = present;
    if (!Op::kWeighs && p.operand[FO_MASK].data) {
      kept = read_mask<kDepth, kWidth>(p.operand[FO_MASK], pack_address(p, cursor, FO_MASK, first),
                                       present);
    }
  }

  FO_DEVICE void apply_scale_and_bias(const SliceParams<Real>& p, const Cursor& cursor, int first) {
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

  FO_DEVICE void load(const SliceParams<Real>& p, const Cursor& cursor, int first) {
    find_present(cursor, first);
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      read(p, cursor, operand_of(input), first, items[input]);
    }
    if constexpr (Op::kWeighs) read(p, cursor, FO_WEIGHTS, first, items[1]);
    find_kept(p, cursor, first);
    if constexpr (Op::kValues == 1) apply_scale_and_bias(p, cursor, first);
    if (kept == kAll) return;
    for_each([&](int k, int v) {
      FO_UNROLL for (int input = 0; input < Op::kValues; ++input) {
        if (!has_bit(kept, k * kWidth + v)) items[input][k][v] = filler<Real, Op::kFiller>();
      }
    });
  }

  FO_DEVICE void refresh(const SliceParams<Real>& p, const Cursor& cursor, int first) {
    find_present(cursor, first);
    find_kept(p, cursor, first);
  }

  FO_DEVICE Real get(int input, int k, int v) const { return items[input][k][v]; }

  FO_DEVICE Word word(int k, int v) const { return {{{items[0][k][v]}}}; }

  FO_DEVICE Real scaled(Real x) const { return x; }

  template <class ResultAt>
  FO_DEVICE void write(const SliceParams<Real>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    Values results;
    for_each([&](int k, int v) { results[k][v] = result_at(k, v); });
    if (p.operand[FO_FACTOR].data || (!Op::kFoldsFactor && p.factored)) {
      Values factors;
      for_each([&](int k, int v) { factors[k][v] = unfolded_factor<Op>(p); });
      if (p.operand[FO_FACTOR].data) read(p, cursor, FO_FACTOR, first, factors);
      // An entry of no weight has no gradient, even where the factor is infinite.
      for_each([&](int k, int v) { results[k][v] *= results[k][v] == 0 ? 1 : factors[k][v]; });
    }
    if (kept != present) {
      const Real dropped = Op::kMaskedResult;
      for_each([&](int k, int v) {
        if (!has_bit(kept, k * kWidth + v)) results[k][v] = dropped;
      });
    }
    write_values(p.operand[FO_OUTPUT], pack_address(p, cursor, FO_OUTPUT, first), present, results);
  }
};

}  // namespace fo
