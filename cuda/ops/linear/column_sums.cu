// Sums down columns, such as the bias's gradient from that of a chunk's logits.
#include "device/team.cuh"
#include "ops/linear/numbers.cuh"

namespace fo {

constexpr int kRowsInFlight = 8;
constexpr int kFewestPacks = 2;   // that fill a 32-byte sector
constexpr int kBlocksWanted = 2;  // on each multiprocessor

// A block takes `packs` neighbouring packs of every row of a part, so no sum crosses blocks.
struct ColumnSumParams : fo_column_sum_job {
  int packs;
};

template <class T>
FO_KERNEL(2)
void column_sums_kernel(FO_PARAMS(ColumnSumParams) p) {
  constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  using Real = decltype(widen(T()));
  const int64_t part = blockIdx.x % unsigned(p.total.rows),
                run = blockIdx.x / unsigned(p.total.rows);
  const int64_t column = (run * p.packs + threadIdx.x % p.packs) * kWidth;
  const int lane = threadIdx.x / p.packs;
  const int lanes = blockDim.x / p.packs;
  const int64_t end = column < p.values.columns ? p.values.rows * (part + 1) / p.total.rows : 0;
  Array<double, kWidth> sums = {};
  FO_NO_UNROLL for (int64_t first = p.values.rows * part / p.total.rows + lane; first < end;
                    first += kRowsInFlight * lanes) {
    Pack<T, kWidth> held[kRowsInFlight] = {};
    float factors[kRowsInFlight];
    FO_UNROLL for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * lanes;
      factors[k] = row >= end ? 0 : p.factors ? p.factors[row] : 1;
    }
    FO_UNROLL for (int k = 0; k < kRowsInFlight; ++k) {
      const char* from = p.values.data + (first + k * lanes) * p.values.row_step;
      if (factors[k] != 0) held[k] = load<Pack<T, kWidth>>(from + column * sizeof(T));
    }
    FO_UNROLL for (int v = 0; v < kWidth; ++v) {
      sums.item[v] += fold<kRowsInFlight>(Add(), [&](int k) { return held[k][v] * factors[k]; });
    }
  }
  Team{p.packs, int(blockDim.x)}.all_reduce(sums, Add());
  FO_UNROLL for (int v = 0; v < kWidth; ++v) {
    if (lane > 0 || column + v >= p.values.columns) return;
    char* total = p.total.data + part * p.total.row_step + (column + v) * sizeof(Real);
    store(total, Real(sums.item[v] + (p.accumulates ? load<Real>(total) : 0)));
  }
}

}  // namespace fo

bool fo_cuda_column_sums(const fo_column_sum_job* job, const fo_launch* where, fo_error* error) {
  using namespace fo;
  fo_limits limits;
  if (!fo_cuda_get_limits(where->device, &limits, error)) return false;
  const int width = FO_VECTOR_BYTES / fo_itemsize(job->values.dtype);
  const int64_t packs = fo_ceil_div(job->values.columns, width);
  const int64_t parts = job->total.rows;
  const int64_t spread = fo_floor_pow2(packs * parts / limits.multiprocessors / kBlocksWanted);
  // A short chunk has no work for many lanes.
  const int64_t lanes = fo_ceil_pow2(fo_ceil_div(job->values.rows, parts * kRowsInFlight));
  const int64_t width_in_packs =
      fo_max(fo_clamp(spread, kFewestPacks, FO_WARP), FO_MAX_THREADS / lanes);
  const ColumnSumParams p = {*job, int(width_in_packs)};
  const LaunchShape shape = {fo_ceil_div(packs, p.packs) * parts, FO_MAX_THREADS,
                             FO_MAX_THREADS * width * int(sizeof(double)), 1, false};
  return with_float_like(job->values.dtype, [&](auto type) {
    return launch<column_sums_kernel<decltype(type)>>(p, shape, *where, error);
  });
}
