// What passes.cuh computes: one kind for each sort of loss.
//
// A kind has with_rule(p, map, visit), which calls visit(a rule from a class's score and target to
// its fo_soft_class), and loss(p, map, pull, other) from the sums of those. With kSumsApart, the
// rule gives only gradients, and add_to_sums the rest.
#pragma once

#include "ops/soft/params.cuh"

namespace fo {

// Whether a class's gradient needs that sum.
template <class Kind, class Real>
FO_DEVICE bool needs_pull(const SoftParams<Real>& p) {
  return !Kind::kHasTeacher || p.rules.beta != 0;
}

struct AgainstProbabilities {
  static constexpr bool kHasTeacher = false, kHasOther = true, kSumsApart = false;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, Visit visit) {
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
  static constexpr bool kHasTeacher = true, kHasOther = false, kSumsApart = false;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, Visit visit) {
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
  static constexpr bool kHasTeacher = true, kHasOther = true, kSumsApart = false;

  template <class Real, class Map, class Visit>
  static FO_DEVICE void with_rule(const SoftParams<Real>& p, const Map& map, Visit visit) {
    visit(on_pairs(
        p, map, [&](auto pair) { return SoftRules<Real>::fo_mixed_class(&p.rules, &map, pair); }));
  }

  template <class Real, class Map>
  static FO_DEVICE Real loss(const SoftParams<Real>& p, const Map&, Real pull, Real other) {
    return SoftRules<Real>::fo_mixed_loss(&p.rules, pull, other);
  }
};

struct AgainstFittedMixture {
  static constexpr bool kHasTeacher = true, kHasOther = true, kSumsApart = true;
  using P = SoftParams<float>;
  using Class = SoftRules<float>::fo_soft_class;

  // Classes that weigh up to this many times the loss so far need no polynomials.
  static constexpr float kMostCancelled = 8;

  template <class Map, class Visit>
  static FO_DEVICE void with_rule(const P& p, const Map& map, Visit visit) {
    // The compiler drops an addition of -0.
    visit(on_pairs(p, map, [&](auto pair) {
      return Class{-0.0F, -0.0F, p.mixture.gradient(pair.s, pair.gap, map.pull)};
    }));
  }

  template <int kCount, class Map>
  static FO_DEVICE void add_to_sums(const P& p, const Map& map, const float (&scores)[kCount],
                                    const float (&targets)[kCount], float& pull, float& other) {
    SoftRules<float>::fo_soft_pair pairs[kCount];
    Mixture::Parts parts[kCount];
    FO_UNROLL for (int i = 0; i < kCount; ++i) {
      pairs[i] = SoftRules<float>::fo_pair_of(&p.rules, &map, scores[i], targets[i]);
      parts[i] = p.mixture.measure_roughly(pairs[i].s, pairs[i].t, pairs[i].gap);
    }
    const auto sum_of = [&](int part) {
      return fold<kCount>(Add(), [&](int i) { return parts[i].item[part]; });
    };
    float loss = sum_of(1);
    if (fold<kCount>(Add(), [&](int i) { return pairs[i].s; }) > kMostCancelled * (other + loss)) {
      FO_UNROLL for (int i = 0; i < kCount; ++i) parts[i] =
          p.mixture.refine(parts[i], pairs[i].s, pairs[i].gap);
      loss = sum_of(1);
    }
    pull += sum_of(0), other += loss;
  }

  template <class Map>
  static FO_DEVICE float loss(const P&, const Map&, float, float other) {
    return other;
  }
};

// Adds some classes to the sums, and gives their gradients. A kind may do only the first if it
// `measures`, and else only the second.
template <class Kind, class Real, int kCount, class Map>
FO_DEVICE void apply_rule(const SoftParams<Real>& p, const Map& map, bool measures,
                          const Real (&scores)[kCount], const Real (&targets)[kCount], Real& pull,
                          Real& other, Real (&gradients)[kCount]) {
  if constexpr (Kind::kSumsApart) {
    if (measures) return Kind::add_to_sums(p, map, scores, targets, pull, other);
  }
  Kind::with_rule(p, map, [&](auto rule) {
    typename SoftRules<Real>::fo_soft_class each[kCount];
    FO_UNROLL for (int i = 0; i < kCount; ++i) {
      each[i] = rule(scores[i], targets[i]);
      gradients[i] = each[i].gradient;
    }
    pull += fold<kCount>(Add(), [&](int i) { return each[i].pull; });
    if constexpr (Kind::kHasOther)
      other += fold<kCount>(Add(), [&](int i) { return each[i].other; });
  });
}

}  // namespace fo
