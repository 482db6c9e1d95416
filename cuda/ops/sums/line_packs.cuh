// A thread's pack of a line, in any dtype and form. They are chosen once a pack.
#pragma once

#include "ops/sums/sums.cuh"

namespace fo {

template <class Real>
constexpr int kLinePack = FO_LINE_PACK(sizeof(Real) == sizeof(double));

// Bit v is set for element v.
template <class Real>
constexpr uint32_t kWholePack = (1U << kLinePack<Real>)-1;

template <class Real>
using LinePack = Array<Real, kLinePack<Real>>;

template <class Real, class ValueAt>
FO_DEVICE LinePack<Real> pack_of(ValueAt value_at) {
  LinePack<Real> pack;
  FO_UNROLL for (int v = 0; v < kLinePack<Real>; ++v) pack.item[v] = value_at(v);
  return pack;
}

template <class Real>
FO_DEVICE LinePack<Real> repeated(Real value) {
  return pack_of<Real>([&](int) { return value; });
}

template <class Pack>
FO_DEVICE void add_to(Pack& sums, const Pack& terms) {
  FO_UNROLL for (auto& sum : sums.item) sum += terms.item[&sum - sums.item];
}

// Calls visit(v, address) for the elements that are present, which are always the first few.
template <class Real, class Address, class Visit>
FO_DEVICE void for_each_spaced(const fo_line_operand& operand, Address at, uint32_t present,
                               Visit visit) {
  FO_UNROLL for (int v = 0; v < kLinePack<Real>; ++v, at += operand.element_step) {
    if (present >> v & 1) visit(v, at);
  }
}

// A pack on its way. Nothing waits for it before values(), so several can be in flight.
template <class Real>
struct Fetched;

template <>
struct Fetched<float> {
  static constexpr int kWidth = kLinePack<float>;
  Array<uint32_t, kWidth> words = {};

  FO_DEVICE void fetch_one(const fo_line_operand& operand, const char* from) {
    words.item[0] = operand.dtype == FO_F32 ? load<uint32_t>(from) : load<uint16_t>(from);
  }

  FO_DEVICE float one(const fo_line_operand& operand) const {
    const uint32_t word = words.item[0];
    return operand.dtype == FO_F16 ? widen(Half(word))
                                   : same_bits<float>(word << (operand.dtype == FO_BF16 ? 16 : 0));
  }

  FO_DEVICE void fetch(const fo_line_operand& operand, const char* from, uint32_t present) {
    const bool is_narrow = operand.dtype != FO_F32;
    if (operand.form == FO_WHOLE_PACK) {
      FO_UNROLL for (int half = 0; half < 2; ++half) {
        if (half == 1 && is_narrow) break;
        const auto loaded = load<Array<uint32_t, 4>>(from + half * FO_VECTOR_BYTES);
        FO_UNROLL for (int w = 0; w < 4; ++w) words.item[4 * half + w] = loaded.item[w];
      }
    } else if (operand.form == FO_ONE_ELEMENT) {
      fetch_one(operand, from);
    } else if (is_narrow) {
      for_each_spaced<float>(operand, from, present,
                             [&](int v, const char* at) { words.item[v] = load<uint16_t>(at); });
    } else {
      for_each_spaced<float>(operand, from, present,
                             [&](int v, const char* at) { words.item[v] = load<uint32_t>(at); });
    }
  }

  FO_DEVICE LinePack<float> values(const fo_line_operand& operand) const {
    if (operand.form == FO_ONE_ELEMENT) return repeated(one(operand));
    LinePack<float> pack;
    with_dtype<float>(operand.dtype, [&](auto type) {
      using T = decltype(type);
      const auto element = [&](int word, int half) {
        if constexpr (sizeof(T) == sizeof(float)) {
          return same_bits<float>(words.item[word]);
        } else {
          return Pack<T, 2>{{{words.item[word]}}}[half];
        }
      };
      if (sizeof(T) == 2 && operand.form == FO_WHOLE_PACK) {
        pack = pack_of<float>([&](int v) { return element(v / 2, v % 2); });
      } else {
        pack = pack_of<float>([&](int v) { return element(v, 0); });
      }
    });
    return pack;
  }
};

template <>
struct Fetched<double> {
  LinePack<double> pack = {};

  FO_DEVICE void fetch(const fo_line_operand& operand, const char* from, uint32_t present) {
    with_dtype<double>(operand.dtype, [&](auto type) {
      for_each_spaced<double>(operand, from, present, [&](int v, const char* at) {
        pack.item[v] = widen(load<decltype(type)>(at));
      });
    });
  }

  FO_DEVICE LinePack<double> values(const fo_line_operand&) const { return pack; }
};

template <class Real>
FO_DEVICE LinePack<Real> read_pack(const fo_line_operand& operand, const char* from,
                                   uint32_t present) {
  Fetched<Real> fetched;
  fetched.fetch(operand, from, present);
  return fetched.values(operand);
}

// The present elements that a mask keeps.
template <class Real>
FO_DEVICE uint32_t read_kept(const fo_line_operand& mask, const char* from, uint32_t present) {
  if (!mask.data) return present;
  uint32_t kept = 0;
  if (sizeof(Real) == sizeof(float) && mask.form == FO_WHOLE_PACK) {
    const auto bytes = load<Array<uint32_t, 2>>(from);
    FO_UNROLL for (int half = 0; half < 2; ++half) {
      const uint32_t word = bytes.item[half];
      // Each byte's top bit says that it is not 0, and the product gathers those four.
      const uint32_t tops = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
      kept |= tops * 0x00204081 >> 28 << 4 * half;
    }
  } else {
    uint8_t bytes[kLinePack<Real>] = {};
    for_each_spaced<Real>(mask, from, present,
                          [&](int v, const char* at) { bytes[v] = load<uint8_t>(at); });
    FO_UNROLL for (int v = 0; v < kLinePack<Real>; ++v) kept |= uint32_t(bytes[v] != 0) << v;
  }
  return kept;
}

template <class Real>
FO_DEVICE void write_pack(const fo_line_operand& operand, char* to, uint32_t present,
                          const LinePack<Real>& pack) {
  with_dtype<Real>(operand.dtype, [&](auto type) {
    using T = decltype(type);
    if (sizeof(Real) == sizeof(float) && operand.form == FO_WHOLE_PACK) {
      store(to, Pack<T, kLinePack<Real>>::rounding([&](int v) { return pack.item[v]; }));
    } else {
      for_each_spaced<Real>(operand, to, present,
                            [&](int v, char* at) { store(at, round_to<T>(pack.item[v])); });
    }
  });
}

}  // namespace fo
