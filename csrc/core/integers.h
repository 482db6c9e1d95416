#ifndef FUSEDOPS_CORE_INTEGERS_H
#define FUSEDOPS_CORE_INTEGERS_H

#include <stdint.h>

static inline int64_t fo_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t fo_max(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t fo_abs(int64_t a) { return a < 0 ? -a : a; }

// `high` wins when the bounds cross.
static inline int64_t fo_clamp(int64_t value, int64_t low, int64_t high) {
  return fo_min(fo_max(value, low), high);
}

static inline int64_t fo_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int fo_floor_log2(int64_t value) {
  return value > 1 ? 63 - __builtin_clzll((unsigned long long)value) : 0;
}

static inline int64_t fo_floor_pow2(int64_t value) { return (int64_t)1 << fo_floor_log2(value); }

static inline int64_t fo_ceil_pow2(int64_t value) {
  return value > 1 ? 2 * fo_floor_pow2(value - 1) : 1;
}

#endif
