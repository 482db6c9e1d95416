// Multiplies a gradient that was formed in forward by its upstream gradient, in place.
#include "device/packs.cuh"

namespace fo {

constexpr int kPacksAThread = 4;
constexpr int kBlocksAMultiprocessor = 8;

// A fixed grid loops over the values, so that a factor of 1 costs one wave of idle blocks.
struct RescaleParams : fo_rescale_job {
  int64_t threads;
};

template <class T>
FO_KERNEL(4)
void rescale_kernel(FO_PARAMS(RescaleParams) p) {
  constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  using Packed = Pack<T, kWidth>;
  const auto factor = load<decltype(widen(T()))>(p.factor);
  if (factor == 1) return;
  const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t packs = p.count / kWidth;
  FO_NO_UNROLL for (int64_t first = thread; first < packs; first += kPacksAThread * p.threads) {
    const auto for_each = [&](auto visit) {
      FO_UNROLL for (int k = 0; k < kPacksAThread; ++k) {
        const int64_t pack = first + k * p.threads;
        if (pack < packs) visit(k, p.values + pack * FO_VECTOR_BYTES);
      }
    };
    Packed held[kPacksAThread];
    for_each([&](int k, const char* from) { held[k] = load<Packed>(from); });
    for_each([&](int k, char* to) {
      store(to, Packed::rounding([&](int v) { return held[k][v] * factor; }));
    });
  }
  if (packs * kWidth + thread < p.count) {
    char* at = p.values + (packs * kWidth + thread) * sizeof(T);
    store(at, round_to<T>(widen(load<T>(at)) * factor));
  }
}

}  // namespace fo

bool fo_cuda_rescale(const fo_rescale_job* job, const fo_launch* where, fo_error* error) {
  using namespace fo;
  fo_limits limits;
  if (!fo_cuda_get_limits(where->device, &limits, error)) return false;
  const int64_t bytes = job->count * fo_itemsize(job->dtype);
  const int64_t blocks =
      fo_min(fo_ceil_div(bytes, FO_MAX_THREADS * kPacksAThread * FO_VECTOR_BYTES),
             limits.multiprocessors * kBlocksAMultiprocessor);
  const RescaleParams p = {*job, blocks * FO_MAX_THREADS};
  const LaunchShape shape = {blocks, FO_MAX_THREADS, 0, 1, false};
  if (job->dtype == FO_BF16) return launch<rescale_kernel<BFloat>>(p, shape, *where, error);
  if (job->dtype == FO_F16) return launch<rescale_kernel<Half>>(p, shape, *where, error);
  if (job->dtype == FO_F32) return launch<rescale_kernel<float>>(p, shape, *where, error);
  return launch<rescale_kernel<double>>(p, shape, *where, error);
}
