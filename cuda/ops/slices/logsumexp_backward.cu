// softmax(scores) times each slice's upstream gradient.
#include "ops/slices/stats.cuh"
#include "skeletons/dispatch.cuh"

namespace fo {

struct logsumexp_backward : SliceOperator<fo_logsumexp_backward_op> {
  static constexpr bool kFoldsFactor = true;
  template <class Real>
  using State = MaxSum<Real>;
  template <class Real>
  using Map = TermMap<Real>;

  template <class Real, int kSlices>
  static FO_DEVICE void maps_from_stats(const SliceParams<Real>& p, const Cursor& unit,
                                        Map<Real> (&maps)[kSlices]) {
    MaxSum<Real> states[kSlices] = {};
    read_stats(p, unit, states);
    make_maps(p, unit, states, maps);
  }

  // Or its wait for memory would follow the tile's instead of overlapping it.
  template <class Real>
  static FO_DEVICE void prefetch_slices(const SliceParams<Real>&, const Cursor& unit) {
    if (unit.width > 0) prefetch(unit.at[FO_PER_SLICE]);
  }

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const SliceParams<Real>& p, const Cursor& unit,
                                  const MaxSum<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    Real upstream[1][kSlices];
    read_values(p.operand[FO_PER_SLICE], unit.at[FO_PER_SLICE], low_bits(unit.width), upstream);
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      const Real sum = states[s].sum;
      maps[s] = {states[s].max, sum == 0 ? 0 : upstream[0][s] * p.factor * reciprocal(sum)};
    }
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(logsumexp_backward)
