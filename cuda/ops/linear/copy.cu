// Gathers, scatters, converts, fills or rescales rows: see fo_copy_job.
#include "ops/linear/numbers.cuh"

namespace fo {

constexpr int kPacksAThread = 4;
constexpr int kBlocksAMultiprocessor = 4;

// A team of neighbouring threads takes a run of one row at a time. A fixed grid loops over the
// runs, so that a factor of 1 costs one wave of idle blocks.
struct CopyParams : fo_copy_job {
  int64_t first_column, packs, runs;  // of a row
  int64_t teams;
  int lane_bits;
};

template <class From, class To, int kWidth>
FO_KERNEL(kBlocksAMultiprocessor)
void copy_kernel(FO_PARAMS(CopyParams) p) {
  using Real = decltype(widen(From()) * widen(To()));
  const Real factor = p.factor.data ? Real(read_number(p.factor.data, p.factor.dtype)) : Real(1);
  if (factor == 1 && p.from.matrix.data == p.to.data) return;
  const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const int lanes = 1 << p.lane_bits;
  const Real fill = Real(p.fill);
  FO_NO_UNROLL for (int64_t run = thread >> p.lane_bits; run < p.rows * p.runs; run += p.teams) {
    const int64_t row = p.rows == 1 ? 0 : run / p.runs;
    const char* from = fo_copy_source(&p, row);
    char* to = fo_copy_destination(&p, row);
    if (!to) continue;
    const int64_t first = (run - row * p.runs) * kPacksAThread * lanes + (thread & (lanes - 1));
    const auto for_each = [&](auto visit) {
      FO_UNROLL for (int k = 0; k < kPacksAThread; ++k) {
        const int64_t pack = first + k * lanes;
        if (pack < p.packs) visit(k, p.first_column + pack * kWidth);
      }
    };
    Pack<From, kWidth> held[kPacksAThread] = {};
    for_each([&](int k, int64_t column) {
      if (from) held[k] = load<Pack<From, kWidth>>(from + column * p.from.matrix.column_step);
    });
    for_each([&](int k, int64_t column) {
      auto pack =
          Pack<To, kWidth>::rounding([&](int v) { return from ? held[k][v] * factor : fill; });
      if constexpr (std::is_same_v<From, To>) {
        if (from && !p.factor.data) pack = held[k];  // integers come this way
      }
      store(to + column * p.to.column_step, pack);
    });
  }
}

template <class From, class To, int kWidth>
bool copy_columns(const fo_copy_job& job, int64_t first, int64_t count, const fo_launch& where,
                  fo_error* error) {
  if (count == 0) return true;
  fo_limits limits;
  if (!fo_cuda_get_limits(where.device, &limits, error)) return false;
  const int64_t packs = count / kWidth;
  const int64_t lanes = fo_min(fo_ceil_pow2(fo_ceil_div(packs, kPacksAThread)), FO_MAX_THREADS);
  const int64_t runs = fo_ceil_div(packs, lanes * kPacksAThread);
  const int64_t blocks = fo_min(fo_ceil_div(job.rows * runs * lanes, FO_MAX_THREADS),
                                limits.multiprocessors * kBlocksAMultiprocessor);
  const CopyParams p = {
      job, first, packs, runs, blocks * FO_MAX_THREADS / lanes, fo_floor_log2(lanes)};
  return launch<copy_kernel<From, To, kWidth>>(p, {blocks, FO_MAX_THREADS, 0, 1, false}, where,
                                               error);
}

// Whether every row is made of aligned packs, but for its end.
bool has_packs(const fo_nested_matrix& nested, int width) {
  const fo_matrix& m = nested.matrix;
  uint64_t bits = reinterpret_cast<uintptr_t>(m.data) | (m.rows > 1 ? m.row_step : 0);
  for (int d = 0; d < nested.inner_dims; ++d) bits |= nested.inner[d].step;
  const int itemsize = fo_itemsize(m.dtype);
  return !m.data || (m.column_step == itemsize && bits % (width * itemsize) == 0);
}

template <class From, class To>
bool copy_as(const fo_copy_job& job, const fo_launch& where, fo_error* error) {
  constexpr int kWidth = FO_VECTOR_BYTES / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  const int64_t columns = job.to.columns;
  const bool is_aligned = has_packs(job.from, kWidth) && has_packs({job.to, 0, {}}, kWidth);
  const int64_t packed = is_aligned ? columns - columns % kWidth : 0;
  return copy_columns<From, To, kWidth>(job, 0, packed, where, error) &&
         copy_columns<From, To, 1>(job, packed, columns - packed, where, error);
}

}  // namespace fo

bool fo_cuda_copy(const fo_copy_job* job, const fo_launch* where, fo_error* error) {
  const fo_matrix& source = job->from.matrix.data ? job->from.matrix : job->to;
  return fo::with_float_like(source.dtype, [&](auto from) {
    return fo::with_float_like(job->to.dtype, [&](auto to) {
      return fo::copy_as<decltype(from), decltype(to)>(*job, *where, error);
    });
  });
}
