// log_softmax's forward pass.
#include "skeletons/dispatch.cuh"

namespace fo {

struct LogSoftmax {
  static constexpr int kInputs = 1;
  static constexpr bool kMaps = true;
  static constexpr bool kReadsStats = false;
  static constexpr bool kFoldsFactor = true;
  static constexpr float kMaskedResult = -INFINITY;
  static constexpr Filler kFiller = Filler::kMinusInfinity;
  template <class Real>
  using State = MaxRest<Real>;

  template <class Real>
  struct Map {
    Real max, log_sum;  // added to a large max, the log would be lost

    template <class ValueOf>
    FO_DEVICE Real operator()(ValueOf value_of) const {
      return (value_of(0) - max) - log_sum;
    }
  };

  template <class Real>
  static FO_DEVICE void prefetch_slices(const Params<Real>&, const Cursor&) {}

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const Params<Real>&, const Cursor&,
                                  const MaxRest<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    // One +inf makes the whole slice NaN, as in PyTorch.
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      maps[s] = {states[s].max == INFINITY ? NAN : states[s].max, log1p(states[s].rest)};
    }
  }
};

}  // namespace fo

bool fo_cuda_log_softmax(const fo_job* job, const fo_plan* plan, const fo_launch* where,
                         fo_error* error) {
  return fo::Dispatch<fo::LogSoftmax>::run(job, plan, where, error);
}
