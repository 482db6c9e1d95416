// What a reduction carries from tile to tile, and between threads and blocks.
//
// A state has empty(), of(batch) for a first batch, absorb(batch) for later ones,
// merge(other), and unite(states, team), which leaves each lane the team's total.
// A batch is what a thread holds of one slice: kCount, get(input, i), and input 0's largest(),
// or largest(others), which also lists the rest.
#pragma once

#include <cfloat>

#include "device/cursor.cuh"
#include "device/fold.cuh"

namespace fo {

// The maximum is subtracted before this scales by log2(e). In one FMA, -1e10 would overflow.
FO_DEVICE float exponential(float x) { return exp2_approx(x * 1.4426950408889634F); }

// Within 2 ulp. The library's exp branches, so a thread's exponentials would wait for each other.
FO_DEVICE double exponential(double x) {
  constexpr double kRounder = 0x1.8p52;
  // Of (exp(r) - 1 - r) / r^2, a Chebyshev fit.
  constexpr double kTerms[] = {0x1.af38a9b0ec855p-26, 0x1.289185613a3d6p-22, 0x1.71de0dae63bb3p-19,
                               0x1.a019b90d2ae7ap-16, 0x1.a01a01a7c41d5p-13, 0x1.6c16c1788bd90p-10,
                               0x1.11111111109b3p-7,  0x1.5555555553d63p-5,  0x1.5555555555556p-3,
                               0x1.0000000000001p-1};
  if (fabs(x) > 750) x = copysign(750.0, x);
  const double rounded = fma(x, 0x1.71547652b82fep0, kRounder);
  const double whole = rounded - kRounder;
  const double r = fma(whole, -0x1.abc9e3b39803fp-56, fma(whole, -0x1.62e42fefa39efp-1, x));
  double series = kTerms[0];
  FO_UNROLL for (int k = 1; k < 10; ++k) series = fma(series, r, kTerms[k]);
  // In two factors, so that the result may be subnormal or overflow.
  const int power = int(same_bits<uint64_t>(rounded));
  const auto two_to = [](unsigned n) { return same_bits<double>(uint64_t(n + 1023) << 52); };
  return fma(fma(series, r, 1.0), r, 1.0) * two_to(power >> 1) * two_to(power - (power >> 1));
}

struct Exponential {
  template <class Real>
  FO_DEVICE Real operator()(Real x) const {
    return exponential(x);
  }
};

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

  FO_DEVICE float largest(float* others) const {
    return knock_out<kCount>(others, [&](int i) { return values[0][i]; });
  }
};

// See core/max_sum.h for why special values need no branch.
template <class Real>
struct alignas(2 * sizeof(Real)) MaxSum {
  static constexpr Real kHighest = sizeof(Real) == sizeof(double) ? DBL_MAX : FLT_MAX;
  Real max, sum;

  static FO_DEVICE MaxSum empty() { return {-kHighest, 0}; }

  template <class Batch>
  static FO_DEVICE MaxSum of(const Batch& batch, Real floor = -kHighest) {
    const Real top = fmin(fmax(floor, batch.largest()), kHighest);
    return {top,
            fold<Batch::kCount>(Add(), [&](int i) { return exponential(batch.get(0, i) - top); })};
  }

  template <class Batch>
  FO_DEVICE void absorb(const Batch& batch) {
    const MaxSum tile = of(batch, max);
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

// The map from such a state: an element's term, times a number for its slice.
template <class Real>
struct TermMap {
  Real max, factor;

  template <class ValueOf>
  FO_DEVICE Real operator()(ValueOf value_of) const {
    return exponential(value_of(0) - max) * factor;
  }
};

// For a log: the largest element, which may be infinite, and the sum of the others' terms. Added to
// that element's term of 1, small terms would be lost. `term_of` takes a distance to its term.
template <class Real>
struct alignas(2 * sizeof(Real)) MaxRest {
  Real max, rest;

  static FO_DEVICE MaxRest empty() { return {-INFINITY, 0}; }

  // What terms are taken against: see core/max_sum.h.
  static FO_DEVICE Real finite(Real top) {
    return fmin(fmax(top, -MaxSum<Real>::kHighest), MaxSum<Real>::kHighest);
  }

  template <int kCount, class TermOf = Exponential>
  static FO_DEVICE Real sum_against(const Real (&elements)[kCount], Real top, TermOf term_of = {}) {
    return fold<kCount>(Add(), [&](int i) { return term_of(elements[i] - finite(top)); });
  }

  template <class Batch>
  static FO_DEVICE MaxRest of(const Batch& batch) {
    if constexpr (Batch::kCount == 1) {
      const Real only = batch.get(0, 0);
      return {fmax(only, Real(-INFINITY)), only == only ? 0 : only};
    } else {
      Real others[Batch::kCount - 1];
      const Real top = batch.largest(others);
      return {top, sum_against(others, top)};
    }
  }

  template <class Batch, class TermOf = Exponential>
  FO_DEVICE void absorb(const Batch& batch, TermOf term_of = {}) {
    Real others[Batch::kCount > 1 ? Batch::kCount - 1 : 1];
    const Real best = batch.largest(others);
    const Real top = fmax(max, best);
    Real added = term_of(smaller_or_nan(max, best) - finite(top));
    if (best > max) rest *= added;
    if constexpr (Batch::kCount > 1) added += sum_against(others, top, term_of);
    *this = {top, rest + added};
  }

  template <class TermOf = Exponential>
  FO_DEVICE void merge(const MaxRest& other, TermOf term_of = {}) {
    const Real top = fmax(max, other.max);
    const Real beaten = term_of(smaller_or_nan(max, other.max) - finite(top));
    const bool loses = other.max > max;
    *this = {top, fma(1 + (loses ? rest : other.rest), beaten, loses ? other.rest : rest)};
  }

  // As MaxSum's. A sum's sign says that it leaves out a largest element, which only one sum may do.
  template <int kSlices, class Team, class TermOf = Exponential>
  static FO_DEVICE void unite(MaxRest (&states)[kSlices], const Team& team, TermOf term_of = {}) {
    Array<Real, kSlices> tops;
    Array<Real, kSlices> sums;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) tops.item[s] = states[s].max;
    team.all_reduce(tops, Larger());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      const Real distance = states[s].max - finite(tops.item[s]);
      sums.item[s] = distance == 0 ? -states[s].rest : (1 + states[s].rest) * term_of(distance);
    }
    team.all_reduce(sums, [](Real a, Real b) {
      using Bits = std::conditional_t<sizeof(Real) == sizeof(float), int32_t, int64_t>;
      const Bits first = same_bits<Bits>(a), second = same_bits<Bits>(b);
      const Real sum = fabs(a) + fabs(b);
      return copysign((first & second) < 0 ? sum + 1 : sum, same_bits<Real>(first | second));
    });
    FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s] = {tops.item[s], fabs(sums.item[s])};
  }

  FO_DEVICE MaxSum<Real> whole() const {
    return {finite(max), rest + exponential(max - finite(max))};
  }
};

// The sum of input 1, weighted by input 0 or not.
template <class Real, bool kWeighted>
struct UpstreamSum {
  Real sum;

  static FO_DEVICE UpstreamSum empty() { return {0}; }

  template <class Batch>
  static FO_DEVICE UpstreamSum of(const Batch& batch) {
    return {fold<Batch::kCount>(
        Add(), [&](int i) { return batch.get(1, i) * (kWeighted ? batch.get(0, i) : Real(1)); })};
  }

  template <class Batch>
  FO_DEVICE void absorb(const Batch& batch) {
    merge(of(batch));
  }

  FO_DEVICE void merge(const UpstreamSum& other) { sum += other.sum; }

  template <int kSlices, class Team>
  static FO_DEVICE void unite(UpstreamSum (&states)[kSlices], const Team& team) {
    Array<Real, kSlices> sums;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) sums.item[s] = states[s].sum;
    team.all_reduce(sums, Add());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s].sum = sums.item[s];
  }
};

}  // namespace fo
