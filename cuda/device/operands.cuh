// Reads and writes an operand whose dtype and layout are known only at run time.
// Each choice is made once for a whole tile, so that the tile's loads are in flight together.
// Bit k * kWidth + v of `present` says that element v of pack k exists.
#pragma once

#include "device/cursor.cuh"

namespace fo {

FO_DEVICE bool has_bit(uint32_t bits, int bit) { return (bits >> bit & 1) != 0; }

FO_DEVICE uint32_t low_bits(int count) { return (1U << count) - 1; }

// Passes each element of a tile, as stored, to take(k, v, element). Absent ones are zero.
template <class T, int kDepth, int kWidth, class Take>
FO_DEVICE void read_elements(const Operand& operand, const char* from, uint32_t present,
                             Take take) {
  if (kWidth > 1 && operand.form == FO_CONTIGUOUS) {
    Array<T, kWidth> packs[kDepth] = {};
    FO_UNROLL for (int k = 0; k < kDepth; ++k, from += operand.pack_step) {
      if (has_bit(present, k * kWidth)) packs[k] = load<Array<T, kWidth>>(from);
    }
    FO_UNROLL for (int i = 0; i < kDepth * kWidth; ++i) {
      take(i / kWidth, i % kWidth, packs[i / kWidth].item[i % kWidth]);
    }
  } else if (kWidth == 1 || operand.form == FO_REPEATED) {
    T items[kDepth] = {};
    FO_UNROLL for (int k = 0; k < kDepth; ++k, from += operand.pack_step) {
      if (has_bit(present, k * kWidth)) items[k] = load<T>(from);
    }
    FO_UNROLL for (int i = 0; i < kDepth * kWidth; ++i) {
      take(i / kWidth, i % kWidth, items[i / kWidth]);
    }
  } else {
    T items[kDepth * kWidth] = {};
    FO_UNROLL for (int k = 0; k < kDepth; ++k, from += operand.pack_step) {
      const char* element = from;
      FO_UNROLL for (int v = 0; v < kWidth; ++v, element += operand.element_step) {
        if (has_bit(present, k * kWidth + v)) items[k * kWidth + v] = load<T>(element);
      }
    }
    FO_UNROLL for (int i = 0; i < kDepth * kWidth; ++i) take(i / kWidth, i % kWidth, items[i]);
  }
}

template <class Real, int kDepth, int kWidth>
FO_DEVICE void read_values(const Operand& operand, const char* from, uint32_t present,
                           Real (&values)[kDepth][kWidth]) {
  with_dtype<Real>(operand.dtype, [&](auto type) {
    using T = decltype(type);
    read_elements<T, kDepth, kWidth>(operand, from, present,
                                     [&](int k, int v, T item) { values[k][v] = widen(item); });
  });
}

// Sets the top bit of each byte that is not zero. Its other bits mean nothing.
FO_DEVICE uint32_t flag_true_bytes(uint32_t word) {
  return ((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word;
}

// Those four bits, side by side: the product lines them up.
FO_DEVICE uint32_t gather_flags(uint32_t flags) { return (flags & 0x80808080) * 0x00204081 >> 28; }

// The present elements that a mask keeps.
template <int kDepth, int kWidth>
FO_DEVICE uint32_t read_mask(const Operand& operand, const char* from, uint32_t present) {
  static_assert(kWidth == 4);
  uint32_t kept = 0;
  if (operand.form == FO_CONTIGUOUS) {
    uint32_t words[kDepth] = {};
    FO_UNROLL for (int k = 0; k < kDepth; ++k, from += operand.pack_step) {
      if (has_bit(present, k * kWidth)) words[k] = load<uint32_t>(from);
    }
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      kept |= gather_flags(flag_true_bytes(words[k])) << (k * kWidth);
    }
  } else {
    read_elements<Bool, kDepth, kWidth>(operand, from, present, [&](int k, int v, Bool item) {
      kept |= uint32_t(item != Bool(0)) << (k * kWidth + v);
    });
  }
  return kept & present;
}

template <class Real, int kDepth, int kWidth>
FO_DEVICE void write_values(const Operand& operand, char* to, uint32_t present,
                            const Real (&values)[kDepth][kWidth]) {
  with_dtype<Real>(operand.dtype, [&](auto type) {
    using T = decltype(type);
    if (kWidth > 1 && operand.form == FO_CONTIGUOUS) {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, to += operand.pack_step) {
        const auto pack = Pack<T, kWidth>::rounding([&](int v) { return values[k][v]; });
        if (has_bit(present, k * kWidth)) store(to, pack);
      }
    } else {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, to += operand.pack_step) {
        char* element = to;
        FO_UNROLL for (int v = 0; v < kWidth; ++v, element += operand.element_step) {
          if (has_bit(present, k * kWidth + v)) store(element, round_to<T>(values[k][v]));
        }
      }
    }
  });
}

}  // namespace fo
