// The scores' gradient, from log_softmax's result.
#define OPERATOR log_softmax_backward
#define STATE upstream_sum
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at, (void)max;
  return (lane_map){.norm = sum};
}

// A probability near 1 would lose what it lacks, which is all of a confident loss's gradient. So it
// becomes its excess over 1, and the upstream gradient takes the rest.
INLINE void map_values(lane_map map, slice_strip x, int count, vec* results) {
  const vec near_one = SPLAT(-0.25);
  vec power[ABREAST];
  vec excess[ABREAST];
  split_exponentials(x.values, count, power, excess);
  EACH_ABREAST {
    const vec probability = joined_exponential(x.values[i], power[i], excess[i]);
    results[i] = if_less(near_one, x.values[i], x.upstream[i] - map.norm, x.upstream[i]) -
                 if_less(near_one, x.values[i], excess[i], probability) * map.norm;
  }
}
