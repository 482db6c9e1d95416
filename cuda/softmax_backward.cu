// The gradient of softmax and log_softmax. Input 0 is the forward result, input 1 its gradient.
#include "dispatch.cuh"

namespace fo {

struct SoftmaxBackward {
  static constexpr int kInputs = 2;
  static constexpr bool kMaps = true;
  static constexpr bool kReadsStats = false;
  static constexpr bool kFoldsFactor = false;
  static constexpr Filler kFiller = Filler::kZero;
  template <class Real>
  using State = WeightedSum<Real>;

  template <class Real>
  struct Map {
    Real sum;

    template <class ValueOf>
    FO_DEVICE Real operator()(bool log, ValueOf value_of) const {
      const Real result = value_of(0);
      const Real upstream = value_of(1);
      return log ? upstream - exponential(result) * sum : result * (upstream - sum);
    }
  };

  template <class Real>
  static FO_DEVICE Real masked_result(const Params<Real>&) {
    return 0;
  }

  template <class Real>
  static FO_DEVICE void prefetch_slices(const Params<Real>&, const Cursor&) {}

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const Params<Real>&, const Cursor&,
                                  const WeightedSum<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    FO_UNROLL for (int s = 0; s < kSlices; ++s) maps[s] = {states[s].sum};
  }
};

}  // namespace fo

bool fo_cuda_softmax_backward(const fo_job* job, const fo_plan* plan, const fo_launch* where,
                              fo_error* error) {
  return fo::Dispatch<fo::SoftmaxBackward>::run(job, plan, where, error);
}
