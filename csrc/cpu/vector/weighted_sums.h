// Running sums in each lane of weight * exp(element), for weights of any sign.
#ifndef FUSEDOPS_CPU_VECTOR_WEIGHTED_SUMS_H
#define FUSEDOPS_CPU_VECTOR_WEIGHTED_SUMS_H

#include "cpu/vector/sums.h"

// `lead` sums the weights of the elements that equal the maximum. Kept apart, it swallows no small
// term, and may cancel exactly. The maximum is clamped as core/max_sum.h says.
typedef struct {
  lane_sums rest;
  vec lead;
} lane_weighted_sums;

INLINE lane_weighted_sums empty_weighted_sums(void) {
  return (lane_weighted_sums){{SPLAT(-HIGHEST), {0}, {0}}, {0}};
}

// Against `top`, which is at least its maximum.
INLINE lane_weighted_sums restated(lane_weighted_sums state, vec top) {
  const bits is_beaten = (bits)(state.rest.max < top);
  const vec shrink = exponential(state.rest.max - top);
  const vec sum = state.rest.sum + choose(is_beaten, state.lead, SPLAT(0));
  return (lane_weighted_sums){{top, sum * shrink, state.rest.lost * shrink},
                              choose(is_beaten, SPLAT(0), state.lead)};
}

// Both are against the state's maximum. What the lead loses to rounding goes to the rest.
INLINE void add_to_weighted_sums(lane_weighted_sums* state, vec lead, vec rest) {
  lane_sums leading = {.sum = state->lead};
  add_to_sums(&leading, lead);
  state->lead = leading.sum;
  add_to_sums(&state->rest, rest + leading.lost);
}

INLINE void merge_weighted_sums(lane_weighted_sums* state, lane_weighted_sums other) {
  const vec top = larger(other.rest.max, state->rest.max);
  *state = restated(*state, top);
  other = restated(other, top);
  add_to_weighted_sums(state, other.lead, other.rest.sum + other.rest.lost);
}

// As unite_max_rest.
INLINE lane_weighted_sums unite_lead_rest(const lane_weighted_sums* own, int count) {
  vec maxima[LANES];
  vec rests[LANES];
  vec leads[LANES];
  EACH_VECTOR(k, count) maxima[k] = own[k].rest.max;
  const vec top = largest_of_each(maxima, count);
  EACH_VECTOR(k, count) {
    const lane_weighted_sums state = restated(own[k], SPLAT(top[k]));
    rests[k] = state.rest.sum + state.rest.lost;
    leads[k] = state.lead;
  }
  return (lane_weighted_sums){{top, sum_of_each(rests, count), {0}}, sum_of_each(leads, count)};
}

// Works in both arrays. A weight of 0 removes its element, even a NaN.
INLINE void absorb_weighted_values(vec* values, vec* weights, int count, bool is_first,
                                   lane_weighted_sums* state) {
  vec terms[STRIP];
  EACH_VECTOR(k, count) values[k] = CHOOSE(weights[k] == 0, SPLAT(-INFINITY), values[k]);
  const vec top = clamped(largest_of(values, count, is_first ? SPLAT(-HIGHEST) : state->rest.max));
  exponentials(values, count, top, terms);
  EACH_VECTOR(k, count) {
    terms[k] = CHOOSE(values[k] == top, SPLAT(0), terms[k] * weights[k]);
    weights[k] = CHOOSE(values[k] == top, weights[k], SPLAT(0));
  }
  const vec lead = sum_of(weights, count);
  const vec rest = sum_of(terms, count);
  if (is_first) {
    *state = (lane_weighted_sums){{top, rest, {0}}, lead};
  } else {
    *state = restated(*state, top);
    add_to_weighted_sums(state, lead, rest);
  }
}

#endif
