// A mean or a sum of losses: each block leaves a total, and a second launch adds these up.
#pragma once

#include "device/team.cuh"

namespace fo {

template <class Real>
using Total = Array<Real, 2>;

// `holders` spans the threads whose losses and weights count, and all of them must call.
template <class Real>
FO_DEVICE void leave_total(char* totals, int64_t slot, const Team& holders, Real loss,
                           Real weight) {
  loss = holders.all_reduce(loss, Add());
  const Total<Real> total = {{loss, holders.all_reduce(weight, Add())}};
  if (threadIdx.x == 0) store(totals + slot * sizeof total, total);
}

template <class Finish>
struct TotalParams {
  Finish finish;
  const char* totals;
  int64_t count;
};

// One block, so that the order is fixed.
template <class Real, class Finish>
FO_KERNEL(1)
void total_kernel(FO_PARAMS(TotalParams<Finish>) p) {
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
  if (threadIdx.x == 0) p.finish(sums[0], sums[1]);
}

// One thread calls finish(loss, weight).
template <class Real, class Finish>
bool launch_total(const Finish& finish, const fo_plan& plan, const fo_launch& where,
                  fo_error* error) {
  const TotalParams<Finish> p = {finish, static_cast<char*>(where.workspace) + plan.totals_offset,
                                 plan.totals};
  const LaunchShape one_block = {1, FO_MAX_THREADS, FO_MAX_THREADS * sizeof(double), 1,
                                 plan.early_launch};
  return launch<total_kernel<Real, Finish>>(p, one_block, where, error);
}

}  // namespace fo
