// The gradient of softmax and log_softmax. Input 0 is the forward result, input 1 its gradient.
#include "skeletons/dispatch.cuh"

namespace fo {

// For x up to 1/16 in size.
FO_DEVICE float small_expm1(float x) {
  return x * fma(x, fma(x, fma(x, 1.0F / 24, 1.0F / 6), 0.5F), 1.0F);
}
FO_DEVICE double small_expm1(double x) { return expm1(x); }

template <bool kLog>
struct SoftmaxBackward {
  static constexpr int kInputs = 2;
  static constexpr bool kMaps = true;
  static constexpr bool kReadsStats = false;
  static constexpr bool kFoldsFactor = false;
  static constexpr float kMaskedResult = 0;
  static constexpr Filler kFiller = Filler::kZero;
  template <class Real>
  using State = UpstreamSum<Real, !kLog>;

  template <class Real>
  struct Map {
    Real sum;

    template <class ValueOf>
    FO_DEVICE Real operator()(ValueOf value_of) const {
      const Real result = value_of(0);
      const Real upstream = value_of(1);
      if constexpr (!kLog) return result * (upstream - sum);
      // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
      const bool dominates = result > Real(-1) / 16;
      return fma(dominates ? small_expm1(result) : exponential(result), -sum,
                 dominates ? upstream - sum : upstream);
    }
  };

  template <class Real>
  static FO_DEVICE void prefetch_slices(const Params<Real>&, const Cursor&) {}

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const Params<Real>&, const Cursor&,
                                  const UpstreamSum<Real, !kLog> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    FO_UNROLL for (int s = 0; s < kSlices; ++s) maps[s] = {states[s].sum};
  }
};

}  // namespace fo

bool fo_cuda_softmax_backward(const fo_job* job, const fo_plan* plan, const fo_launch* where,
                              fo_error* error) {
  using namespace fo;
  return (job->log ? Dispatch<SoftmaxBackward<true>>::run : Dispatch<SoftmaxBackward<false>>::run)(
      job, plan, where, error);
}
