// What the small kernels of a linear form share.
#pragma once

#include "device/packs.cuh"

extern "C" {
#include "core/linear_rules.h"
}

namespace fo {

FO_DEVICE double read_number(const char* from, fo_dtype dtype) {
  double number = 0;
  with_dtype<double>(dtype, [&](auto type) { number = widen(load<decltype(type)>(from)); });
  return number;
}

// Calls `use` with a value of the float type that `dtype` names, or of one of its size.
template <class Use>
bool with_float_like(fo_dtype dtype, Use use) {
  if (dtype == FO_F16) return use(Half());
  if (dtype == FO_BF16) return use(BFloat());
  return fo_itemsize(dtype) == sizeof(float) ? use(float()) : use(double());
}

}  // namespace fo
