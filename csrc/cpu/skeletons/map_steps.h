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

// The operator's too: the results of up to ABREAST vectors, which may take their values' place.
INLINE void map_values(lane_map map, slice_strip x, int count, vec* results);

// An operator that defines this name leaves that to the skeleton, and gives
// exp(score - map.max) * map.norm. A unit that is held then takes each exponential only once.
#ifdef SCALES_TERMS
enum { HOLDS_TERMS = true };

INLINE void map_values(lane_map map, slice_strip x, int count, vec* results) {
  EACH_ABREAST results[i] = x.values[i] * map.norm;
}
#else
enum { HOLDS_TERMS = false };
#endif

// A column's terms of 1 are counted apart, or they would swallow the others' digits.
typedef struct {
  vec ones, rest;
} term_sums;

// Turns a column's scores into their terms.
INLINE term_sums take_terms(vec* values, int64_t count, vec max) {
  const vec top = finite_top(max);
  lane_sums below = {.sum = {0}};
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
  return (term_sums){(vec)((bits)SPLAT(ROUNDER) + counted) - ROUNDER, below.sum + below.lost};
}

// What absorbing the scores would have given.
INLINE lane_sums state_of_terms(vec max, term_sums sums) {
  return (lane_sums){max, sums.rest + larger(sums.ones - 1, SPLAT(0)), {0}};
}

INLINE lane_sums take_terms_across(vec* values, int64_t count) {
  const vec max = largest_of(values, (int)count, SPLAT(-INFINITY));
  return state_of_terms(max, take_terms(values, count, max));
}

INLINE slice_strip from_vector(slice_strip x, int k) {
  return (slice_strip){x.values + k, TRAITS.from_result ? x.upstream + k : NULL};
}

INLINE vec mapped(lane_map map, slice_strip x, int k) {
  vec result;
  map_values(map, from_vector(x, k), 1, &result);
  return result;
}

INLINE void write_few(char* to, int64_t step, int64_t ahead, lane_map map, slice_strip x, int count,
                      int lanes, int dtype) {
  vec results[ABREAST];
  map_values(map, x, count, results);
  EACH_ABREAST {
    write_dense(to + i * step, lanes, results[i], dtype);
    __builtin_prefetch(pointer((intptr_t)to + i * step + ahead), 1);
  }
}

INLINE void write_mapped(char* to, const block_steps* steps, block b, lane_map map, slice_strip x,
                         int dtype) {
  const int64_t step = steps->vector_step;
  const int64_t ahead = steps->ahead;
  const int whole = whole_vectors(b);
  int k = 0;
  for (; k + ABREAST <= whole; k += ABREAST)
    write_few(to + k * step, step, ahead, map, from_vector(x, k), ABREAST, LANES, dtype);
  for (; k < b.vectors; ++k)
    write_few(to + k * step, step, ahead, map, from_vector(x, k), 1, lanes_in(b, k), dtype);
}

// In the usual case each result goes straight to memory.
INLINE void store_mapped(const slice_walk* w, const strip* s, lane_map map, slice_strip x) {
  const block_steps* steps = &w->walk.steps[FO_OUTPUT];
  if (!changes_results(w) && steps->lane_step == steps->itemsize && s->block.lanes == LANES) {
    char* to = address(w->walk.operands, &s->start, FO_OUTPUT);
    WITH_DTYPE(steps->dtype, write_mapped, to, steps, s->block, map, x);
    return;
  }
  int k = 0;
  for (; k + ABREAST <= s->block.vectors; k += ABREAST)
    map_values(map, from_vector(x, k), ABREAST, x.values + k);
  for (; k < s->block.vectors; ++k) x.values[k] = mapped(map, x, k);
  store_slice_strip(w, s, x.values);
}

#endif
