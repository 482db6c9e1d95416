// A bias and a mask that all of a thread's slices share, with a positive number as scale.
#pragma once

#include "tiles/tiles.cuh"

namespace fo {

// Adding this changes nothing, not even the sign of a zero.
constexpr float kNoBias = -0.0F;

// Those of one place on the axis.
struct alignas(8) Shift {
  float bias;
  uint32_t kept;  // all bits or none

  // As it lies in memory. Nothing waits for the loads until `of` takes it.
  struct Raw {
    uint32_t bias = 0, flag = 1;
  };

  static FO_DEVICE Raw fetch(const SliceParams<float>& p, const Cursor& slice, int64_t place) {
    const auto at = [&](int operand) {
      return slice.at[operand] + place * p.dims[kAxis].stride[operand];
    };
    Raw raw;
    if (p.operand[FO_MASK].data) raw.flag = load<uint8_t>(at(FO_MASK));
    if (p.operand[FO_BIAS].data) {
      raw.bias = p.operand[FO_BIAS].dtype == FO_F32 ? load<uint32_t>(at(FO_BIAS))
                                                    : load<uint16_t>(at(FO_BIAS));
    }
    return raw;
  }

  static FO_DEVICE Shift of(const SliceParams<float>& p, const Raw& raw) {
    const int dtype = p.operand[FO_BIAS].dtype;
    const float bias = dtype == FO_F32   ? same_bits<float>(raw.bias)
                       : dtype == FO_F16 ? widen(Half(raw.bias))
                                         : widen(BFloat(raw.bias));
    return {p.operand[FO_BIAS].data ? bias : kNoBias, raw.flag ? ~0U : 0};
  }

  static FO_DEVICE Shift read(const SliceParams<float>& p, const Cursor& slice, int64_t place) {
    return of(p, fetch(p, slice, place));
  }

  FO_DEVICE float or_else(float value, float otherwise) const {
    return same_bits<float>((same_bits<uint32_t>(value) & kept) |
                            (same_bits<uint32_t>(otherwise) & ~kept));
  }

  template <class Op>
  FO_DEVICE float score(const SliceParams<float>& p, float element) const {
    return Op::kInputs == 1 ? fma(element, p.scale, bias) : element;
  }

  // One of an element's values, for a sum.
  template <class Op>
  FO_DEVICE float summed(const SliceParams<float>& p, int value, float element) const {
    if constexpr (Op::kWeighs) return value == 0 ? element : bias;
    return or_else(score<Op>(p, element), filler<float, Op::kFiller>());
  }

  template <class Op>
  FO_DEVICE float written(const SliceParams<float>& p, float result) const {
    return or_else(result * unfolded_factor<Op>(p), Op::kMaskedResult);
  }
};

static_assert(sizeof(Shift) == FO_SHIFT_BYTES);

// Those of a tile whose packs lie across the axis.
template <int kDepth>
struct PackShifts {
  float bias[kDepth];
  uint32_t kept;  // a bit for each pack

  template <class ShiftAt>
  FO_DEVICE void take(ShiftAt shift_at) {
    kept = 0;
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      const Shift shift = shift_at(k);
      bias[k] = shift.or_else(shift.bias, kNoBias);
      kept |= shift.kept & 1U << k;
    }
  }

  // An operand's pack_step leads from pack to pack, and `count` of these exist.
  FO_DEVICE void load(const SliceParams<float>& p, const char* biases, const char* mask,
                      int count) {
    kept = low_bits(min(count, kDepth));
    const uint32_t present = kept;
    FO_UNROLL for (float& each : bias) each = kNoBias;
    if (p.operand[FO_MASK].data) {
      read_elements<Bool, kDepth, 1>(p.operand[FO_MASK], mask, present, [&](int k, int, Bool flag) {
        if (flag == Bool(0)) kept &= ~(1U << k);
      });
    }
    if (!p.operand[FO_BIAS].data) return;
    with_dtype<float>(p.operand[FO_BIAS].dtype, [&](auto type) {
      read_elements<decltype(type), kDepth, 1>(p.operand[FO_BIAS], biases, present,
                                               [&](int k, int, auto item) {
                                                 if (has_bit(kept, k)) bias[k] = widen(item);
                                               });
    });
  }
};

// A vector or a scalar tile of such packs.
template <class Op, class Base>
struct ShiftedTile : Base {
  using Word = Pack<float, 1>;
  PackShifts<Base::kDepth> shifts;
  float scale;

  FO_DEVICE void load(const SliceParams<float>& p, const Cursor& cursor, int first) {
    Base::load(p, cursor, first);
    shifts.load(p, pack_address(p, cursor, FO_BIAS, first), pack_address(p, cursor, FO_MASK, first),
                cursor.packs - first);
    scale = p.scale;
    if (p.operand[FO_MASK].data) this->hide_all_but(shifts.kept);
  }

  FO_DEVICE float get(int input, int k, int v) const {
    if constexpr (Op::kWeighs) return input == 0 ? Base::get(0, k, v) : shifts.bias[k];
    const float element = Base::get(input, k, v);
    return Op::kInputs == 1 ? fma(element, scale, shifts.bias[k]) : element;
  }

  FO_DEVICE Word word(int k, int v) const { return {{{get(0, k, v)}}}; }

  template <class ResultAt>
  FO_DEVICE void write(const SliceParams<float>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    Base::write(p, cursor, first, [&](int k, int v) {
      return has_bit(shifts.kept, k) ? result_at(k, v) * unfolded_factor<Op>(p) : Op::kMaskedResult;
    });
  }
};

}  // namespace fo
