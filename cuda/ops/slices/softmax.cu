// softmax. Times a number for each slice, softmax is also logsumexp's gradient.
#include "ops/slices/stats.cuh"
#include "skeletons/dispatch.cuh"

namespace fo {

struct Softmax {
  static constexpr int kInputs = 1;
  static constexpr bool kMaps = true;
  static constexpr bool kReadsStats = true;
  static constexpr bool kFoldsFactor = true;
  static constexpr float kMaskedResult = 0;
  static constexpr Filler kFiller = Filler::kMinusInfinity;
  template <class Real>
  using State = MaxSum<Real>;

  template <class Real>
  struct Map {
    Real max, inverse_sum;

    template <class ValueOf>
    FO_DEVICE Real operator()(ValueOf value_of) const {
      return exponential(value_of(0) - max) * inverse_sum;
    }
  };

  template <class Real, int kSlices>
  static FO_DEVICE void maps_from_stats(const Params<Real>& p, const Cursor& unit,
                                        Map<Real> (&maps)[kSlices]) {
    MaxSum<Real> states[kSlices] = {};
    read_stats(p, unit, states);
    make_maps(p, unit, states, maps);
  }

  // Or its wait for memory would follow the tile's instead of overlapping it.
  template <class Real>
  static FO_DEVICE void prefetch_slices(const Params<Real>& p, const Cursor& unit) {
    if (p.operand[FO_PER_SLICE].data && unit.width > 0) prefetch(unit.at[FO_PER_SLICE]);
  }

  template <class Real, int kSlices>
  static FO_DEVICE void make_maps(const Params<Real>& p, const Cursor& unit,
                                  const MaxSum<Real> (&states)[kSlices],
                                  Map<Real> (&maps)[kSlices]) {
    if (p.operand[FO_PER_SLICE].data) {
      Real upstream[1][kSlices];
      read_values(p.operand[FO_PER_SLICE], unit.at[FO_PER_SLICE], low_bits(unit.width), upstream);
      FO_UNROLL for (int s = 0; s < kSlices; ++s) {
        const Real sum = states[s].sum;
        maps[s] = {states[s].max, sum == 0 ? 0 : upstream[0][s] * p.factor * reciprocal(sum)};
      }
      return;
    }
    // One +inf makes the whole slice NaN, as in PyTorch.
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      maps[s] = {states[s].max, states[s].sum == INFINITY ? NAN : reciprocal(states[s].sum)};
    }
  }
};

}  // namespace fo

bool fo_cuda_softmax(const fo_job* job, const fo_plan* plan, const fo_launch* where,
                     fo_error* error) {
  return fo::Dispatch<fo::Softmax>::run(job, plan, where, error);
}
