// The scores less their logsumexp.
#define OPERATOR log_softmax
#define STATE max_rest
#define MAPS_SHORT_SLICES
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at;
  // One +inf makes the whole slice NaN, as in PyTorch.
  return (lane_map){max, CHOOSE(magnitude(max) == INFINITY, SPLAT(NAN), log_of_one_plus(sum))};
}

INLINE vec map_value(lane_map map, vec value, vec upstream) {
  (void)upstream;
  return (value - map.max) - map.norm;
}

INLINE void map_short_slices(vec* values, int vectors, bool across) {
  vec top = largest_of(values, vectors, SPLAT(-HIGHEST));
  if (!across) top = SPLAT(largest_lane(top));
  vec terms[STRIP];
  for (int k = 0; k < vectors; ++k) {
    values[k] -= top;
    terms[k] = exponential(values[k]);
  }
  vec sum = sum_of(terms, vectors);
  if (!across) sum = SPLAT(sum_of_lanes(sum));
  vec rest = sum - 1;
  // Below 2, one element holds the maximum, and its 1 has swallowed digits of the others' terms.
  if (across || sum[0] < 2) {
    for (int k = 0; k < vectors; ++k) terms[k] = CHOOSE(values[k] < 0, terms[k], SPLAT(0));
    const vec below = sum_of(terms, vectors);
    rest = CHOOSE((sum >= 1) & (sum < 2), across ? below : SPLAT(sum_of_lanes(below)), rest);
  }
  const vec norm = CHOOSE(sum == INFINITY, SPLAT(NAN), log_of_one_plus(rest));
  for (int k = 0; k < vectors; ++k) values[k] -= norm;
}
