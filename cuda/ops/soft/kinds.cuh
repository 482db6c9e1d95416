// What passes.cuh computes: one kind for each sort of loss.
//
// A kind has with_rule(p, map, measures, visit), which calls visit(a rule from a class's score and
// target to its fo_soft_class), and loss(p, map, pull, other) from the sums of those.
#pragma once

#include "ops/soft/params.cuh"

namespace fo {

// Whether a class's gradient needs that sum.
template <class Kind, class Real>
FO_DEVICE bool needs_pull(const SoftParams<Real>& p) {
  return !Kind::kHasTeacher || p.rules.beta != 0;
}

struct AgainstProbabilities {
  static constexpr bool kHasTeacher = false, kHasOther = true;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, bool, Visit visit) {
    visit([&](Real z, Real y) { return SoftRules<Real>::fo_entropy_class(&p.rules, &map, z, y); });
  }

  template <class Real, class Map>
  static FO_DEVICE Real loss(const SoftParams<Real>& p, const Map& map, Real pull, Real other) {
    return SoftRules<Real>::fo_entropy_loss(&p.rules, &map, pull, other);
  }
};

template <class Real, class Map, class Rule>
FO_DEVICE auto on_pairs(const SoftParams<Real>& p, const Map& map, Rule rule) {
  return [&p, &map, rule](Real z, Real y) {
    return rule(SoftRules<Real>::fo_pair_of(&p.rules, &map, z, y));
  };
}

struct AgainstTeacher {
  static constexpr bool kHasTeacher = true, kHasOther = false;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, bool, Visit visit) {
    using R = SoftRules<Real>;
    if (p.rules.reverses) {
      visit(on_pairs(p, map, [&](auto pair) { return R::fo_reverse_class(&map, pair); }));
    } else {
      visit(on_pairs(p, map, [&](auto pair) { return R::fo_forward_class(pair); }));
    }
  }

  template <class Real, class Map>
  static FO_DEVICE Real loss(const SoftParams<Real>&, const Map&, Real pull, Real) {
    return pull;
  }
};

struct AgainstMixture {
  static constexpr bool kHasTeacher = true, kHasOther = true;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, bool, Visit visit) {
    visit(on_pairs(
        p, map, [&](auto pair) { return SoftRules<Real>::fo_mixed_class(&p.rules, &map, pair); }));
  }

  template <class Real, class Map>
  static FO_DEVICE Real loss(const SoftParams<Real>& p, const Map&, Real pull, Real other) {
    return SoftRules<Real>::fo_mixed_loss(&p.rules, pull, other);
  }
};

struct AgainstFittedMixture {
  static constexpr bool kHasTeacher = true, kHasOther = true;
  using P = SoftParams<float>;
  using Class = SoftRules<float>::fo_soft_class;

  template <class Map, class Visit>
  static FO_DEVICE void with_rule(const P& p, const Map& map, bool measures, Visit visit) {
    if (measures) {
      visit(on_pairs(p, map, [&](auto pair) {
        const auto parts = p.mixture.measure(pair.s, pair.t, pair.gap);
        return Class{parts.item[0], parts.item[1], 0};
      }));
    } else {
      // The compiler drops an addition of -0.
      visit(on_pairs(p, map, [&](auto pair) {
        return Class{-0.0F, -0.0F, p.mixture.gradient(pair.s, pair.gap, map.pull)};
      }));
    }
  }

  template <class Map>
  static FO_DEVICE float loss(const P&, const Map&, float, float other) {
    return other;
  }
};

}  // namespace fo
