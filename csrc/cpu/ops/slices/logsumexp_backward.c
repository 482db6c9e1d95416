// softmax(scores) times each slice's upstream gradient.
#define OPERATOR logsumexp_backward
#define STATE max_rest
#define SCALES_TERMS
#include "cpu/skeletons/map.h"

INLINE lane_map make_map(slice_lanes at, vec max, vec sum) {
  const vec top = has_stats(at.run) ? read_per_slice(at, FO_STATS, 0) : finite_top(max);
  const vec whole = has_stats(at.run) ? read_per_slice(at, FO_STATS, 1) : whole_sum(max, sum);
  return (lane_map){top, CHOOSE(whole == 0, whole, read_per_slice(at, FO_PER_SLICE, 0) / whole)};
}
