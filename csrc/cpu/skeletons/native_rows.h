// A gradient from the result, on dense rows of one dtype. It has so little arithmetic that holding
// a copy of a row would double its time, so both passes read the row where it lies.
#ifndef FUSEDOPS_CPU_SKELETONS_NATIVE_ROWS_H
#define FUSEDOPS_CPU_SKELETONS_NATIVE_ROWS_H

#include "cpu/skeletons/map_steps.h"

enum { PAIR_LENGTH = 2 * LANES, ABREAST_LENGTH = ABREAST * LANES, STRIP_LENGTH = STRIP * LANES };

INLINE bool has_native_rows(const slice_run* run) {
  const slice_walk* w = &run->slices;
  const fo_operands* operands = w->walk.operands;
  const fo_dim* axis = operands->layout.reduced;
  const fo_dtype dtype = operands->dtype[FO_INPUT];
  if (!TRAITS.from_result || operands->layout.segments > 1 || axis->size < LANES ||
      has(w, FO_MASK) || (has(w, FO_FACTOR) && axis->stride[FO_FACTOR] != 0)) {
    return false;
  }
  // The shortest rows, and short ones of 16 bits, are faster transposed.
  if (w->walk.across && (run->pieces > 1 || dtype != REAL_DTYPE || axis->size < PAIR_LENGTH))
    return false;
  for (int stream = 0; stream <= FO_SECOND_INPUT; ++stream) {
    if (operands->dtype[stream] != dtype || axis->stride[stream] != fo_itemsize(dtype))
      return false;
  }
  return true;
}

// A row, or the piece of it that an item has.
typedef struct {
  const char *result, *upstream;
  char* gradient;
  int64_t length;
  real factor;
} native_row;

INLINE void prefetch_beyond(const char* from) {
  __builtin_prefetch(pointer((intptr_t)from + FO_PREFETCH_ALONG));
}

INLINE vec term_at(native_row row, int64_t at, int lanes, int dtype) {
  const int64_t offset = at * fo_itemsize(dtype);
  vec value = read_dense(row.result + offset, lanes, dtype);
  vec pull = read_dense(row.upstream + offset, lanes, dtype);
  lane_sums own = {.sum = {0}};
  JOIN(absorb, STATE)((slice_strip){&value, &pull}, 1, true, &own);
  prefetch_beyond(row.result + offset), prefetch_beyond(row.upstream + offset);
  return own.sum;
}

INLINE real sum_native_row(native_row row, int dtype) {
  lane_sums sums = {.sum = {0}};
  for (int64_t at = 0;;) {
    vec even = {0};
    vec odd = {0};
    for (const int64_t end = fo_min(at + STRIP_LENGTH / 2, row.length); at + PAIR_LENGTH <= end;
         at += PAIR_LENGTH) {
      even += term_at(row, at, LANES, dtype);
      odd += term_at(row, at + LANES, LANES, dtype);
    }
    if (at + PAIR_LENGTH <= row.length) {
      add_to_sums(&sums, even + odd);
      continue;
    }
    if (at + LANES <= row.length) even += term_at(row, at, LANES, dtype), at += LANES;
    if (at < row.length) odd += term_at(row, at, (int)(row.length - at), dtype);
    return sum_of_lanes(sums.sum + (sums.lost + (even + odd)));
  }
}

INLINE void write_at(native_row row, int64_t at, int lanes, vec gradient, int dtype) {
  char* to = row.gradient + at * fo_itemsize(dtype);
  if (row.factor != 1) gradient = times_factor(gradient, SPLAT(row.factor));
  write_dense(to, lanes, gradient, dtype);
  prefetch_beyond(to);
}

INLINE void map_at(lane_map map, native_row row, int64_t at, int count, int lanes, int dtype) {
  vec values[ABREAST];
  vec pulls[ABREAST];
  EACH_ABREAST {
    const int64_t offset = (at + (int64_t)i * LANES) * fo_itemsize(dtype);
    values[i] = read_dense(row.result + offset, lanes, dtype);
    pulls[i] = read_dense(row.upstream + offset, lanes, dtype);
  }
  map_values(map, (slice_strip){values, pulls}, count, values);
  EACH_ABREAST write_at(row, at + (int64_t)i * LANES, lanes, values[i], dtype);
}

INLINE void map_native_row(lane_map map, native_row row, int dtype) {
  int64_t at = 0;
  for (; at + ABREAST_LENGTH <= row.length; at += ABREAST_LENGTH)
    map_at(map, row, at, ABREAST, LANES, dtype);
  for (; at + LANES <= row.length; at += LANES) map_at(map, row, at, 1, LANES, dtype);
  if (at < row.length) map_at(map, row, at, 1, (int)(row.length - at), dtype);
}

INLINE native_row find_row(const slice_walk* w, const slice_item* item, int slice) {
  const fo_operands* operands = w->walk.operands;
  const fo_dim* axis = operands->layout.reduced;
  const int64_t first = item->first_strip * w->walk.strip_length;
  const position start = stepped(stepped(item->start, w->walk.line, slice), axis, first);
  native_row row = {address(operands, &start, FO_INPUT), address(operands, &start, FO_SECOND_INPUT),
                    address(operands, &start, FO_OUTPUT),
                    fo_min(item->end_strip * w->walk.strip_length, axis->size) - first, w->factor};
  if (has(w, FO_FACTOR))
    row.factor =
        read_vector(address(operands, &start, FO_FACTOR), 0, (int)operands->dtype[FO_FACTOR], 1)[0];
  return row;
}

// `totals` has a lane for each of the unit's rows, if it is in pieces. All rows are summed before
// any is mapped, so that a short one does not wait for its own sum.
INLINE void map_native_item(const slice_run* run, int64_t index, vec totals, int dtype) {
  const slice_item item = find_item(run, index);
  if (item.first_strip >= item.end_strip) return;
  real sums[FO_UNIT_VECTORS * LANES];
  for (int i = 0; i < item.slices; ++i)
    sums[i] = run->partials ? totals[i] : sum_native_row(find_row(&run->slices, &item, i), dtype);
  for (int i = 0; i < item.slices; ++i) {
    const lane_map map = make_map((slice_lanes){run, &item, 0}, SPLAT(0), SPLAT(sums[i]));
    map_native_row(map, find_row(&run->slices, &item, i), dtype);
  }
}

NEVER_INLINE void map_native_rows(const slice_run* run, int64_t begin, int64_t end) {
  const int dtype = run->slices.walk.steps[FO_INPUT].dtype;
  vec totals = {0};
  for (int64_t index = begin; index < end; ++index) {
    if (run->partials && (index == begin || index % run->pieces == 0)) {
      const lane_sums merged = merged_pieces(run, index, 0);
      totals = merged.sum + merged.lost;
    }
    WITH_DTYPE(dtype, map_native_item, run, index, totals);
  }
}

#endif
