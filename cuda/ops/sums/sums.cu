// Runs a sum's kernel, and then joins the partial sums of its splits in a fixed order.
#include "ops/sums/sums.cuh"

namespace fo {

struct JoinParams : fo_join_plan {
  const char* partials;
};

template <class Real>
FO_KERNEL(4)
void join_kernel(FO_PARAMS(JoinParams) p) {
  const int run = 1 << p.run_bits, shares = blockDim.x >> p.run_bits;
  const int share = threadIdx.x >> p.run_bits;
  uint64_t index = (uint64_t(blockIdx.x) << p.run_bits) + (threadIdx.x & (run - 1));
  const int splits = index < uint64_t(p.count) ? p.splits : 0;
  wait_for_earlier_kernels();
  Real sum = 0;
  FO_NO_UNROLL for (int first = share; first < splits; first += FO_JOIN_DEPTH * shares) {
    const char* from = p.partials + (first * p.count + index) * sizeof(Real);
    Real partials[FO_JOIN_DEPTH] = {};
    FO_UNROLL for (int k = 0; k < FO_JOIN_DEPTH; ++k, from += shares * p.count * sizeof(Real)) {
      if (first + k * shares >= splits) break;
      partials[k] = load<Real>(from);
    }
    sum += fold<FO_JOIN_DEPTH>(Add(), [&](int k) { return partials[k]; });
  }
  Real* scratch = reinterpret_cast<Real*>(shared_memory());
  FO_NO_UNROLL for (int half = shares / 2; half > 0; half /= 2) {
    if (share >= half && share < 2 * half) scratch[threadIdx.x] = sum;
    sync_block();  // or a share reads its peer's sum before it is written
    if (share < half) sum += scratch[threadIdx.x + half * run];
  }
  if (share > 0 || splits == 0) return;
  char* to = p.result;
  FO_NO_UNROLL for (int d = 0; d < p.dim_count; ++d) {
    const uint64_t outer = d + 1 < p.dim_count ? index / uint64_t(p.dims[d].size) : 0;
    to += int64_t(index - outer * p.dims[d].size) * p.dims[d].stride;
    index = outer;
  }
  write_one(to, p.dtype, sum * Real(p.factor));
}

}  // namespace fo

bool fo_cuda_sums(const fo_sum_job* job, const fo_sum_plan* plan, const fo_launch* where,
                  fo_error* error) {
  using namespace fo;
  SumLauncher* first = job->kind == FO_LOG_PRODUCT             ? launch_log_product
                       : job->kind == FO_LOG_PRODUCT_GRADIENTS ? launch_log_product_gradients
                       : plan->lines.is_plain                  ? launch_plain_lines
                                                               : launch_lines;
  if (!first(*job, *plan, *where, error)) return false;
  for (const fo_join_plan& join : plan->joins) {
    if (join.grid.blocks == 0) continue;
    const JoinParams p = {join, static_cast<const char*>(where->workspace) + join.offset};
    const LaunchShape shape = shape_of(join.grid, *plan);
    if (!(job->operands.wide ? launch<join_kernel<double>>(p, shape, *where, error)
                             : launch<join_kernel<float>>(p, shape, *where, error)))
      return false;
  }
  return true;
}
