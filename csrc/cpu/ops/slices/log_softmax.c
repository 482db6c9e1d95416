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
  lane_sums sums;
  absorb_values(values, vectors, true, &sums);
  if (!across) sums = unite_max_rest(sums);
  const lane_map map = make_map((slice_lanes){0}, sums.max, sums.sum);
  for (int k = 0; k < vectors; ++k) values[k] = map_value(map, values[k], SPLAT(0));
}
