// How a thread reads and writes its share of a token's classes, a pack at a time.
//
// A share has packs(), spot(p, pack), class_address(p, stream, class), take(p, pack, direction,
// logits, targets), which gives an absent class a logit of -inf and no probability, and
// write_gradients(p, pack, values).
#pragma once

#include "ops/soft/params.cuh"

namespace fo {

constexpr int kSoftPack = FO_SOFT_PACK, kHalfPack = kSoftPack / 2;
constexpr uint32_t kWholePack = 0xff;

// Where a pack's classes are: two halves, each evenly spaced.
struct Spot {
  int64_t first, half_gap;
  int spacing;
  uint32_t present;
  bool has_runs;  // each half is whole or absent, and lies as the plan's forms say

  FO_DEVICE int64_t class_at(int v) const {
    return first + v / kHalfPack * half_gap + v % kHalfPack * int64_t(spacing);
  }
};

template <class Real>
using PackValues = Real[kSoftPack];

template <class Real>
FO_DEVICE auto& halves_of(PackValues<Real>& values) {
  return reinterpret_cast<Real(&)[2][kHalfPack]>(values);
}

// What any operand of a pack takes.
template <class Real_>
class Share {
 public:
  using Real = Real_;
  using P = SoftParams<Real>;

  FO_DEVICE explicit Share(const Cursor& row) : row_(row) {}

  FO_DEVICE void read(const P& p, int operand, const Spot& spot, PackValues<Real>& values) const {
    read_values(access(p, operand, spot), address(p, operand, spot.first), spot.present,
                halves_of(values));
  }

  FO_DEVICE uint32_t read_kept(const P& p, const Spot& spot) const {
    return read_mask<2, kHalfPack>(access(p, FO_SOFT_CLASS_MASK, spot),
                                   address(p, FO_SOFT_CLASS_MASK, spot.first), spot.present);
  }

  FO_DEVICE void write(const P& p, int operand, const Spot& spot, PackValues<Real>& values) const {
    Operand how = access(p, operand, spot);
    char* const to = address(p, operand, spot.first);
    how.pack_step = address(p, operand, spot.first + spot.half_gap) - to;
    how.element_step = address(p, operand, spot.first + spot.spacing) - to;
    write_values(how, to, spot.present, halves_of(values));
  }

 protected:
  static FO_DEVICE int64_t offset_of(const P& p, int operand, int64_t place) {
    if (operand == FO_SOFT_GRADIENT && p.extras.slab_step != 0)
      return uint64_t(place) / FO_STEP * p.extras.slab_step +
             uint64_t(place) % FO_STEP * sizeof(BFloat);
    return place * p.dims[kAxis].stride[operand];
  }

  FO_DEVICE char* address(const P& p, int operand, int64_t place) const {
    return row_.at[operand] + offset_of(p, operand, place);
  }

  static FO_DEVICE constexpr int operand_of(int input) {
    return input == 0 ? FO_SOFT_LOGITS : FO_SOFT_TARGET;
  }

  static FO_DEVICE Operand access(const P& p, int operand, const Spot& spot) {
    const int64_t stride = p.dims[kAxis].stride[operand];
    return {nullptr, spot.half_gap * stride, spot.spacing * stride, p.operand[operand].dtype,
            spot.has_runs ? p.operand[operand].form : FO_STRIDED};
  }

  Cursor row_;
};

// Any strides, with neighbouring threads on neighbouring addresses.
template <class Real>
class SingleShare : public Share<Real> {
 public:
  using P = SoftParams<Real>;
  static constexpr int kBlocks = sizeof(Real) == sizeof(double) ? 1 : 2;
  static constexpr bool kIsPlain = false;

  static FO_DEVICE Seat take_seat(const P& p) {
    return p.across ? find_seat<Walk::kColumns>(p) : find_seat<Walk::kRows>(p);
  }

  FO_DEVICE SingleShare(const P& p, const Cursor& row, int lane)
      : Share<Real>(row),
        lane_(lane),
        count_(row.width > 0 ? share_of(p, p.dims[kAxis].size, lane) : 0) {}

  FO_DEVICE void start_reading(const P&, int) {}
  FO_DEVICE int packs() const { return unsigned(count_ + kSoftPack - 1) / kSoftPack; }

  FO_DEVICE Spot spot(const P& p, int pack) const {
    return {lane_ + int64_t(pack) * kSoftPack * p.axis_lanes, int64_t(kHalfPack) * p.axis_lanes,
            p.axis_lanes, low_bits(min(max(count_ - pack * kSoftPack, 0), kSoftPack)), false};
  }

  // Both inputs are in flight before either is widened.
  FO_DEVICE void take(const P& p, int pack, int, PackValues<Real>& logits,
                      PackValues<Real>& targets) const {
    const Spot place = spot(p, pack);
    if constexpr (sizeof(Real) == sizeof(double)) {
      this->read(p, FO_SOFT_LOGITS, place, logits);
      this->read(p, FO_SOFT_TARGET, place, targets);
    } else {
      uint32_t words[2][kSoftPack];
      FO_UNROLL for (int input = 0; input < 2; ++input) {
        const Operand how = this->access(p, this->operand_of(input), place);
        const char* from = this->address(p, this->operand_of(input), place.first);
        const auto keep = [&](int k, int v, uint32_t item) {
          words[input][k * kHalfPack + v] = item;
        };
        if (how.dtype == FO_F32) {
          read_elements<uint32_t, 2, kHalfPack>(how, from, place.present, keep);
        } else {
          read_elements<uint16_t, 2, kHalfPack>(how, from, place.present, keep);
        }
      }
      widen_words(p.operand[FO_SOFT_LOGITS].dtype, words[0], logits);
      widen_words(p.operand[FO_SOFT_TARGET].dtype, words[1], targets);
    }
    if (place.present == kWholePack) return;
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) {
      if (!has_bit(place.present, v)) logits[v] = -INFINITY, targets[v] = p.absent_target;
    }
  }

  FO_DEVICE char* class_address(const P& p, int stream, int64_t place) const {
    return this->address(p, stream, place);
  }

  FO_DEVICE void write_gradients(const P& p, int pack, PackValues<Real>& values) const {
    this->write(p, FO_SOFT_GRADIENT, spot(p, pack), values);
  }

 private:
  static FO_DEVICE void widen_words(int dtype, const uint32_t* words, PackValues<float>& values) {
    const int shift = dtype == FO_BF16 ? 16 : 0;
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) values[v] =
        dtype == FO_F16 ? widen_f16(uint16_t(words[v])) : same_bits<float>(words[v] << shift);
  }

  int lane_, count_;
};

}  // namespace fo
