// exp(scores) over its sum.
#define OPERATOR softmax
#define STATE max_rest
#define SCALES_TERMS
#include "cpu/skeletons/map.h"

// One +inf makes the whole slice NaN, as in PyTorch.
INLINE vec norm_of(vec whole) { return CHOOSE(whole == INFINITY, SPLAT(NAN), 1 / whole); }

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at;
  return (lane_map){finite_top(max), norm_of(whole_sum(max, sum))};
}
