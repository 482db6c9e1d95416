// core/token_rules.h on a strip: some logits of one token that a thread holds.
//
// The usual options get straight code, chosen once a strip. The rest share one general form.
// Bit i of `present` says that logit i exists and, in a sum, is not the target. Others are -inf.
#pragma once

#include "device/operands.cuh"
#include "ops/tokens/params.cuh"

namespace fo {

// With kUsual, the plan has ruled out all else, and a kernel needs fewer registers.
template <class Real, bool kUsual, bool kFrom16Bits = false>
struct Strips : Rules<Real> {
  using R = Rules<Real>;
  using Token = typename R::fo_token;
  using State = typename R::fo_token_state;
  using Map = typename R::fo_token_map;
  using Options = typename R::fo_rules;

  static constexpr bool kIsUsual = kUsual, kDescribes = false;

  // A tanh from one exponential takes a third of the instructions, and leaves a score off by up to
  // 2^-22 of the cap. Up to this cap, that is far below what 16-bit logits resolve.
  static constexpr Real kLargestRoughCap = 64;

  static constexpr bool kHasRoughCap = !kUsual && kFrom16Bits;

  // A positive scale keeps the logits' order, and -inf as it is.
  static FO_DEVICE bool is_usual(const Options& r, const Token& token) {
    return kUsual || (r.softcap == 0 && token.scale > 0 && !reads_weights(r) && !sums_gradient(r));
  }

  static FO_DEVICE bool sums_gradient(const Options& r) {
    return !kUsual && r.extras.scale_gradient;
  }

  static FO_DEVICE bool picks_several(const Options& r) { return !kUsual && r.extras.picks > 1; }

  static FO_DEVICE bool reads_weights(const Options& r) {
    return !kUsual && r.smooths && r.has[FO_CLASS_WEIGHT];
  }

  static FO_DEVICE State no_state(const Options& r) { return {-r.highest, 0, 0, 0}; }

  static FO_DEVICE Real raise_max(const Options& r, State& state, Real largest) {
    state = R::fo_restate(state, fmin(fmax(state.max, largest), MaxSum<Real>::kHighest), r.entropy);
    return state.max;
  }

  // The last argument of these two gives a logit's place, which only details.cuh needs.
  template <int kCount, class LogitAt, class PlaceAt = int>
  static FO_DEVICE void absorb_usual(const Options& r, const Token& token, State& state,
                                     Real largest, uint32_t present, LogitAt logit_at,
                                     PlaceAt = {}) {
    const Real top = raise_max(r, state, rounded_product(largest, token.scale));
    if (token.scale == 1 && !r.entropy && !r.smooths) {
      state.sum += fold<kCount>(Add(), [&](int i) { return exponential(logit_at(i) - top); });
      return;
    }
    Real moment = 0;
    const auto distance_at = [&](int i) { return rounded_product(logit_at(i), token.scale) - top; };
    if (r.smooths) {
      state.sum += fold<kCount>(Add(), [&](int i) {
        if (has_bit(present, i)) moment += distance_at(i);
        return exponential(distance_at(i));
      });
      state.mass += __popc(present);
    } else {
      state.sum += fold<kCount>(Add(), [&](int i) {
        const Real term = exponential(distance_at(i));
        moment += term * R::fo_finite_distance(distance_at(i));
        return term;
      });
    }
    state.moment += moment;
  }

  // tanh(logit * scale / softcap) is 1 - 2 / (1 + 2^(logit * this)).
  static FO_DEVICE Real cap_rate(const Options& r, const Token& token) {
    return 2 * 1.4426950408889634F * token.scale * r.inverse_softcap;
  }

  static FO_DEVICE bool is_only_capped(const Options& r, const Token& token) {
    return r.softcap != 0 && r.softcap <= kLargestRoughCap && token.scale > 0 && !r.entropy &&
           !r.smooths;
  }

  // For such a token. The special function unit sets its pace, so two logits share a reciprocal.
  template <class Batch>
  static FO_DEVICE void absorb_capped(const Options& r, const Token& token, State& state,
                                      const Batch& batch) {
    const Real rate = cap_rate(r, token);
    // From here on a tanh is 1, and the product of two of these is still finite.
    const auto divisor_of = [&](Real logit) {
      return 1 + exp2_approx(smaller_or_nan(logit * rate, 60.0F));
    };
    const auto score_of = [&](Real logit, Real inverse) {
      return logit == -INFINITY ? logit : rounded_product(r.softcap, 1 - 2 * inverse);
    };
    const Real largest = batch.largest();
    const Real top = raise_max(r, state, score_of(largest, reciprocal(divisor_of(largest))));
    state.sum += fold<Batch::kCount / 2>(Add(), [&](int i) {
      const Real logits[] = {batch.get(0, 2 * i), batch.get(0, 2 * i + 1)};
      const Real divisors[] = {divisor_of(logits[0]), divisor_of(logits[1])};
      const Real shared = reciprocal(divisors[0] * divisors[1]);
      return exponential(score_of(logits[0], shared * divisors[1]) - top) +
             exponential(score_of(logits[1], shared * divisors[0]) - top);
    });
  }

  template <int kCount>
  static FO_DEVICE void score(const Options& r, const Token& token, const Real (&logits)[kCount],
                              Real (&scores)[kCount], Real (&slopes)[kCount]) {
    if (kHasRoughCap && r.softcap != 0 && r.softcap <= kLargestRoughCap) {
      const Real rate = cap_rate(r, token);
      FO_UNROLL for (int i = 0; i < kCount; ++i) {
        const Real squashed = 1 - 2 * reciprocal(1 + exp2_approx(logits[i] * rate));
        scores[i] = R::fo_capped_score(&r, logits[i], squashed, &slopes[i]);
      }
    } else if (!kUsual && r.softcap != 0) {
      FO_UNROLL for (int i = 0; i < kCount; ++i) {
        const Real squashed = tanh(R::fo_cap_argument(&r, token.scale, logits[i]));
        scores[i] = R::fo_capped_score(&r, logits[i], squashed, &slopes[i]);
      }
    } else {
      FO_UNROLL for (int i = 0; i < kCount; ++i) {
        scores[i] = R::fo_scaled_score(token.scale, logits[i]);
        slopes[i] = 1;
      }
    }
  }

  template <int kCount, class WeightAt, class PlaceAt>
  static FO_DEVICE void absorb(const Options& r, const Token& token, State& state,
                               const Real (&logits)[kCount], uint32_t present, WeightAt weight_at,
                               PlaceAt) {
    Real scores[kCount];
    Real slopes[kCount];
    score(r, token, logits, scores, slopes);
    const Real top = raise_max(r, state, fold<kCount>(Larger(), [&](int i) { return scores[i]; }));
    Real terms[kCount];
    state.sum +=
        fold<kCount>(Add(), [&](int i) { return terms[i] = exponential(scores[i] - top); });
    if (r.entropy) {
      state.moment += fold<kCount>(
          Add(), [&](int i) { return terms[i] * R::fo_finite_distance(scores[i] - top); });
    } else if (r.smooths) {
      smooth<kCount>(
          state, present, [&](int i) { return scores[i]; }, weight_at);
    }
  }

  template <int kCount, class TermAt>
  static FO_DEVICE Real sum_present(uint32_t present, TermAt term_at) {
    return fold<kCount>(Add(), [&](int i) { return has_bit(present, i) ? term_at(i) : 0; });
  }

  template <int kCount, class ScoreAt, class WeightAt>
  static FO_DEVICE void smooth(State& state, uint32_t present, ScoreAt score_at,
                               WeightAt weight_at) {
    state.moment += sum_present<kCount>(
        present, [&](int i) { return weight_at(i) * (score_at(i) - state.max); });
    state.mass += sum_present<kCount>(present, weight_at);
  }

  // Calls write(f), where f turns a logit into its gradient.
  template <class Write>
  static FO_DEVICE void differentiate_usual(const Options& r, const Token& token, const Map& map,
                                            Write write) {
    Map scaled = map;  // spares each logit the chain rule's product
    scaled.flat *= token.scale;
    const auto gradient_of = [&](Real logit, bool has_slope) {
      return R::fo_class_gradient(&scaled, rounded_product(logit, token.scale), has_slope);
    };
    if (r.entropy) {
      scaled.slope *= token.scale;
      write([&](Real logit) { return gradient_of(logit, true); });
    } else {
      scaled.share *= token.scale;
      write([&](Real logit) { return R::fo_smoothed(&scaled, gradient_of(logit, false), 1); });
    }
  }

  // In place. Returns what the strip adds to the scale's gradient.
  template <int kCount, class WeightAt>
  static FO_DEVICE Real differentiate(const Options& r, const Token& token, const Map& map,
                                      Real (&logits)[kCount], WeightAt weight_at) {
    Real gradients[kCount];
    Real slopes[kCount];
    score(r, token, logits, gradients, slopes);
    FO_UNROLL for (int i = 0; i < kCount; ++i) {
      const Real gradient = R::fo_class_gradient(&map, gradients[i], true);
      gradients[i] = R::fo_smoothed(&map, gradient, weight_at(i)) * slopes[i];
    }
    Real scale_gradient = 0;
    if (sums_gradient(r)) {
      scale_gradient =
          fold<kCount>(Add(), [&](int i) { return R::fo_scale_term(gradients[i], logits[i]); });
    }
    FO_UNROLL for (int i = 0; i < kCount; ++i) logits[i] = gradients[i] * token.scale;
    return scale_gradient;
  }
};

// Calls visit(k, item k) with one copy of its code. Registers can't be indexed, so they rotate.
template <class Item, int kCount, class Visit>
FO_DEVICE void for_each_rolled(Item (&items)[kCount], Visit visit) {
  FO_NO_UNROLL for (int k = 0; k < kCount; ++k) {
    Item item = items[0];
    visit(k, item);
    FO_UNROLL for (int i = 1; i < kCount; ++i) items[i - 1] = items[i];
    items[kCount - 1] = item;
  }
}

// The first `count` of up to 32 bits, less bit `dropped` if that is one of them.
FO_DEVICE uint32_t present_bits(int count, int dropped = -1) {
  const uint32_t bits = count >= 32 ? ~0U : low_bits(max(count, 0));
  return unsigned(dropped) < 32 ? bits & ~(1U << dropped) : bits;
}

}  // namespace fo
