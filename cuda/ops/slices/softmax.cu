// exp(scores) over its sum.
#include "skeletons/dispatch.cuh"

namespace fo {

struct softmax : SliceOperator<fo_softmax_op> {
  template <class Real>
  using State = MaxSum<Real>;
  template <class Real>
  using Map = TermMap<Real>;

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const SliceParams<Real>&, const Cursor&,
                                  const MaxSum<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    // One +inf makes the whole slice NaN, as in PyTorch.
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      maps[s] = {states[s].max, states[s].sum == INFINITY ? NAN : reciprocal(states[s].sum)};
    }
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(softmax)
