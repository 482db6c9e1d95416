// logsumexp's forward pass. Its backward pass is a softmax: see softmax.cu.
#include "ops/slices/stats.cuh"
#include "skeletons/dispatch.cuh"

namespace fo {

// Within 2^-15 of itself.
FO_DEVICE float rough_log1p(float x) {
  return x < 0x1p-7F ? fma(x, -0.5F * x, x) : 0.6931471805599453F * log2_approx(1 + x);
}

struct LogSumExp {
  static constexpr int kInputs = 1;
  static constexpr bool kMaps = false;
  static constexpr bool kReadsStats = false;
  static constexpr Filler kFiller = Filler::kMinusInfinity;
  template <class Real>
  using State = MaxRest<Real>;

  template <class Real, int kSlices>
  static FO_DEVICE void finish(const Params<Real>& p, const Cursor& unit,
                               const MaxRest<Real> (&states)[kSlices]) {
    const uint32_t present = low_bits(unit.width);
    Real results[1][kSlices];
    // Over a few ranks the log is most of the work, and 16 bits show nothing of a rough one's
    // error.
    if (sizeof(Real) == sizeof(float) && p.operand[FO_PER_SLICE].dtype < FO_F32) {
      FO_UNROLL for (int s = 0; s < kSlices; ++s) {
        results[0][s] = states[s].max + rough_log1p(float(states[s].rest));
      }
    } else {
      FO_UNROLL for (int s = 0; s < kSlices; ++s) results[0][s] =
          states[s].max + log1p(states[s].rest);
    }
    write_values(p.operand[FO_PER_SLICE], unit.at[FO_PER_SLICE], present, results);
    if (p.operand[FO_STATS].data) write_stats(p, unit, states);
  }
};

}  // namespace fo

bool fo_cuda_logsumexp(const fo_job* job, const fo_plan* plan, const fo_launch* where,
                       fo_error* error) {
  return fo::Dispatch<fo::LogSumExp>::run(job, plan, where, error);
}
