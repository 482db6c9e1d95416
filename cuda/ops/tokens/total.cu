// The second launch of a mean or a sum.
#include "ops/tokens/params.cuh"

namespace fo {

template <class Real>
struct TotalParams {
  typename Rules<Real>::fo_rules rules;
  const char* totals;
  int64_t count;
};

// One block adds the totals up in a fixed order.
template <class Real>
FO_KERNEL(1)
void tokens_total_kernel(FO_PARAMS(TotalParams<Real>) p) {
  constexpr int kInFlight = 256 / sizeof(Real);
  double sums[2] = {0, 0};
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (int64_t first = threadIdx.x; first < p.count; first += kInFlight * blockDim.x) {
    Total<Real> totals[kInFlight] = {};
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      const int64_t index = first + k * blockDim.x;
      if (index < p.count) totals[k] = load<Total<Real>>(p.totals + index * sizeof(Total<Real>));
    }
    FO_UNROLL for (int i = 0; i < 2; ++i) {
      sums[i] += fold<kInFlight>(Add(), [&](int k) { return totals[k].item[i]; });
    }
  }
  const Team block = {1, int(blockDim.x)};
  FO_UNROLL for (double& sum : sums) sum = block.all_reduce(sum, Add());
  if (threadIdx.x == 0) Rules<Real>::fo_write_total(&p.rules, sums[0], sums[1]);
}

template <class Real>
bool start_total(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                 fo_error* error) {
  const TotalParams<Real> p = {Rules<Real>::fo_make_rules(&job),
                               static_cast<char*>(where.workspace) + plan.totals_offset,
                               plan.totals};
  const LaunchShape one_block = {1, FO_MAX_THREADS, FO_MAX_THREADS * sizeof(double), 1,
                                 plan.early_launch};
  return launch<tokens_total_kernel<Real>>(p, one_block, where, error);
}

}  // namespace fo

bool fo_cuda_tokens_total(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                          fo_error* error) {
  return (job->operands.wide ? fo::start_total<double> : fo::start_total<float>)(*job, *plan,
                                                                                 *where, error);
}
