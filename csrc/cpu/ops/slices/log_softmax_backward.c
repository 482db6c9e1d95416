// The scores' gradient, from log_softmax's result.
#define OPERATOR log_softmax_backward
#define STATE upstream_sum
#define ABSENT (-INFINITY)
#define PREPARES_STRIPS
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  (void)at, (void)max;
  return (lane_map){.norm = sum};
}

// Puts probabilities in the place of their logs. One near 1 would lose what it lacks, which is all
// of a confident loss's gradient. So it becomes its excess over 1, and the upstream gradient takes
// the rest. A slice has only one such, which is the largest in its lane.
INLINE void prepare_strip(lane_map map, slice_strip x, int vectors) {
  const real near_one = (real)-0.25;
  const vec top = largest_of(x.values, vectors, SPLAT(near_one));
  if (largest_lane(top) == near_one) {
    exponentials(x.values, vectors, SPLAT(0), x.values);
    return;
  }
  vec terms[STRIP];
  vec power;
  const vec excess = split_exponential(top, &power);
  exponentials(x.values, vectors, SPLAT(0), terms);
  EACH_VECTOR(k, vectors) {
    x.upstream[k] = CHOOSE(x.values[k] == top, x.upstream[k] - map.norm, x.upstream[k]);
    x.values[k] = CHOOSE(x.values[k] == top, excess, terms[k]);
  }
}

INLINE vec map_value(lane_map map, vec probability, vec upstream) {
  return upstream - probability * map.norm;
}
