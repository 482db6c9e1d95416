// log(sum(exp(scores))), and the stats if there is room for them.
#define OPERATOR logsumexp
#define STATE max_rest
#include "cpu/skeletons/reduce.h"

INLINE void finish(slice_lanes at, lane_sums sums) {
  const vec max = sums.max;
  const vec sum = sums.sum + sums.lost;
  write_per_slice(at, FO_PER_SLICE, 0, max + log_of_one_plus(sum));
  if (!has_stats(at.run)) return;
  write_per_slice(at, FO_STATS, 0, finite_top(max));
  write_per_slice(at, FO_STATS, 1, whole_sum(max, sum));
}
