// A gradient from the result, on dense rows that need no converting. It has so little arithmetic
// that holding a copy of a row would double its time, so both passes read the row where it lies.
#ifndef FUSEDOPS_CPU_SKELETONS_NATIVE_ROWS_H
#define FUSEDOPS_CPU_SKELETONS_NATIVE_ROWS_H

#include "cpu/skeletons/map_steps.h"

INLINE bool has_native_rows(const slice_run* run) {
  const slice_walk* w = &run->slices;
  const fo_operands* operands = w->walk.operands;
  const fo_dim* axis = operands->layout.reduced;
  if (!TRAITS.from_result || run->pieces > 1 || operands->layout.segments > 1 ||
      axis->size < LANES || changes_results(w)) {
    return false;
  }
  for (int stream = 0; stream <= FO_SECOND_INPUT; ++stream) {
    if (!is_native(axis->stride[stream], (int)operands->dtype[stream])) return false;
  }
  return true;
}

typedef struct {
  const char *result, *upstream;
  char* gradient;
} native_row;

// Here and below, `at` is in bytes.
INLINE void prefetch_beyond(const char* row, int64_t at) {
  __builtin_prefetch(pointer((intptr_t)row + at + FO_PREFETCH_ALONG));
}

INLINE vec term_at(native_row row, int64_t at, int lanes) {
  vec value = read_dense(row.result + at, lanes, REAL_DTYPE);
  vec pull = read_dense(row.upstream + at, lanes, REAL_DTYPE);
  lane_sums own = {.sum = {0}};
  JOIN(absorb, STATE)((slice_strip){&value, &pull}, 1, true, &own);
  prefetch_beyond(row.result, at), prefetch_beyond(row.upstream, at);
  return own.sum;
}

enum {
  VECTOR_BYTES = sizeof(vec),
  PAIR_BYTES = 2 * VECTOR_BYTES,
  STRIP_BYTES = STRIP * VECTOR_BYTES
};

INLINE vec sum_native_row(native_row row, int64_t bytes) {
  lane_sums sums = {.sum = {0}};
  for (int64_t at = 0;;) {
    vec even = {0};
    vec odd = {0};
    for (const int64_t end = fo_min(at + STRIP_BYTES / 2, bytes); at + PAIR_BYTES <= end;
         at += PAIR_BYTES) {
      even += term_at(row, at, LANES);
      odd += term_at(row, at + VECTOR_BYTES, LANES);
    }
    if (at + PAIR_BYTES <= bytes) {
      add_to_sums(&sums, even + odd);
      continue;
    }
    if (at + VECTOR_BYTES <= bytes) even += term_at(row, at, LANES), at += VECTOR_BYTES;
    if (at < bytes) odd += term_at(row, at, (int)(bytes - at) / FO_REAL_BYTES);
    return SPLAT(sum_of_lanes(sums.sum + (sums.lost + (even + odd))));
  }
}

#ifdef PREPARES_STRIPS
INLINE void map_native_row(lane_map map, native_row row, int64_t bytes) {
  const block_steps steps = {.vector_step = VECTOR_BYTES, .ahead = FO_PREFETCH_ALONG};
  for (int64_t at = 0; at < bytes; at += STRIP_BYTES) {
    const strip s = {.block = block_along((bytes - at) / FO_REAL_BYTES)};
    vec values[STRIP];
    vec upstream[STRIP];
    const slice_strip x = {values, upstream};
    read_dense_block(row.result + at, VECTOR_BYTES, 0, s.block, values, REAL_DTYPE);
    read_dense_block(row.upstream + at, VECTOR_BYTES, 0, s.block, upstream, REAL_DTYPE);
    fill_strip(&s, values, ABSENT);
    prepare_strip(map, x, s.block.vectors);
    write_mapped(row.gradient + at, &steps, s.block, map, x, REAL_DTYPE);
  }
}
#else
INLINE void map_at(lane_map map, native_row row, int64_t at, int lanes) {
  const vec value = read_dense(row.result + at, lanes, REAL_DTYPE);
  const vec pull = read_dense(row.upstream + at, lanes, REAL_DTYPE);
  write_dense(row.gradient + at, lanes, map_value(map, value, pull), REAL_DTYPE);
  prefetch_beyond(row.gradient, at);
}

INLINE void map_native_row(lane_map map, native_row row, int64_t bytes) {
  int64_t at = 0;
  for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) map_at(map, row, at, LANES);
  if (at < bytes) map_at(map, row, at, (int)(bytes - at) / FO_REAL_BYTES);
}
#endif

NEVER_INLINE void map_native_rows(const slice_run* run, int64_t begin, int64_t end) {
  const walk* w = &run->slices.walk;
  const int64_t bytes = w->operands->layout.reduced->size * FO_REAL_BYTES;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    for (int slice = 0; slice < item.slices; ++slice) {
      const position start = stepped(item.start, w->line, slice);
      const native_row row = {address(w->operands, &start, FO_INPUT),
                              address(w->operands, &start, FO_SECOND_INPUT),
                              address(w->operands, &start, FO_OUTPUT)};
      const vec sum = sum_native_row(row, bytes);
      map_native_row(make_map((slice_lanes){run, &item, 0}, SPLAT(0), sum), row, bytes);
    }
  }
}

#endif
