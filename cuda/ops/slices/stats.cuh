// Each slice's maximum and sum, saved apart: a rounded logsumexp can't give exact gradients.
#pragma once

#include "device/operands.cuh"
#include "device/states.cuh"

namespace fo {

// Calls visit(s, address of the maximum, a value of the stats' type) for each of a unit's slices.
template <int kSlices, class Real, class Visit>
FO_DEVICE void for_each_stat(const SliceParams<Real>& p, const Cursor& unit, Visit visit) {
  const Operand& stats = p.operand[FO_STATS];
  FO_UNROLL for (int s = 0; s < kSlices; ++s) {
    if (s >= unit.width) continue;
    if (sizeof(Real) == sizeof(double) && stats.dtype == FO_F64) {
      visit(s, unit.at[FO_STATS] + s * stats.element_step, Real());
    } else {
      visit(s, unit.at[FO_STATS] + s * stats.element_step, float());
    }
  }
}

template <class Real, class State, int kSlices>
FO_DEVICE void write_stats(const SliceParams<Real>& p, const Cursor& unit,
                           const State (&states)[kSlices]) {
  for_each_stat<kSlices>(p, unit, [&](int s, char* to, auto type) {
    using T = decltype(type);
    const MaxSum<Real> state = states[s].whole();
    // The clamp of an fp64 state would round to infinity in fp32.
    constexpr Real kBound = MaxSum<T>::kHighest;
    store(to, T(fmax(fmin(state.max, kBound), -kBound)));
    store(to + p.stats_gap, T(state.sum));
  });
}

template <class Real, int kSlices>
FO_DEVICE void read_stats(const SliceParams<Real>& p, const Cursor& unit,
                          MaxSum<Real> (&states)[kSlices]) {
  for_each_stat<kSlices>(p, unit, [&](int s, const char* from, auto type) {
    using T = decltype(type);
    states[s] = {load<T>(from), load<T>(from + p.stats_gap)};
  });
}

}  // namespace fo
