// Moves the tiles of a log-product between shared memory and operands of any strides and dtype.
#pragma once

#include "ops/sums/sums.cuh"

namespace fo {

FO_DEVICE TermPlace batch_start(const fo_log_product_plan& p, unsigned index) {
  TermPlace place = {};
  FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) place.at[i] = p.data[i];
  place.seek(p.batch, p.batch_count, index);
  return place;
}

// Takes the lowest digit off a block's number.
FO_DEVICE unsigned next_digit(unsigned& number, unsigned base) {
  const unsigned digit = number % base;
  number /= base;
  return digit;
}

// A thread's elements of a patch: they have one fast index, and every `step`th slow one.
struct PatchShare {
  const fo_patch& patch;
  int fast, first;
  int end;  // of the slow indices that lie within the operand

  // The operand has only so much of the patch's first and second sides.
  FO_DEVICE PatchShare(const fo_patch& whole, int first_side, int second_side) : patch(whole) {
    first = threadIdx.x * patch.reciprocal >> 16;
    fast = threadIdx.x - first * patch.fast;
    if (first >= patch.step) first = patch.slow;
    const bool exists = fast < (patch.transposed ? first_side : second_side);
    end = !exists ? 0 : patch.transposed ? second_side : first_side;
  }

  // Of the thread's first element.
  FO_DEVICE char* start(char* corner, int operand) const {
    return corner + int64_t(fast) * patch.fast_stride[operand] +
           int64_t(first) * patch.slow_stride[operand];
  }

  FO_DEVICE uint32_t shared_start() const {
    return fast * patch.fast_pitch + first * patch.slow_pitch;
  }

  // Moves on to the thread's next element. The compiler would find each address from the corner.
  FO_DEVICE void advance(char*& at, int operand) const {
    at = settled(at + patch.step_bytes[operand]);
  }

  // Calls get(exists), which also advances, for a few elements, and then put(shared index, item).
  template <int kInFlight, class Get, class Put>
  FO_DEVICE void stage(Get get, Put put) const {
    uint32_t index = shared_start();
    FO_NO_UNROLL for (int slow = first; slow < patch.slow; slow += kInFlight * patch.step) {
      decltype(get(true)) items[kInFlight];
      FO_UNROLL for (int n = 0; n < kInFlight; ++n) items[n] = get(n * patch.step < end - slow);
      FO_UNROLL for (int n = 0; n < kInFlight; ++n) {
        if (n > 0 && n * patch.step >= patch.slow - slow) return;
        put(index, items[n]);
        index += patch.step * patch.slow_pitch;
      }
    }
  }

  template <int kInFlight, Filler kFiller>
  FO_DEVICE void stage_factor(const fo_log_product_plan& p, int operand, char* corner,
                              float* to) const {
    char* at = start(corner, operand);
    with_dtype<float>(p.dtype[operand], [&](auto type) {
      using T = decltype(type);
      const auto get = [&](bool exists) {
        const T item = exists ? load<T>(at) : filler<T, kFiller>();
        advance(at, operand);
        return item;
      };
      stage<kInFlight>(get, [&](uint32_t index, T item) { to[index] = widen(item); });
    });
  }
};

template <int kCount>
FO_DEVICE Array<float, kCount> read_shared(const float* from) {
  return load<Array<float, kCount>>(reinterpret_cast<const char*>(from));
}

}  // namespace fo
