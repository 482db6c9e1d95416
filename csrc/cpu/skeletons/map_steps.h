// What an operator that writes a value for each element defines, and the steps made of that.
#ifndef FUSEDOPS_CPU_SKELETONS_MAP_STEPS_H
#define FUSEDOPS_CPU_SKELETONS_MAP_STEPS_H

#include "cpu/skeletons/units.h"

// What an operator keeps of a slice between the passes.
typedef struct {
  vec max, norm;
} lane_map;

// The operator's. It takes each slice's largest element and its state's sum, which are 0 if the job
// has stats.
INLINE lane_map make_map(slice_lanes at, vec max, vec sum);

// The operator's too: an element's result.
INLINE vec map_value(lane_map map, vec value, vec upstream);

// An operator that defines this name leaves that to the skeleton, and gives
// exp(score - map.max) * map.norm. A unit that is held then takes each exponential only once.
#ifdef SCALES_TERMS
enum { HOLDS_TERMS = true };

INLINE vec map_value(lane_map map, vec term, vec upstream) {
  (void)upstream;
  return term * map.norm;
}
#else
enum { HOLDS_TERMS = false };
#endif

// One that defines this name first works on a whole strip, in place.
#ifdef PREPARES_STRIPS
INLINE void prepare_strip(lane_map map, slice_strip x, int vectors);
#else
INLINE void prepare_strip(lane_map map, slice_strip x, int vectors) {
  (void)map, (void)x, (void)vectors;
}
#endif

// Turns a column's scores into their terms. Returns what absorbing and uniting them would.
INLINE lane_sums take_terms(vec* values, int64_t count, bool across) {
  vec max = largest_of(values, (int)count, SPLAT(-INFINITY));
  if (!across) max = SPLAT(largest_lane(max));
  const vec top = finite_top(max);
  lane_sums below = {.sum = {0}};  // the terms of 1 are counted apart, or they would swallow digits
  bits counted = {0};
  for (int64_t first = 0; first < count; first += STRIP) {
    const int vectors = (int)fo_min(count - first, STRIP);
    vec* terms = values + first;
    vec small[STRIP];
    exponentials(terms, vectors, top, terms);
    EACH_VECTOR(k, vectors) {
      small[k] = CHOOSE(terms[k] == 1, SPLAT(0), terms[k]);
      counted -= (bits)(terms[k] == 1);
    }
    absorb_upstream_sum((slice_strip){.upstream = small}, vectors, first == 0, &below);
  }
  // Exact, since no column is longer than ROUNDER.
  vec ones = (vec)((bits)SPLAT(ROUNDER) + counted) - ROUNDER;
  vec rest = below.sum + below.lost;
  if (!across) ones = SPLAT(sum_of_lanes(ones)), rest = SPLAT(sum_of_lanes(rest));
  return (lane_sums){max, rest + larger(ones - 1, SPLAT(0)), {0}};
}

INLINE vec mapped(lane_map map, slice_strip x, int k) {
  return map_value(map, x.values[k], TRAITS.from_result ? x.upstream[k] : SPLAT(0));
}

INLINE void write_mapped(char* to, const block_steps* steps, block b, lane_map map, slice_strip x,
                         int dtype) {
  const int64_t step = steps->vector_step;
  const int64_t ahead = steps->ahead;
  EACH_VECTOR(k, b.vectors - 1) {
    write_dense(to + k * step, LANES, mapped(map, x, k), dtype);
    __builtin_prefetch(pointer((intptr_t)to + k * step + ahead), 1);
  }
  to += (b.vectors - 1) * step;
  write_dense(to, b.last_lanes, mapped(map, x, b.vectors - 1), dtype);
  __builtin_prefetch(pointer((intptr_t)to + ahead), 1);
}

// In the usual case each result goes straight to memory.
INLINE void store_mapped(const slice_walk* w, const strip* s, lane_map map, slice_strip x) {
  const block_steps* steps = &w->walk.steps[FO_OUTPUT];
  if (!changes_results(w) && steps->lane_step == steps->itemsize && s->block.lanes == LANES) {
    char* to = address(w->walk.operands, &s->start, FO_OUTPUT);
    WITH_DTYPE(steps->dtype, write_mapped, to, steps, s->block, map, x);
    return;
  }
  EACH_VECTOR(k, s->block.vectors) x.values[k] = mapped(map, x, k);
  store_slice_strip(w, s, x.values);
}

#endif
