// The scores less their logsumexp.
#include "skeletons/dispatch.cuh"

namespace fo {

struct log_softmax : SliceOperator<fo_log_softmax_op> {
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

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const SliceParams<Real>&, const Cursor&,
                                  const MaxRest<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    // One +inf makes the whole slice NaN, as in PyTorch.
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      maps[s] = {states[s].max == INFINITY ? NAN : states[s].max, log1p(states[s].rest)};
    }
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(log_softmax)
