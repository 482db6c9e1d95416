// A vector of indices, and the elements that they name.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_INDICES_H
#define FUSEDOPS_CPU_OPS_TOKENS_INDICES_H

#include "cpu/ops/tokens/rules.h"
#include "plan/tuning.h"

typedef struct {
  int64_t classes[LANES];
  int64_t places[LANES];  // among these logits, or -1 for padding and for a class that is not here
  vec is_padding, is_here;  // 1 or 0
  bits low_places;          // the places' low bits, which are all of them among few classes
} lane_indices;

// The lanes from `count` on name no class, and are not padding.
static void read_indices(const fo_rules* r, const char* from, int64_t step, int count,
                         lane_indices* found) {
  int64_t* const classes = found->classes;
  if (count == LANES && step == sizeof *classes && r->dtype[FO_INDEX] == FO_I64) {
    memcpy(classes, from, sizeof found->classes);
    __builtin_prefetch(pointer((intptr_t)from + FO_PREFETCH_ALONG));
  } else {
    for (int i = 0; i < LANES; ++i)
      classes[i] = i < count ? fo_load_index(from + i * step, r->dtype[FO_INDEX]) : -1;
  }
  // As fo_is_padding and fo_place_of, in a form that the compiler makes vectors of.
  const int64_t ignored = r->ignore_index;
  const int64_t ignores = r->ignores;
  const uint64_t first = r->first_class;
  const uint64_t width = r->width;
  real_bits is_padding[LANES];
  real_bits is_here[LANES];
  real_bits low_places[LANES];
#pragma GCC unroll 1
  for (int i = 0; i < LANES; ++i) {
    const int64_t padding = ignores & (classes[i] == ignored);
    const uint64_t place = (uint64_t)classes[i] - first;
    const int64_t here = (place < width) & (padding ^ 1);
    found->places[i] = (int64_t)place | (here - 1);
    is_padding[i] = (real_bits)padding;
    is_here[i] = (real_bits)here;
    low_places[i] = (real_bits)found->places[i];
  }
  found->low_places = (bits)load_whole((const char*)low_places);
  found->is_padding =
      filled(CHOOSE((bits)load_whole((const char*)is_padding) == 0, SPLAT(0), SPLAT(1)), count, 0);
  found->is_here = CHOOSE((bits)load_whole((const char*)is_here) == 0, SPLAT(0), SPLAT(1));
}

// Lane i is `i * lane_step + places[i] * step` bytes on. A negative place is read as 0.
INLINE vec read_places(const char* from, int64_t lane_step, int64_t step, const int64_t* places,
                       int count, int dtype) {
  const int itemsize = fo_itemsize(dtype);
  char items[sizeof(vec)] = {0};
  for (int64_t i = 0; i < count; ++i) {
    if (places[i] >= 0)
      memcpy(items + i * itemsize, from + i * lane_step + places[i] * step, itemsize);
  }
  return read_dense(items, LANES, dtype);
}

INLINE void write_places(char* to, int64_t lane_step, int64_t step, const int64_t* places,
                         int count, vec x, int dtype) {
  const int itemsize = fo_itemsize(dtype);
  char items[sizeof(vec)];
  write_dense(items, LANES, x, dtype);
  for (int64_t i = 0; i < count; ++i) {
    if (places[i] >= 0)
      memcpy(to + i * lane_step + places[i] * step, items + i * itemsize, itemsize);
  }
}

#endif
