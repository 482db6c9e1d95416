// The scores' gradient, from log_softmax's result.
#define OPERATOR log_softmax_backward
#define STATE upstream_sum
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at, (void)max;
  return (lane_map){.norm = sum};
}

INLINE vec map_value(lane_map map, vec value, vec upstream) {
  // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
  vec power;
  const vec excess = split_exponential(value, &power);
  return CHOOSE(value > (real)-0.25, (upstream - map.norm) - excess * map.norm,
                upstream - exponential(value) * map.norm);
}
