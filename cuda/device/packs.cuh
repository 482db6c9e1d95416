// Elements as they lie in memory, and packs of them that move in one access.
#pragma once

#include <cmath>
#include <cstring>
#include <hardware.cuh>
#include <type_traits>

#include "device/fold.cuh"

namespace fo {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Bool : uint8_t {};

template <class To, class From>
FO_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FO_DEVICE float widen(Half x) { return widen_f16(uint16_t(x)); }
FO_DEVICE float widen(BFloat x) { return same_bits<float>(uint32_t(x) << 16); }
FO_DEVICE float widen(float x) { return x; }
FO_DEVICE double widen(double x) { return x; }

FO_DEVICE float before_16_bits(float x) { return x; }
FO_DEVICE float before_16_bits(double x) { return round_to_odd(x); }

template <class T, class Real>
FO_DEVICE uint32_t round_pair(Real low, Real high) {
  const float first = before_16_bits(low);
  const float second = before_16_bits(high);
  return std::is_same_v<T, Half> ? round_to_f16_pair(first, second)
                                 : round_to_bf16_pair(first, second);
}

template <class T, class Real>
FO_DEVICE T round_to(Real x) {
  if constexpr (sizeof(T) == 2) {
    return T(uint16_t(round_pair<T>(x, Real(0))));
  } else {
    return T(x);
  }
}

// What stands in for an absent element, so that it adds nothing to a state.
enum class Filler { kZero, kMinusInfinity };

template <class T, Filler kFiller>
FO_DEVICE T filler() {
  if constexpr (kFiller == Filler::kZero) {
    return T(0);
  } else if constexpr (sizeof(T) == 2) {
    return T(std::is_same_v<T, Half> ? 0xfc00 : 0xff80);
  } else {
    return T(-INFINITY);
  }
}

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < FO_VECTOR_BYTES ? sizeof(T) * kSize : FO_VECTOR_BYTES) Array {
  T item[kSize];
};

// 16-bit elements stay in pairs, as loaded, so that a pack takes no more registers than bytes / 4.
template <class T, int kWidth>
struct Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && kWidth > 1;
  static constexpr int kWords = kPaired ? kWidth / 2 : kWidth;
  Array<std::conditional_t<kPaired, uint32_t, T>, kWords> words;

  FO_DEVICE auto operator[](int i) const {
    if constexpr (!kPaired) {
      return widen(words.item[i]);
    } else if constexpr (std::is_same_v<T, BFloat>) {
      return same_bits<float>(i % 2 ? words.item[i / 2] & 0xffff0000 : words.item[i / 2] << 16);
    } else {
      return widen_f16(uint16_t(words.item[i / 2] >> (i % 2 * 16)));
    }
  }

  // Element by element, as fold.cuh's of the same names.
  friend FO_DEVICE Pack larger(Pack a, Pack b) {
    FO_UNROLL for (int i = 0; i < kWords; ++i) {
      auto& word = b.words.item[i];
      if constexpr (!kPaired) {
        word = fmax(word, a.words.item[i]);
      } else {
        word =
            (std::is_same_v<T, BFloat> ? larger_bf16_pair : larger_f16_pair)(word, a.words.item[i]);
      }
    }
    return b;
  }

  friend FO_DEVICE Pack smaller_or_nan(Pack a, Pack b) {
    FO_UNROLL for (int i = 0; i < kWords; ++i) {
      auto& word = b.words.item[i];
      if constexpr (!kPaired) {
        word = smaller_or_nan(word, a.words.item[i]);
      } else {
        word = (std::is_same_v<T, BFloat> ? smaller_bf16_pair : smaller_f16_pair)(word,
                                                                                  a.words.item[i]);
      }
    }
    return b;
  }

  static FO_DEVICE Pack repeating(T value) {
    Pack pack;
    FO_UNROLL for (auto& word : pack.words.item) {
      if constexpr (kPaired) {
        word = uint32_t(value) * 0x10001;
      } else {
        word = value;
      }
    }
    return pack;
  }

  template <class ValueAt>
  static FO_DEVICE Pack rounding(ValueAt value_at) {
    Pack pack;
    FO_UNROLL for (int i = 0; i < kWidth; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words.item[i / 2] = round_pair<T>(value_at(i), value_at(i + 1));
      } else {
        pack.words.item[i] = round_to<T>(value_at(i));
      }
    }
    return pack;
  }
};

// Calls `use` with a value of the type that `dtype` names. An fp32 kernel never meets fp64.
template <class Real, class Use>
FO_DEVICE void with_dtype(int dtype, Use use) {
  if (dtype == FO_F32) {
    use(float());
  } else if (dtype == FO_BF16) {
    use(BFloat());
  } else if (dtype == FO_F16 || sizeof(Real) < sizeof(double)) {
    use(Half());
  } else {
    use(Real());
  }
}

// The same on the host, for a dtype that packs are compiled for. Returns what `start` does.
template <class Start>
bool with_packed_dtype(fo_dtype dtype, Start start) {
  return dtype == FO_F16 ? start(Half()) : dtype == FO_BF16 ? start(BFloat()) : start(float());
}

}  // namespace fo
