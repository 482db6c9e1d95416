// Running sums in each lane.
#ifndef FUSEDOPS_CPU_VECTOR_SUMS_H
#define FUSEDOPS_CPU_VECTOR_SUMS_H

#include "cpu/vector/folds.h"
#include "cpu/vector/walk.h"

// In each lane, the largest element and the sum of the others' terms, which beside its own term of
// 1 would be lost. `lost` is what rounding has taken from a long sum.
typedef struct {
  vec max, sum, lost;
} lane_sums;

INLINE lane_sums empty_sums(void) { return (lane_sums){SPLAT(-INFINITY), {0}, {0}}; }

INLINE void add_to_sums(lane_sums* state, vec sum) {
  const vec total = state->sum + sum;
  const vec taken = total - state->sum;
  const vec lost = state->lost + ((state->sum - (total - taken)) + (sum - taken));
  state->sum = total;
  state->lost = CHOOSE(magnitude(total) < INFINITY, lost, SPLAT(0));
}

// `sum` is against `top`, which is at least the state's maximum. Here and below, a term is
// exp(distance * rate).
INLINE void raise_at_rate(lane_sums* state, vec top, vec sum, real rate) {
  const vec shrink = exponential((finite_top(state->max) - finite_top(top)) * rate);
  *state = (lane_sums){top, state->sum * shrink, state->lost * shrink};
  add_to_sums(state, sum);
}

INLINE void raise_sums(lane_sums* state, vec top, vec sum) { raise_at_rate(state, top, sum, 1); }

INLINE void merge_sums(lane_sums* state, lane_sums other) {
  const vec top = larger(other.max, state->max);
  const vec shrink = exponential(finite_top(other.max) - finite_top(top));
  const vec beaten = exponential(smaller(other.max, state->max) - finite_top(top));
  raise_sums(state, top, fused(other.sum + other.lost, shrink, beaten));
}

// Of up to LANES slices that each lie along the lanes. The result has a lane for each: see folds.h.
INLINE lane_sums unite_at_rate(const lane_sums* own, int count, real rate) {
  vec maxima[LANES];
  vec terms[LANES];
  vec holders[LANES];
  EACH_VECTOR(k, count) maxima[k] = own[k].max;
  const vec top = largest_of_each(maxima, count);
  const vec shift = finite_top(top);
  EACH_VECTOR(k, count) terms[k] = (own[k].max - shift[k]) * rate;
  exponentials(terms, count, SPLAT(0), terms);
  EACH_VECTOR(k, count) {
    const vec sum = own[k].sum + own[k].lost;
    terms[k] = CHOOSE(own[k].max == shift[k], sum, (1 + sum) * terms[k]);
    holders[k] = CHOOSE(own[k].max == shift[k], SPLAT(1), SPLAT(0));
  }
  const vec ties = larger(sum_of_each(holders, count) - 1, SPLAT(0));
  return (lane_sums){top, sum_of_each(terms, count) + ties, {0}};
}

INLINE lane_sums unite_max_rest(const lane_sums* own, int count) {
  return unite_at_rate(own, count, 1);
}

// Each element meets the largest so far, and the smaller of the two gives a term.
INLINE void absorb_at_rate(const vec* values, int count, bool is_first, real rate,
                           lane_sums* state) {
  vec terms[STRIP];
  vec top = is_first ? SPLAT(-INFINITY) : state->max;
  EACH_VECTOR(k, count) {
    terms[k] = smaller(values[k], top);
    top = larger(values[k], top);
  }
  // The first of all meets -inf, and needs no exponential.
  if (is_first) terms[0] = larger(SPLAT(0), terms[0]);
  vec shift = finite_top(top);
  if (rate != 1) {
    EACH_VECTOR(k, count - is_first) terms[k + is_first] = (terms[k + is_first] - shift) * rate;
    shift = SPLAT(0);
  }
  exponentials(terms + is_first, count - is_first, shift, terms + is_first);
  if (is_first) {
    *state = (lane_sums){top, sum_of(terms, count), {0}};
  } else {
    raise_at_rate(state, top, sum_of(terms, count), rate);
  }
}

INLINE void absorb_values(const vec* values, int count, bool is_first, lane_sums* state) {
  absorb_at_rate(values, count, is_first, 1, state);
}

#endif
