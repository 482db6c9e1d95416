// Smoothing under a cap. A class's share is then times its slope, so no factor can add it. Once the
// stats are known, one pass turns E into the whole gradient, and finds each score from E's
// logarithm.
#include "ops/linear/hopper/rows.cuh"
#include "ops/linear/hopper/scores.cuh"

namespace fo {

constexpr int kPacksARow = FO_STEP / kPack, kRows = FO_MAX_THREADS / kPacksARow;
constexpr int kSlabsInFlight = 4, kSlabsABlock = 64;

FO_KERNEL(4) void smooth_exponentials_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const unsigned row_blocks = unsigned(job.states.rows) / kRows;
  const int row = blockIdx.x % row_blocks * kRows + threadIdx.x / kPacksARow;
  const int start = blockIdx.x / row_blocks * kSlabsABlock * FO_STEP;
  const int end = min(start + kSlabsABlock * FO_STEP, job.classes);
  wait_for_earlier_kernels();
  if (row >= job.status->span.rows) return;
  const float shift = job.rows[row].shift;
  const R::fo_token_map map = RowToken(p, job.rows[row].token).map(p);
  const float factor = map.flat * exponential(shift - map.max);
  FO_NO_UNROLL for (int first = start + threadIdx.x % kPacksARow * kPack; first < end;
                    first += kSlabsInFlight * FO_STEP) {
    Pack<BFloat, kPack> terms[kSlabsInFlight];
    FO_UNROLL for (int i = 0; i < kSlabsInFlight; ++i) {
      const int column = first + i * FO_STEP;
      if (column < end) terms[i] = load<Pack<BFloat, kPack>>(entry_of_e(job, row, column));
    }
    FO_UNROLL for (int i = 0; i < kSlabsInFlight; ++i) {
      const int column = first + i * FO_STEP;
      if (column >= end) break;
      const auto weights = load_fp32(job.class_weights + column);
      store(entry_of_e(job, row, column), Pack<BFloat, kPack>::rounding([&](int v) {
              const float term = terms[i][v],
                          score = fma(log2_approx(term), 0.6931471805599453F, shift);
              return term == 0 ? 0
                               : (term * factor - map.share * weights[v]) *
                                     cap_slope(score, job.inverse_softcap);
            }));
    }
  }
}

bool smooth_exponentials(const fo_head* head, const fo_launch* where, fo_error* error) {
  const int64_t parts = fo_ceil_div(head->job.classes, kSlabsABlock * FO_STEP);
  return start_rows<smooth_exponentials_kernel>(head->job.states.rows / kRows * parts, *head,
                                                *where, error);
}

}  // namespace fo
