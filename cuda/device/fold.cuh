// Reductions over values that one thread holds.
#pragma once

#include <cmath>
#include <hardware.cuh>
#include <type_traits>

namespace fo {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

struct Add {
  template <class Real>
  FO_DEVICE Real operator()(Real a, Real b) const {
    return a + b;
  }
};

// Passes over NaN, which the sum reports.
FO_DEVICE float larger(float a, float b) { return fmax(a, b); }
FO_DEVICE double larger(double a, double b) { return fmax(a, b); }

FO_DEVICE double smaller_or_nan(double a, double b) { return a < b || a != a ? a : b; }

struct Larger {
  template <class Item>
  FO_DEVICE Item operator()(Item a, Item b) const {
    return larger(a, b);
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

// Returns the largest item, and leaves the kCount - 1 others in `losers`, any NaN among them.
template <int kCount, int kFirst = 0, class Item, class ItemAt>
FO_DEVICE Item knock_out(Item* losers, ItemAt item_at) {
  if constexpr (kCount == 1) {
    return item_at(kFirst);
  } else {
    const Item low = knock_out<kCount / 2, kFirst>(losers, item_at);
    const Item high = knock_out<kCount - kCount / 2, kFirst + kCount / 2>(losers, item_at);
    losers[kFirst + kCount / 2 - 1] = smaller_or_nan(low, high);
    return larger(low, high);
  }
}

}  // namespace fo
