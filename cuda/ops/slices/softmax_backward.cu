// The scores' gradient, from softmax's result.
#include "skeletons/dispatch.cuh"

namespace fo {

struct softmax_backward : SliceOperator<fo_softmax_backward_op> {
  template <class Real>
  using State = UpstreamSum<Real, true>;

  template <class Real>
  struct Map {
    Real sum;

    template <class ValueOf>
    FO_DEVICE Real operator()(ValueOf value_of) const {
      const Real result = value_of(0);
      const Real upstream = value_of(1);
      return result * (upstream - sum);
    }
  };

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const SliceParams<Real>&, const Cursor&,
                                  const State<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    FO_UNROLL for (int s = 0; s < kSlices; ++s) maps[s] = {states[s].sum};
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(softmax_backward)
