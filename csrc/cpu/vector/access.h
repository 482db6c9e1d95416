// Vectors to and from memory of any dtype, stride and alignment. An fp32 kernel never meets fp64.
#ifndef FUSEDOPS_CPU_VECTOR_ACCESS_H
#define FUSEDOPS_CPU_VECTOR_ACCESS_H

#include "core/convert.h"
#include "cpu/vector/functions.h"

#if FO_REAL_BYTES == 4
INLINE vec widen_16_bits(halves x, int dtype) {
  return dtype == FO_F16 ? widen_halves(x) : (vec)(__builtin_convertvector(x, bits) << 16);
}

INLINE halves narrow_to_16_bits(vec x, int dtype) {
  if (dtype == FO_F16) return narrow_halves(x);
  const bits rounded = (bits)x + 0x7fff + ((bits)x >> 16 & 1);
  return __builtin_convertvector((bits)CHOOSE(x == x, (vec)rounded, SPLAT(NAN)) >> 16, halves);
}
#endif

OUTLINE vec read_converted(const char* from, int64_t step, int dtype, int count) {
  ASSUME(count <= LANES);
  if (step == 0 && count > 1) return filled(SPLAT(read_converted(from, 0, dtype, 1)[0]), count, 0);
  real items[LANES] = {0};
  if (dtype == REAL_DTYPE) {
    for (int i = 0; i < count; ++i) memcpy(&items[i], from + i * step, sizeof(real));
  } else if (dtype == FO_BOOL) {
    for (int i = 0; i < count; ++i) items[i] = (real)(from[i * step] != 0);
  } else {
#if FO_REAL_BYTES == 8
    fo_read_run(items, count, from, step, dtype);
#else
    halves narrow = {0};
    if (step == 2 && count == LANES) {
      memcpy(&narrow, from, sizeof narrow);
      return widen_16_bits(narrow, dtype);
    }
    for (int64_t i = 0; i < count; ++i) memcpy((char*)&narrow + 2 * i, from + i * step, 2);
    return widen_16_bits(narrow, dtype);
#endif
  }
  vec x;
  memcpy(&x, items, sizeof x);
  return x;
}

OUTLINE void write_converted(char* to, int64_t step, int dtype, int count, vec x) {
  ASSUME(count <= LANES);
  real items[LANES];
  memcpy(items, &x, sizeof x);
  if (dtype == REAL_DTYPE) {
    for (int i = 0; i < count; ++i) memcpy(to + i * step, &items[i], sizeof(real));
    return;
  }
#if FO_REAL_BYTES == 8
  fo_write_run(items, count, to, step, dtype);
#else
  const halves narrow = narrow_to_16_bits(x, dtype);
  if (step == 2 && count == LANES) {
    memcpy(to, &narrow, sizeof narrow);
    return;
  }
  for (int64_t i = 0; i < count; ++i) memcpy(to + i * step, (const char*)&narrow + 2 * i, 2);
#endif
}

INLINE bool is_native(int64_t step, int dtype) {
  return dtype == REAL_DTYPE && step == sizeof(real);
}

INLINE vec load_whole(const char* from) {
  vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

// The lanes from `count` on are 0.
INLINE vec read_vector(const char* from, int64_t step, int dtype, int count) {
  if (!is_native(step, dtype)) return read_converted(from, step, dtype, count);
  return count == LANES ? load_whole(from) : load_some(from, count);
}

INLINE void write_vector(char* to, int64_t step, int dtype, int count, vec x) {
  if (!is_native(step, dtype)) {
    write_converted(to, step, dtype, count, x);
  } else if (count == LANES) {
    memcpy(to, &x, sizeof x);
  } else {
    store_some(to, x, count);
  }
}

// For the merge's table, and for addresses that may lie outside any array.
INLINE char* pointer(int64_t address) {
  return (char*)(intptr_t)address;  // NOLINT(performance-no-int-to-ptr)
}

#endif
