// How a merge's kernels find a row of any state, and move a thread's share of it.
#pragma once

#include "device/operands.cuh"
#include "device/states.cuh"

namespace fo {

template <class Real>
struct MergeParams {
  int64_t rows, head;
  int ndim, parts;
  int head_lanes, part_lanes, splits, rows_a_block;
  int slot_bits;           // log2 of the threads that have the same part lane
  uint32_t lanes_inverse;  // slot * this >> 16 is slot / head_lanes
  uint64_t line_inverse;   // the largest number over the size of the rows' innermost dim
  bool aligned, in_place;
  Real log2_base;
  fo_states inputs, merged, gradients;
  const int64_t* spilled;  // the table, if it is too long for the array below
  int64_t table[FO_MERGE_TABLE_WORDS];
};

// Of a row, in bytes.
struct Offsets {
  int64_t values, lse;
};

// One state's share of one row.
struct Place {
  char* values;
  char* lse;
  int64_t head_stride;
  int values_dtype, lse_dtype;
};

// Element is the parts' type if they all have one layout, aligned, with fp32 LSEs. Else it is void.
template <class Real_, class Element>
class MergeRow {
 public:
  using Real = Real_;
  static constexpr bool kUniform = !std::is_void_v<Element>;
  static constexpr int kShare = FO_MERGE_SHARE(sizeof(Real) == sizeof(double));
  static constexpr int kWidth =
      std::is_same_v<Element, Half> || std::is_same_v<Element, BFloat> ? 8 : 4;
  static constexpr int kDepth = kShare / kWidth;
  using Values = Real[kDepth][kWidth];

  // A part's share as loaded. Nothing waits for it until get().
  struct Packed {
    Pack<std::conditional_t<kUniform, Element, float>, kWidth> packs[kDepth];
    FO_DEVICE Real get(int k, int v) const { return packs[k][v]; }
  };
  struct Converted {
    Values values;
    FO_DEVICE Real get(int k, int v) const { return values[k][v]; }
  };
  using Share = std::conditional_t<kUniform, Packed, Converted>;

  FO_DEVICE MergeRow(const MergeParams<Real>& p, int64_t row, int lane)
      : p_(p), row_(row), lane_(lane) {
    shared_ = offsets(p.inputs.layout);
  }

  template <class Visit>
  static FO_DEVICE void for_each(Visit visit) {
    FO_UNROLL for (int i = 0; i < kShare; ++i) visit(i / kWidth, i % kWidth);
  }

  FO_DEVICE Offsets offsets(int layout) const {
    Offsets total = {0, 0};
    const auto step = [&](int d, int64_t count) {
      total.values += count * word(layout + FO_ROW_STRIDES + 2 * d);
      total.lse += count * word(layout + FO_ROW_STRIDES + 2 * d + 1);
    };
    if (p_.ndim <= 1) {
      if (p_.ndim == 1) step(0, row_);
      return total;
    }
    uint64_t index = line();
    step(0, row_ - index * word(0));
    FO_NO_UNROLL for (int d = 1; d + 1 < p_.ndim; ++d) {
      const uint64_t outer = index / uint64_t(word(d));
      step(d, index - outer * word(d));
      index = outer;
    }
    step(p_.ndim - 1, index);
    return total;
  }

  FO_DEVICE Place locate(const fo_states& states, int state) const {
    return place(states, state, offsets(states.layout + state * states.layout_step));
  }

  // `first` is offsets() of the states' first layout, which serves them all if they share it.
  FO_DEVICE Place locate(const fo_states& states, int state, Offsets first) const {
    return states.layout_step == 0 ? place(states, state, first) : locate(states, state);
  }

  FO_DEVICE Place locate_part(int part) const {
    return kUniform ? place(p_.inputs, part, shared_) : locate(p_.inputs, part, shared_);
  }

  FO_DEVICE void prefetch_values(const Place& at) const {
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      if (has_bit(present_, k * kWidth))
        prefetch(at.values + (start_ + k * kWidth * p_.head_lanes) * at.head_stride);
    }
  }

  // The values that a row's lanes take in one round.
  FO_DEVICE int round_size() const { return p_.head_lanes * kShare; }

  // Selects this lane's share of the round that starts at value `first`.
  FO_DEVICE void start_round(int64_t first, bool exists) {
    const bool aligned = kUniform || p_.aligned;
    const int spacing = aligned ? 1 : p_.head_lanes;
    start_ = first + lane_ * (aligned ? kWidth : 1);
    const int left = exists ? int(min(p_.head - start_, int64_t(round_size()))) : 0;
    present_ = low_bits(kShare);
    if (left > (kDepth - 1) * kWidth * p_.head_lanes + (kWidth - 1) * spacing) return;
    present_ = 0;
    for_each([&](int k, int v) {
      const int offset = k * kWidth * p_.head_lanes + (kUniform ? 0 : v * spacing);
      present_ |= uint32_t(offset < left) << (k * kWidth + v);
    });
  }

  FO_DEVICE Real read_lse(const Place& at) const {
    Real lse[1][1];
    read_values(Operand{nullptr, 0, 0, at.lse_dtype, FO_REPEATED}, at.lse, 1, lse);
    return lse[0][0];
  }

  FO_DEVICE Real read_part_lse(const Place& at) const {
    return kUniform ? load<float>(at.lse) : read_lse(at);
  }

  FO_DEVICE void write_lse(const Place& at, Real value) const {
    const Real lse[1][1] = {{value}};
    write_values(Operand{nullptr, 0, 0, at.lse_dtype, FO_REPEATED}, at.lse, 1, lse);
  }

  FO_DEVICE void read(const Place& at, Values& values) const {
    read_values(describe(at), at.values + start_ * at.head_stride, present_, values);
  }

  FO_DEVICE void read_part(const Place& at, Share& share) const {
    if constexpr (kUniform) {
      using Loaded = Pack<Element, kWidth>;
      FO_UNROLL for (int k = 0; k < kDepth; ++k) {
        const char* from = at.values + (start_ + k * kWidth * p_.head_lanes) * sizeof(Element);
        share.packs[k] = has_bit(present_, k * kWidth) ? load<Loaded>(from) : Loaded();
      }
    } else {
      read(at, share.values);
    }
  }

  FO_DEVICE void write(const Place& at, const Values& values) const {
    write_values(describe(at), at.values + start_ * at.head_stride, present_, values);
  }

 private:
  FO_DEVICE int64_t word(int index) const {
    return !kUniform && p_.spilled ? p_.spilled[index] : p_.table[index];
  }

  // The row over the size of its innermost dim. With few parts, a division's latency would show.
  FO_DEVICE uint64_t line() const {
    const uint64_t size = word(0), at_most_one_short = __umul64hi(row_, p_.line_inverse);
    return at_most_one_short + (row_ - at_most_one_short * size >= size);
  }

  FO_DEVICE Place place(const fo_states& states, int state, Offsets row) const {
    const int pointers = states.pointers + state * states.pointers_step;
    const int layout = states.layout + state * states.layout_step;
    const auto address = [](int64_t bits) { return settled(reinterpret_cast<char*>(bits)); };
    return {address(word(pointers) + unsigned(state) * states.values_stride + row.values),
            address(word(pointers + 1) + unsigned(state) * states.lse_stride + row.lse),
            word(layout + FO_HEAD_STRIDE), int(word(layout + FO_VALUES_DTYPE)),
            int(word(layout + FO_LSE_DTYPE))};
  }

  FO_DEVICE Operand describe(const Place& at) const {
    const bool aligned = kUniform || p_.aligned;
    const int64_t lanes_stride = p_.head_lanes * at.head_stride;
    return {nullptr, kWidth * lanes_stride, lanes_stride, at.values_dtype,
            aligned ? FO_CONTIGUOUS : FO_STRIDED};
  }

  const MergeParams<Real>& p_;
  int64_t row_;
  int lane_;
  Offsets shared_;
  int64_t start_ = 0;
  uint32_t present_ = 0;
};

// Attention kernels mark a part with no keys by an LSE of either infinity.
template <class Real>
FO_DEVICE bool is_empty(Real lse) {
  return fabs(lse) == INFINITY;
}

FO_DEVICE float power_of_two(float x) { return exp2_approx(x); }
FO_DEVICE double power_of_two(double x) { return exp2(x); }

// base^(lse - max). The difference comes first, as in states.cuh.
template <class Real>
FO_DEVICE Real weight_of(const MergeParams<Real>& p, Real lse, Real max) {
  return power_of_two((lse - max) * p.log2_base);
}

}  // namespace fo
