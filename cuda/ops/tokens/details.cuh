// Strips and a state for a job that also describes its scores: see core/tokens/details.h.
#pragma once

#include "ops/tokens/strips.cuh"

namespace fo {

// Like the state, the details leave the target out. Until they are complete, their maximum and sum
// are the state's, and the state's moment is that of smoothing.
template <class Real>
struct alignas(FO_VECTOR_BYTES) DescribedState : Rules<Real>::fo_token_state {
  using R = Rules<Real>;
  using Plain = typename R::fo_token_state;

  Real entropy_moment, squares, total, count, best;
  int64_t argmax;

  static FO_DEVICE DescribedState empty() {
    return {{-MaxSum<Real>::kHighest, 0, 0, 0}, 0, 0, 0, 0, -INFINITY, 0};
  }

  static FO_DEVICE DescribedState of(const Plain& plain,
                                     const typename R::fo_token_details& details) {
    const auto& sums = details.sums;
    return {plain, sums.moment, sums.squares, sums.total, sums.count, details.best, details.argmax};
  }

  FO_DEVICE typename R::fo_token_details details() const {
    return {best, argmax, {this->max, this->sum, entropy_moment, squares, total, count}};
  }

  FO_DEVICE void restate(Real top) {
    *this = of(R::fo_restate(*this, top, false),
               {best, argmax, R::fo_restate_sums(details().sums, top)});
  }

  FO_DEVICE void offer(Real score, int64_t place) {
    auto own = details();
    R::fo_offer_best(&own, score, place);
    *this = of(*this, own);
  }

  FO_DEVICE void merge(const DescribedState& other) {
    *this = of(R::fo_merge_states(*this, other, false),
               R::fo_merge_details(details(), other.details()));
  }

  static FO_DEVICE void unite(DescribedState (&states)[1], const Team& team) {
    DescribedState& state = states[0];
    state.restate(team.all_reduce(state.max, Larger()));
    const auto add_up = [&](auto&... sums) { ((sums = team.all_reduce(sums, Add())), ...); };
    add_up(state.sum, state.moment, state.mass, state.entropy_moment, state.squares, state.total,
           state.count);
    const Real best = team.all_reduce(state.best, Larger());
    // The least place among its holders, by halves: the scratch has four bytes a thread.
    const auto least = [&](bool competes, uint32_t half) {
      return team.all_reduce(competes ? half : ~0U,
                             [](uint32_t a, uint32_t b) { return a < b ? a : b; });
    };
    const uint32_t own_high = uint32_t(state.argmax >> 32);
    const uint32_t high = least(state.best == best, own_high);
    const uint32_t low = least(state.best == best && own_high == high, uint32_t(state.argmax));
    state.best = best;
    state.argmax = int64_t(high) << 32 | low;
  }
};

static_assert(sizeof(DescribedState<float>) <= FO_DESCRIBED_STATE_VALUES * sizeof(float));
static_assert(sizeof(DescribedState<double>) <= FO_DESCRIBED_STATE_VALUES * sizeof(double));

template <class Real>
FO_DEVICE bool join_token_team(const TokenParams<Real>& p, const Seat& seat,
                               DescribedState<Real>& state) {
  DescribedState<Real> states[] = {state};
  const bool is_whole = join_team(p, seat, states);
  state = states[0];
  if (p.rules.entropy) state.moment = state.entropy_moment;
  return is_whole;
}

template <class Real, bool kFrom16Bits = false>
struct DescribingStrips : Strips<Real, false, kFrom16Bits> {
  using Base = Strips<Real, false, kFrom16Bits>;
  using Token = typename Base::Token;
  using Options = typename Base::Options;
  using State = DescribedState<Real>;
  static constexpr bool kDescribes = true, kHasRoughCap = false;

  static FO_DEVICE State no_state(const Options&) { return State::empty(); }

  template <int kCount, class LogitAt, class PlaceAt>
  static FO_DEVICE void absorb_usual(const Options& r, const Token& token, State& state,
                                     Real largest, uint32_t present, LogitAt logit_at,
                                     PlaceAt place_at) {
    describe<kCount>(
        r, state, rounded_product(largest, token.scale), present,
        [&](int i) { return rounded_product(logit_at(i), token.scale); },
        [](int) { return Real(1); }, place_at);
  }

  template <int kCount, class WeightAt, class PlaceAt>
  static FO_DEVICE void absorb(const Options& r, const Token& token, State& state,
                               const Real (&logits)[kCount], uint32_t present, WeightAt weight_at,
                               PlaceAt place_at) {
    Real scores[kCount];
    Real slopes[kCount];
    Base::score(r, token, logits, scores, slopes);
    const auto score_at = [&](int i) { return scores[i]; };
    describe<kCount>(r, state, fold<kCount>(Larger(), score_at), present & present_bits(kCount),
                     score_at, weight_at, place_at);
  }

  // For the thread that has the target's score, once its team has joined.
  static FO_DEVICE void deliver(const Options& r, char* const* at, Token& token, const State& state,
                                bool takes_target, Real score) {
    auto details = state.details();
    if (const int64_t place = Base::fo_place_of(&r, token.target); takes_target && place >= 0) {
      details.sums = Base::fo_add_target_term(&r, details.sums, score);
      details.sums.total += score;
      details.sums.count += 1;
      Base::fo_offer_best(&details, score, place);
    }
    Base::fo_deliver_details(&r, at, &token, details);
  }

 private:
  template <int kCount, class ScoreAt, class WeightAt, class PlaceAt>
  static FO_DEVICE void describe(const Options& r, State& state, Real largest, uint32_t present,
                                 ScoreAt score_at, WeightAt weight_at, PlaceAt place_at) {
    state.restate(fmin(fmax(state.max, largest), MaxSum<Real>::kHighest));
    if ((r.details & FO_ARGMAX) != 0 && largest >= state.best) {
      int first = kCount - 1;
      FO_UNROLL for (int i = kCount - 2; i >= 0; --i) first = score_at(i) == largest ? i : first;
      state.offer(largest, place_at(first));
    }
    if ((r.details & FO_MEAN_LOGIT) != 0) {
      state.total += present == present_bits(kCount)
                         ? fold<kCount>(Add(), score_at)
                         : Base::template sum_present<kCount>(present, score_at);
    }
    state.count += __popc(present);
    if (r.smooths) Base::template smooth<kCount>(state, present, score_at, weight_at);
    Real moment = 0;
    Real squares = 0;
    state.sum += fold<kCount>(Add(), [&](int i) {
      const Real distance = score_at(i) - state.max;
      const Real term = exponential(distance);
      moment += term * Base::fo_finite_distance(distance);
      squares += term * term;
      return term;
    });
    state.entropy_moment += moment;
    state.squares += squares;
  }
};

}  // namespace fo
