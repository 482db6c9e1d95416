// Reductions over values that one thread holds.
#pragma once

#include <cmath>
#include <hardware.cuh>

namespace fo {

struct Add {
  template <class Real>
  FO_DEVICE Real operator()(Real a, Real b) const {
    return a + b;
  }
};

// Passes over NaN, which the sum reports.
struct Larger {
  template <class Real>
  FO_DEVICE Real operator()(Real a, Real b) const {
    return fmax(a, b);
  }
};

// Pairwise: short dependency chains, and a sum's error grows with log(kCount).
template <int kCount, int kFirst = 0, class Combine, class TermAt>
FO_DEVICE auto fold(Combine combine, TermAt term_at) {
  if constexpr (kCount == 1) {
    return term_at(kFirst);
  } else {
    const auto low = fold<kCount / 2, kFirst>(combine, term_at);
    return combine(low, fold<kCount - kCount / 2, kFirst + kCount / 2>(combine, term_at));
  }
}

}  // namespace fo
