// The scores less their logsumexp.
#define OPERATOR log_softmax
#define STATE max_rest
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at;
  // One +inf makes the whole slice NaN, as in PyTorch.
  return (lane_map){max, CHOOSE(magnitude(max) == INFINITY, SPLAT(NAN), log_of_one_plus(sum))};
}

INLINE void map_values(lane_map map, slice_strip x, int count, vec* results) {
  EACH_ABREAST results[i] = (x.values[i] - map.max) - map.norm;
}
