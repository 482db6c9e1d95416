// The scores' gradient, from softmax's result.
#define OPERATOR softmax_backward
#define STATE weighted_upstream_sum
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at, (void)max;
  return (lane_map){.norm = sum};
}

INLINE vec map_value(lane_map map, vec value, vec upstream) {
  return value * (upstream - map.norm);
}
