// The mean's divisor and fp16's gain, found on the device so that nothing waits for them.
#include "device/team.cuh"
#include "ops/linear/numbers.cuh"

namespace fo {

constexpr int kTargetsInFlight = 16;

template <class Index>
FO_DEVICE double sum_own_weights(const fo_gain_job& p) {
  const fo_matrix& targets = p.targets;
  double sum = 0;
  FO_NO_UNROLL for (int64_t first = threadIdx.x; first < targets.rows;
                    first += kTargetsInFlight * blockDim.x) {
    int64_t held[kTargetsInFlight];
    FO_UNROLL for (int k = 0; k < kTargetsInFlight; ++k) {
      const int64_t row = first + k * blockDim.x;
      held[k] =
          row < targets.rows ? load<Index>(targets.data + row * targets.row_step) : p.ignore_index;
    }
    with_dtype<double>(p.class_weight.dtype, [&](auto type) {
      sum += fold<kTargetsInFlight>(Add(), [&](int k) -> double {
        if (held[k] == p.ignore_index) return 0;
        return p.class_weight.data ? widen(load<decltype(type)>(fo_class_weight_of(&p, held[k])))
                                   : 1;
      });
    });
  }
  return sum;
}

FO_DEVICE double largest_own_weight(const fo_matrix& weights) {
  if (!weights.data) return 1;
  double largest = 0;
  with_dtype<double>(weights.dtype, [&](auto type) {
    for (int64_t row = threadIdx.x; row < weights.rows; row += blockDim.x) {
      const double weight = widen(load<decltype(type)>(weights.data + row * weights.row_step));
      largest = fmax(largest, fabs(weight));
    }
  });
  return largest;
}

FO_DEVICE double number_in(const fo_matrix& column, int64_t row) {
  double number = 1;
  if (!column.data) return number;
  with_dtype<double>(column.dtype, [&](auto type) {
    number = widen(load<decltype(type)>(column.data + row * column.row_step));
  });
  return number;
}

FO_DEVICE double largest_own_factor(const fo_gain_job& p) {
  double largest = 0;
  for (int64_t row = threadIdx.x; row < p.targets.rows; row += blockDim.x) {
    if (fo_integer_in(&p.targets, row) == p.ignore_index) continue;
    largest = fmax(largest, fabs(number_in(p.token_weights, row) * number_in(p.scales, row)));
  }
  return largest;
}

// One block, so that the sum has a fixed order.
template <class Index>
FO_KERNEL(1)
void gain_kernel(FO_PARAMS(fo_gain_job) p) {
  const Team block = {1, int(blockDim.x)};
  const double counted = p.averages ? block.all_reduce(sum_own_weights<Index>(p), Add()) : 0;
  const double largest =
      p.lifts ? block.all_reduce(largest_own_weight(p.class_weight), Larger()) : 0;
  const bool has_factors = p.lifts && (p.token_weights.data || p.scales.data);
  const double factor = has_factors ? block.all_reduce(largest_own_factor(p), Larger()) : 1;
  if (threadIdx.x == 0) fo_write_gain(&p, counted, largest, factor);
}

}  // namespace fo

bool fo_cuda_gain(const fo_gain_job* job, const fo_launch* where, fo_error* error) {
  using namespace fo;
  const LaunchShape one_block = {1, FO_MAX_THREADS, FO_MAX_THREADS * sizeof(double), 1, false};
  return job->targets.dtype == FO_I32
             ? launch<gain_kernel<int32_t>>(*job, one_block, *where, error)
             : launch<gain_kernel<int64_t>>(*job, one_block, *where, error);
}
