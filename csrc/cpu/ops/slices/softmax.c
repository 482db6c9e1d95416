// exp(scores) over its sum.
#define OPERATOR softmax
#define STATE max_rest
#define MAPS_SHORT_SLICES
#include "cpu/skeletons/map.h"

// One +inf makes the whole slice NaN, as in PyTorch.
INLINE vec norm_of(vec whole) { return CHOOSE(whole == INFINITY, SPLAT(NAN), 1 / whole); }

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at;
  return (lane_map){finite_top(max), norm_of(whole_sum(max, sum))};
}

INLINE vec map_value(lane_map map, vec value, vec upstream) {
  (void)upstream;
  return exponential(value - map.max) * map.norm;
}

// With one exponential for each element.
INLINE void map_short_slices(vec* values, int vectors, bool across) {
  vec top = largest_of(values, vectors, SPLAT(-HIGHEST));
  if (!across) top = SPLAT(largest_lane(top));
  for (int k = 0; k < vectors; ++k) values[k] = exponential(values[k] - top);
  const vec sum = sum_of(values, vectors);
  const vec norm = norm_of(across ? sum : SPLAT(sum_of_lanes(sum)));
  for (int k = 0; k < vectors; ++k) values[k] *= norm;
}
