// A vector to and from memory of any dtype, stride and alignment. An fp32 kernel never meets fp64.
#ifndef FUSEDOPS_CPU_VECTOR_ACCESS_H
#define FUSEDOPS_CPU_VECTOR_ACCESS_H

#include "core/convert.h"
#include "cpu/vector/functions.h"

// Calls an INLINE function with a dtype as its last argument, which it then has as a constant.
// In fp64 the other dtypes are rare, and share one slow copy of it.
#if FO_REAL_BYTES == 4
#define WITH_DTYPE(dtype, function, ...)                \
  ((dtype) == FO_BF16  ? function(__VA_ARGS__, FO_BF16) \
   : (dtype) == FO_F16 ? function(__VA_ARGS__, FO_F16)  \
                       : function(__VA_ARGS__, FO_F32))
#else
#define WITH_DTYPE(dtype, function, ...) \
  ((dtype) == FO_F64 ? function(__VA_ARGS__, FO_F64) : function(__VA_ARGS__, dtype))
#endif
#define WITH_READ_DTYPE(dtype, function, ...) \
  ((dtype) == FO_BOOL ? function(__VA_ARGS__, FO_BOOL) : WITH_DTYPE(dtype, function, __VA_ARGS__))

INLINE vec load_whole(const char* from) {
  vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

#if FO_REAL_BYTES == 4
INLINE vec widen_16_bits(halves x, int dtype) {
  return dtype == FO_F16 ? widen_halves(x) : (vec)(extend_halves(x) << 16);
}

INLINE halves narrow_to_16_bits(vec x, int dtype) {
  if (dtype == FO_F16) return narrow_halves(x);
  const bits rounded = (bits)x + 0x7fff + ((bits)x >> 16 & 1);
  const bits is_nan = (bits)(x != x);     // NOLINT(misc-redundant-expression)
  return upper_halves(rounded | is_nan);  // all ones is a NaN
}
#endif

// Of `count` elements that follow each other. The other lanes are 0, and a bool is 0 or 1.
INLINE vec read_dense(const char* from, int count, int dtype) {
  if (dtype == REAL_DTYPE) return count == LANES ? load_whole(from) : load_some(from, count);
  if (dtype == FO_BOOL) return CHOOSE(load_bytes(from, count) == 0, SPLAT(0), SPLAT(1));
#if FO_REAL_BYTES == 4
  if (count < LANES) return widen_16_bits(load_some_halves(from, count), dtype);
  halves narrow;
  memcpy(&narrow, from, sizeof narrow);
  return widen_16_bits(narrow, dtype);
#else
  real items[LANES] = {0};
  fo_read_run(items, count, from, fo_itemsize(dtype), dtype);
  return load_whole((const char*)items);
#endif
}

INLINE void write_dense(char* to, int count, vec x, int dtype) {
  if (dtype == REAL_DTYPE && count == LANES) {
    memcpy(to, &x, sizeof x);
  } else if (dtype == REAL_DTYPE) {
    store_some(to, x, count);
  } else {
#if FO_REAL_BYTES == 4
    const halves narrow = narrow_to_16_bits(x, dtype);
    if (count == LANES) {
      memcpy(to, &narrow, sizeof narrow);
    } else {
      store_some_halves(to, narrow, count);
    }
#else
    real items[LANES];
    memcpy(items, &x, sizeof x);
    fo_write_run(items, count, to, fo_itemsize(dtype), dtype);
#endif
  }
}

// One element in every lane.
INLINE vec read_repeated(const char* from, int dtype) {
  if (dtype == FO_BOOL) return SPLAT(*from != 0);
  real item;
  if (dtype == REAL_DTYPE) {
    memcpy(&item, from, sizeof item);
    return SPLAT(item);
  }
#if FO_REAL_BYTES == 4
  uint16_t narrow;
  memcpy(&narrow, from, sizeof narrow);
  return dtype == FO_F16 ? widen_halves(narrow + (halves){0})
                         : (vec)(((real_bits)narrow << 16) + (bits){0});
#else
  fo_read_run(&item, 1, from, 0, dtype);
  return SPLAT(item);
#endif
}

INLINE void copy_items(const char* from, int64_t from_step, char* to, int64_t to_step, int count,
                       int itemsize) {
  if (count < LANES) {
    for (int i = 0; i < count; ++i) memcpy(to + i * to_step, from + i * from_step, itemsize);
    return;
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) memcpy(to + i * to_step, from + i * from_step, itemsize);
}

// Into a vector's room, as read_dense takes them.
INLINE void gather(const char* from, int64_t step, int count, char* items, int dtype) {
  if (count < LANES) memset(items, 0, sizeof(vec));
  copy_items(from, step, items, fo_itemsize(dtype), count, fo_itemsize(dtype));
}

INLINE void scatter(char* to, int64_t step, int count, vec x, int dtype) {
  char items[sizeof(vec)];
  write_dense(items, LANES, x, dtype);
  copy_items(items, fo_itemsize(dtype), to, step, count, fo_itemsize(dtype));
}

INLINE vec read_vector_of(const char* from, int64_t step, int count, int dtype) {
  if (step == fo_itemsize(dtype)) return read_dense(from, count, dtype);
  if (step == 0) return filled(read_repeated(from, dtype), count, 0);
  char items[sizeof(vec)];
  gather(from, step, count, items, dtype);
  return read_dense(items, LANES, dtype);
}

INLINE void write_vector_of(char* to, int64_t step, int count, vec x, int dtype) {
  if (step == fo_itemsize(dtype)) {
    write_dense(to, count, x, dtype);
  } else {
    scatter(to, step, count, x, dtype);
  }
}

OUTLINE vec read_converted(const char* from, int64_t step, int dtype, int count) {
  ASSUME(count > 0 && count <= LANES);
  return WITH_READ_DTYPE(dtype, read_vector_of, from, step, count);
}

OUTLINE void write_converted(char* to, int64_t step, int dtype, int count, vec x) {
  ASSUME(count > 0 && count <= LANES);
  WITH_DTYPE(dtype, write_vector_of, to, step, count, x);
}

INLINE bool is_native(int64_t step, int dtype) {
  return dtype == REAL_DTYPE && step == sizeof(real);
}

// The lanes from `count` on are 0.
INLINE vec read_vector(const char* from, int64_t step, int dtype, int count) {
  if (!is_native(step, dtype)) return read_converted(from, step, dtype, count);
  return read_dense(from, count, REAL_DTYPE);
}

INLINE void write_vector(char* to, int64_t step, int dtype, int count, vec x) {
  if (is_native(step, dtype)) {
    write_dense(to, count, x, REAL_DTYPE);
  } else {
    write_converted(to, step, dtype, count, x);
  }
}

// For the merge's table, and for addresses that may lie outside any array.
INLINE char* pointer(int64_t address) {
  return (char*)(intptr_t)address;  // NOLINT(performance-no-int-to-ptr)
}

#endif
