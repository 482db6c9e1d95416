// The scores' gradient, from log_softmax's result.
#include "skeletons/dispatch.cuh"

namespace fo {

// For x up to 1/16 in size.
FO_DEVICE float small_expm1(float x) {
  return x * fma(x, fma(x, fma(x, 1.0F / 24, 1.0F / 6), 0.5F), 1.0F);
}
FO_DEVICE double small_expm1(double x) { return expm1(x); }

struct log_softmax_backward : SliceOperator<fo_log_softmax_backward_op> {
  template <class Real>
  using State = UpstreamSum<Real, false>;

  template <class Real>
  struct Map {
    Real sum;

    template <class ValueOf>
    FO_DEVICE Real operator()(ValueOf value_of) const {
      const Real result = value_of(0);
      const Real upstream = value_of(1);
      // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
      const bool dominates = result > Real(-1) / 16;
      return fma(dominates ? small_expm1(result) : exponential(result), -sum,
                 dominates ? upstream - sum : upstream);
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

FO_DEFINE_SLICE_OPERATOR(log_softmax_backward)
