// What a reduction carries from tile to tile, and between threads and blocks.
//
// A state has empty(), of(p, batch) for a first batch, absorb(p, batch) for later ones,
// merge(other), and unite(states, team), which leaves each lane the team's total.
// A batch is what a thread holds of one slice: kCount, get(input, i), and input 0's largest().
#pragma once

#include <cfloat>

#include "cursor.cuh"
#include "fold.cuh"

namespace fo {

// The maximum is subtracted before this scales by log2(e). In one FMA, -1e10 would overflow.
FO_DEVICE float exponential(float x) { return exp2_approx(x * 1.4426950408889634F); }
FO_DEVICE double exponential(double x) { return exp(x); }

FO_DEVICE float reciprocal(float x) { return reciprocal_approx(x); }
FO_DEVICE double reciprocal(double x) { return 1 / x; }

template <int kInputs, int kCount_>
struct PlainBatch {
  static constexpr int kCount = kCount_;
  float values[kInputs][kCount];

  FO_DEVICE float get(int input, int i) const { return values[input][i]; }

  FO_DEVICE float largest() const {
    return fold<kCount>(Larger(), [&](int i) { return values[0][i]; });
  }
};

// See core/max_sum.h for why special values need no branch.
template <class Real>
struct alignas(2 * sizeof(Real)) MaxSum {
  static constexpr Real kHighest = sizeof(Real) == sizeof(double) ? DBL_MAX : FLT_MAX;
  Real max, sum;

  static FO_DEVICE MaxSum empty() { return {-kHighest, 0}; }

  template <class Batch>
  static FO_DEVICE MaxSum of(const Params<Real>&, const Batch& batch, Real floor = -kHighest) {
    const Real top = fmin(fmax(floor, batch.largest()), kHighest);
    return {top,
            fold<Batch::kCount>(Add(), [&](int i) { return exponential(batch.get(0, i) - top); })};
  }

  template <class Batch>
  FO_DEVICE void absorb(const Params<Real>& p, const Batch& batch) {
    const MaxSum tile = of(p, batch, max);
    *this = {tile.max, FO_SUM_AGAINST(exponential, *this, tile.max) + tile.sum};
  }

  FO_DEVICE void merge(const MaxSum& other) {
    const Real top = fmax(max, other.max);
    *this = {top,
             FO_SUM_AGAINST(exponential, *this, top) + FO_SUM_AGAINST(exponential, other, top)};
  }

  // The maxima first, so that each lane rescales once and not at every step.
  template <int kSlices, class Team>
  static FO_DEVICE void unite(MaxSum (&states)[kSlices], const Team& team) {
    Array<Real, kSlices> tops;
    Array<Real, kSlices> sums;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) tops.item[s] = states[s].max;
    team.all_reduce(tops, Larger());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      sums.item[s] = FO_SUM_AGAINST(exponential, states[s], tops.item[s]);
    }
    team.all_reduce(sums, Add());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s] = {tops.item[s], sums.item[s]};
  }
};

// The sum of input 1 weighted by input 0, or unweighted for a log.
template <class Real>
struct WeightedSum {
  Real sum;

  static FO_DEVICE WeightedSum empty() { return {0}; }

  template <class Batch>
  static FO_DEVICE WeightedSum of(const Params<Real>& p, const Batch& batch) {
    return {fold<Batch::kCount>(
        Add(), [&](int i) { return batch.get(1, i) * (p.log ? Real(1) : batch.get(0, i)); })};
  }

  template <class Batch>
  FO_DEVICE void absorb(const Params<Real>& p, const Batch& batch) {
    merge(of(p, batch));
  }

  FO_DEVICE void merge(const WeightedSum& other) { sum += other.sum; }

  template <int kSlices, class Team>
  static FO_DEVICE void unite(WeightedSum (&states)[kSlices], const Team& team) {
    Array<Real, kSlices> sums;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) sums.item[s] = states[s].sum;
    team.all_reduce(sums, Add());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s].sum = sums.item[s];
  }
};

}  // namespace fo
