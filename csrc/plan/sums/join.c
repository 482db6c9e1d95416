#include "plan/sums/join.h"

#include "core/integers.h"
#include "plan/sums/tuning.h"

void fo_start_join(fo_join_plan* join, char* result, fo_dtype dtype, double factor) {
  *join = (fo_join_plan){.dtype = dtype, .count = 1, .factor = factor};
  join->result = result;
}

int64_t fo_add_joined_dim(fo_join_plan* join, int64_t size, int64_t stride, int itemsize) {
  const int64_t dense = join->count * itemsize;
  const int last = join->dim_count - 1;
  join->count *= size;
  if (last >= 0 && join->dims[last].size * join->dims[last].stride == stride) {
    join->dims[last].size *= size;
  } else if (size > 1) {
    join->dims[last + 1].size = size;
    join->dims[join->dim_count++].stride = stride;
  }
  return dense;
}

void fo_finish_join(fo_sum_plan* plan, fo_join_plan* join, int splits, int itemsize,
                    const fo_limits* limits) {
  const int64_t enough = (int64_t)limits->multiprocessors * FO_JOIN_BLOCKS_A_MULTIPROCESSOR;
  const int64_t shortest =
      fo_max(fo_min(fo_ceil_pow2(join->count), FO_SHORTEST_JOINED_RUN),
             FO_MAX_THREADS / fo_ceil_pow2(fo_ceil_div(splits, FO_JOIN_DEPTH)));
  join->run_bits = fo_floor_log2(fo_clamp(join->count / enough, shortest, FO_MAX_THREADS));
  join->grid = (fo_sum_grid){fo_ceil_div(join->count, (int64_t)1 << join->run_bits), FO_MAX_THREADS,
                             FO_MAX_THREADS * (int)sizeof(double)};
  join->splits = splits;
  join->offset = (int64_t)plan->workspace_bytes;
  plan->workspace_bytes += (size_t)(join->count * splits * itemsize);
}
