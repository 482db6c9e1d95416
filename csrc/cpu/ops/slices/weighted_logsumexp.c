// log(sum(weights * exp(input))). With room for the sums' signs, the log of their magnitudes.
#define OPERATOR weighted_logsumexp
#define STATE lead_rest
#define SUMS weighted_sums
#include "cpu/skeletons/reduce.h"

// Of size + lost. Weights may be subnormal, which `logarithm` can't take.
INLINE vec log_of_size(vec size, vec lost) {
  const bits is_tiny = (bits)(size < BY_WIDTH(FLT_MIN, DBL_MIN));
  const vec normal = choose(is_tiny, size * (real)0x1p64, size);
  return logarithm(normal, (size - 1) + lost) - choose(is_tiny, SPLAT(64 / LOG2_E), SPLAT(0));
}

INLINE void finish(slice_lanes at, lane_weighted_sums sums) {
  lane_sums total = {.sum = sums.lead};
  add_to_sums(&total, sums.rest.sum + sums.rest.lost);
  const vec sign = CHOOSE(total.sum < 0, SPLAT(-1), CHOOSE(total.sum > 0, SPLAT(1), total.sum));
  vec result = sums.rest.max + log_of_size(magnitude(total.sum), total.lost * sign);
  if (has(&at.run->slices, FO_SIGNS)) {
    write_per_slice(at, FO_SIGNS, 0, sign);
  } else {
    result = CHOOSE(total.sum < 0, SPLAT(NAN), result);
  }
  write_per_slice(at, FO_PER_SLICE, 0, result);
  if (!has_stats(at.run)) return;
  write_per_slice(at, FO_STATS, 0, sums.rest.max);
  write_per_slice(at, FO_STATS, 1, total.sum);
}
