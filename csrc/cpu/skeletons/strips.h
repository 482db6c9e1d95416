// One strip of a slice operator: how it is loaded, summed and stored.
//
// An operator's file defines OPERATOR, its name, and STATE, one of the states below. Then it
// includes reduce.h or map.h, and defines the functions that that header declares.
#ifndef FUSEDOPS_CPU_SKELETONS_STRIPS_H
#define FUSEDOPS_CPU_SKELETONS_STRIPS_H

#include "core/slice_job.h"

#define OPERANDS FO_SLICE_OPERANDS
#include "cpu/vector/weighted_sums.h"

// What the state is kept in: see cpu/vector. An operator that reduces may name another kind.
#ifndef SUMS
#define SUMS sums
#endif
typedef JOIN(lane, SUMS) slice_sums;

// A constant, so every test of a trait is decided at compile time.
#define TRAITS JOIN(JOIN(fo, OPERATOR), op)

#define HAS_SECOND_VALUE (TRAITS.from_result || TRAITS.weighs)

// What stands for an element that is masked out, or past the end of its slice.
#define ABSENT (HAS_SECOND_VALUE ? 0 : -INFINITY)

typedef struct {
  walk walk;
  real scale, factor;
} slice_walk;

// Where a strip is loaded to.
typedef struct {
  vec* values;    // the scores, or the forward result
  vec* upstream;  // with the forward result; or the weights of an operator that weighs
} slice_strip;

INLINE bool has(const slice_walk* w, int operand) { return fo_has(w->walk.operands, operand); }

INLINE void apply_mask(const vec* kept, int vectors, vec* values, real dropped) {
  EACH_VECTOR(k, vectors) values[k] = CHOOSE(kept[k] == 0, SPLAT(dropped), values[k]);
}

// The strip comes by value, so that a call with no options never works out their offsets.
static void apply_options(const slice_walk* w, strip s, slice_strip x) {
  const int vectors = s.block.vectors;
  vec other[STRIP];
  if (has(w, FO_SCALE)) {
    read_strip(&w->walk, &s, FO_SCALE, other);
    EACH_VECTOR(k, vectors) x.values[k] *= other[k];
  }
  const vec scale = SPLAT(w->scale);
  if (has(w, FO_BIAS)) {
    read_strip(&w->walk, &s, FO_BIAS, other);
    EACH_VECTOR(k, vectors) x.values[k] = fused(x.values[k], scale, other[k]);
  } else if (w->scale != 1) {
    EACH_VECTOR(k, vectors) x.values[k] *= scale;
  }
  if (!has(w, FO_MASK)) return;
  read_strip(&w->walk, &s, FO_MASK, other);
  apply_mask(other, vectors, x.values, ABSENT);
  if (TRAITS.from_result) apply_mask(other, vectors, x.upstream, 0);
}

INLINE void load_slice_strip(const slice_walk* w, const strip* s, slice_strip x) {
  read_strip(&w->walk, s, FO_INPUT, x.values);
  if (TRAITS.from_result) read_strip(&w->walk, s, FO_UPSTREAM, x.upstream);
  if (TRAITS.weighs) {
    read_strip(&w->walk, s, FO_WEIGHTS, x.upstream);
  } else if (w->scale != 1 || has(w, FO_SCALE) || has(w, FO_BIAS) || has(w, FO_MASK)) {
    apply_options(w, *s, x);
  }
  if (ABSENT != 0) fill_strip(s, x.values, ABSENT);
}

// An entry of no weight has no gradient, even where the factor is infinite.
INLINE vec times_factor(vec gradient, vec factor) {
  return CHOOSE(gradient == 0, gradient, gradient * factor);
}

OUTLINE void apply_factor_and_mask(const slice_walk* w, strip s, vec* values) {
  const int vectors = s.block.vectors;
  vec other[STRIP];
  if (TRAITS.is_gradient && has(w, FO_FACTOR)) {
    read_strip(&w->walk, &s, FO_FACTOR, other);
    EACH_VECTOR(k, vectors) values[k] = times_factor(values[k], other[k]);
  } else if (TRAITS.is_gradient && w->factor != 1) {
    const vec factor = SPLAT(w->factor);
    EACH_VECTOR(k, vectors) values[k] = times_factor(values[k], factor);
  }
  if (!has(w, FO_MASK)) return;
  read_strip(&w->walk, &s, FO_MASK, other);
  apply_mask(other, vectors, values, TRAITS.masks_to_minus_infinity ? -INFINITY : 0);
}

INLINE bool changes_results(const slice_walk* w) {
  return w->factor != 1 || has(w, FO_FACTOR) || has(w, FO_MASK);
}

INLINE void store_slice_strip(const slice_walk* w, const strip* s, vec* values) {
  if (changes_results(w)) apply_factor_and_mask(w, *s, values);
  write_strip(&w->walk, s, values);
}

// The states, as in cuda/device/states.cuh. Each absorbs a strip, and unites slices' lanes.

INLINE void absorb_max_rest(slice_strip x, int vectors, bool is_first, lane_sums* state) {
  absorb_values(x.values, vectors, is_first, state);
}

INLINE void absorb_upstream_sum(slice_strip x, int vectors, bool is_first, lane_sums* state) {
  const vec sum = sum_of(x.upstream, vectors);
  if (is_first) {
    state->sum = sum;
  } else {
    add_to_sums(state, sum);
  }
}

INLINE lane_sums unite_upstream_sum(const lane_sums* own, int count) {
  vec sums[LANES];
  EACH_VECTOR(k, count) sums[k] = own[k].sum + own[k].lost;
  return (lane_sums){own->max, sum_of_each(sums, count), {0}};
}

INLINE void absorb_weighted_upstream_sum(slice_strip x, int vectors, bool is_first,
                                         lane_sums* state) {
  vec products[STRIP];
  EACH_VECTOR(k, vectors) products[k] = x.upstream[k] * x.values[k];
  absorb_upstream_sum((slice_strip){.upstream = products}, vectors, is_first, state);
}

INLINE lane_sums unite_weighted_upstream_sum(const lane_sums* own, int count) {
  return unite_upstream_sum(own, count);
}

INLINE void absorb_lead_rest(slice_strip x, int vectors, bool is_first, lane_weighted_sums* state) {
  absorb_weighted_values(x.values, x.upstream, vectors, is_first, state);
}

// A max_rest's sum with the largest element's own term, against finite_top(max).
INLINE vec whole_sum(vec max, vec rest) {
  return rest + CHOOSE(max == finite_top(max), SPLAT(1), larger(max, SPLAT(0)));
}

#endif
