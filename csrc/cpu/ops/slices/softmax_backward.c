// The scores' gradient, from softmax's result.
#define OPERATOR softmax_backward
#define STATE weighted_upstream_sum
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at, (void)max;
  return (lane_map){.norm = sum};
}

INLINE void map_values(lane_map map, slice_strip x, int count, vec* results) {
  EACH_ABREAST results[i] = x.values[i] * (x.upstream[i] - map.norm);
}
