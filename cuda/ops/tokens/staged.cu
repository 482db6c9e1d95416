// The passes over logits as the staged strategy's work. A token has one index, and a positive
// number as its scale.
#include "skeletons/staged.cuh"

#include "ops/tokens/forms.cuh"

namespace fo {

template <Form kForm>
struct StagedTokenState {
  static constexpr bool kHasMoment = kForm == Form::kSmoothedLoss || kForm == Form::kEntropy;
  static constexpr int kSums = kForm == Form::kSmoothedLoss ? 3 : kHasMoment ? 2 : 1;
  enum { kMax, kTarget, kSum, kMoment, kMass };
  float values[kSum + kSums];

  // The target's logit is NaN in all but one lane. A true NaN shows in the sum.
  static FO_DEVICE StagedTokenState empty() { return {{-MaxSum<float>::kHighest, NAN}}; }

  FO_DEVICE R::fo_token_state others() const {
    R::fo_token_state state = {values[kMax], values[kSum], 0, 0};
    if constexpr (kHasMoment) state.moment = values[kMoment];
    if constexpr (kForm == Form::kSmoothedLoss) state.mass = values[kMass];
    return state;
  }

  FO_DEVICE void set(const R::fo_token_state& state) {
    values[kMax] = state.max, values[kSum] = state.sum;
    if constexpr (kHasMoment) values[kMoment] = state.moment;
    if constexpr (kForm == Form::kSmoothedLoss) values[kMass] = state.mass;
  }

  FO_DEVICE void merge(const StagedTokenState& other) {
    set(R::fo_merge_states(others(), other.others(), kForm == Form::kEntropy));
    values[kTarget] = fmax(values[kTarget], other.values[kTarget]);
  }

  static FO_DEVICE void unite(StagedTokenState (&states)[1], const WarpTeam& team) {
    float* const own = states[0].values;
    Array<float, 2> largest = {{own[kMax], own[kTarget]}};
    team.all_reduce(largest, Larger());
    states[0].set(R::fo_restate(states[0].others(), largest.item[0], kForm == Form::kEntropy));
    own[kTarget] = largest.item[1];
    Array<float, kSums == 3 ? 4 : kSums> sums = {};
    FO_UNROLL for (int i = 0; i < kSums; ++i) sums.item[i] = own[kSum + i];
    team.all_reduce(sums, Add());
    FO_UNROLL for (int i = 0; i < kSums; ++i) own[kSum + i] = sums.item[i];
  }
};

template <Form kForm, bool kDifferentiates>
class StagedTokens {
 public:
  using P = Staged<TokenParams<float>>;
  using State = StagedTokenState<kForm>;
  using Walk = StagedWalk<P>;
  using Carried = R::fo_token_total;
  static constexpr bool kMaps = kDifferentiates;
  // Maps and moments take registers.
  static constexpr int kResidentBlocks = FO_STAGED_BLOCKS - kMaps - State::kHasMoment;

  static FO_DEVICE bool sums(const P&) { return !kMaps; }

  static FO_DEVICE void close(const P& p, const Stage<P>& stage, const Carried& total) {
    if (kIsLoss && stage.split == 0) leave_total(p, stage.unit, {1, int(blockDim.x)}, total);
  }

  FO_DEVICE StagedTokens(const P& p, const Stage<P>& stage, const BoxSeat& own)
      : p_(p), stage_(stage), own_(own) {
    if (own.width == 0) return;
    const R::fo_rules r = rules();
    FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
      const int64_t index = R::fo_read_index(index_address(s), r.dtype[FO_INDEX]);
      const bool counted = !R::fo_is_padding(&r, index);
      places_[s] = !counted ? kIgnored : int(R::fo_place_of(&r, index));
    }
  }

  FO_DEVICE void absorb(Walk& walk, StagedStates<State>& states) const {
    if (walk.left == 0) return;
    // The sums pass over a target, which becomes -inf where it is staged.
    int turns[kStagedSlices];
    with_dtype<float>(p_.operand[FO_LOGITS].dtype, [&](auto type) {
      using T = decltype(type);
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
        turns[s] = turn_of_target(walk, s);
        if (turns[s] < 0) continue;
        const int at = places_[s] - stage_.start();
        char* const target = walk.address(FO_LOGITS, at, s);
        const float logit = is_masked(walk, at, s) ? -INFINITY : widen(load<T>(target));
        store(target, filler<T, Filler::kMinusInfinity>());
        states[s].values[State::kTarget] = logit;
        if (logit != logit) states[s].values[State::kSum] = logit;
      }
    });
    walk.template in_batches<8>([&](auto depth) {
      constexpr int kDepth = decltype(depth)::value;
      StagedValues<kDepth> scores;
      read(walk, scores);
      if constexpr (kForm == Form::kLoss) {
        walk.template mask<kDepth>(FO_CLASS_MASK, [&](int k, int s) { scores[k][s] = -INFINITY; });
      }
      [[maybe_unused]] float weights[kDepth];
      if constexpr (kSmooths) read_weights(walk, weights);
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
        R::fo_token_state state = states[s].others();
        const float largest = fold<kDepth>(Larger(), [&](int k) { return scores[k][s]; });
        const float top = fmin(fmax(state.max, largest), MaxSum<float>::kHighest);
        state = R::fo_restate(state, top, kHasEntropy);
        state.sum += fold<kDepth>(Add(), [&](int k) {
          const float distance = scores[k][s] - top;
          const float term = exponential(distance);
          if constexpr (kHasEntropy) state.moment += term * R::fo_finite_distance(distance);
          if constexpr (kSmooths) {
            if (k != turns[s]) state.moment += weights[k] * distance, state.mass += weights[k];
          }
          return term;
        });
        states[s].set(state);
        turns[s] -= kDepth;
      }
    });
  }

  FO_DEVICE void finish(const StagedStates<State>& states, Carried& total) const {
    const R::fo_rules r = rules();
    for_each_token(r, [&](int s, const Cursor& at, const R::fo_token& token) {
      const auto added =
          R::fo_write_results(&r, at.at, token, states[s].others(), score(states[s]), 0, 1);
      total = {total.loss + added.loss, total.weight + added.weight};
    });
  }

  FO_DEVICE void make_maps(const StagedStates<State>&) {
    const R::fo_rules r = rules();
    for_each_token(r, [&](int s, const Cursor& at, const R::fo_token& token) {
      maps_[s] =
          through_scale(r, R::fo_make_map_of_one(&r, at.at, token, R::fo_read_stats(&r, at.at)));
    });
  }

  FO_DEVICE void map(Walk& walk) const {
    if (walk.left == 0) return;
    float gradients[kStagedSlices];
    int targets[kStagedSlices];
    FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
      targets[s] = turn_of_target(walk, s) < 0 ? -1 : places_[s] - stage_.start();
      if (targets[s] >= 0) gradients[s] = target_gradient(walk, targets[s], s);
    }
    bool all_count = true;
    FO_UNROLL for (int place : places_) all_count &= place != kIgnored;
    walk.template in_batches<4>([&](auto depth) {
      constexpr int kDepth = decltype(depth)::value;
      StagedValues<kDepth> values;
      read(walk, values);
      [[maybe_unused]] float weights[kDepth];
      if constexpr (kSmooths) read_weights(walk, weights);
      for_each_staged<kDepth>([&](int k, int s) {
        const R::fo_token_map& map = maps_[s];
        values[k][s] = R::fo_class_gradient(&map, values[k][s], kHasEntropy);
        if constexpr (kSmooths) values[k][s] = R::fo_smoothed(&map, values[k][s], weights[k]);
      });
      if (!all_count) {
        for_each_staged<kDepth>([&](int k, int s) {
          if (places_[s] == kIgnored) values[k][s] = 0;
        });
      }
      if constexpr (kForm == Form::kLoss) {
        walk.template mask<kDepth>(FO_CLASS_MASK, [&](int k, int s) { values[k][s] = 0; });
      }
      walk.write(values);
    });
    with_dtype<float>(p_.operand[FO_GRADIENT].dtype, [&](auto type) {
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
        if (targets[s] < 0) continue;
        store(walk.address(FO_GRADIENT, targets[s], s), round_to<decltype(type)>(gradients[s]));
      }
    });
  }

 private:
  static constexpr bool kSmooths = kForm == Form::kSmoothedLoss;
  static constexpr bool kIsLoss = kForm == Form::kLoss || kSmooths;
  static constexpr bool kHasEntropy = kForm == Form::kEntropy;
  static constexpr int kIgnored = -2;

  const P& p_;
  const Stage<P>& stage_;
  const BoxSeat& own_;
  int places_[kStagedSlices];            // of the targets: -1 if it is not here, or kIgnored
  R::fo_token_map maps_[kStagedSlices];  // with the scale's chain rule

  FO_DEVICE R::fo_rules rules() const { return usual_rules<kForm, kDifferentiates>(p_.rules); }

  FO_DEVICE char* index_address(int slice) const {
    return shared_memory() + stage_.start_of(FO_INDEX, own_) +
           own_.existing(slice) * p_.staging.region[FO_INDEX].slice_step;
  }

  // Calls visit(s, its addresses, the token) for the tokens that exist.
  template <class Visit>
  FO_DEVICE void for_each_token(const R::fo_rules& r, Visit visit) const {
    const Cursor first = stage_.cursor(own_);
    FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
      if (s > 0 && s >= own_.width) break;
      Cursor at = first;
      FO_UNROLL for (int i = 0; i < FO_TOKEN_OPERANDS; ++i) {
        at.at[i] += s * p_.operand[i].element_step;
      }
      at.at[FO_INDEX] = index_address(s);
      visit(s, at, R::fo_open_token(&r, at.at));
    }
  }

  // How many of the walk's places come before a token's target, or -1 if that is not among them.
  FO_DEVICE int turn_of_target(const Walk& walk, int slice) const {
    const fo_divisor& lanes = p_.staging.lanes;
    const unsigned ahead = places_[slice] - stage_.start() - walk.place;
    if (slice >= own_.width || ahead >= unsigned(walk.left * lanes.count)) return -1;
    const int turn = quotient(ahead, lanes);
    return unsigned(turn * lanes.count) == ahead ? turn : -1;
  }

  FO_DEVICE bool is_masked(const Walk& walk, int at, int slice) const {
    return rules().has[FO_CLASS_MASK] && *walk.address(FO_CLASS_MASK, at, slice) == 0;
  }

  FO_DEVICE float score(const State& state) const {
    return rounded_product(state.values[State::kTarget], p_.rules.scale);
  }

  FO_DEVICE float target_gradient(const Walk& walk, int at, int slice) const {
    const R::fo_rules r = rules();
    const auto staged = [&](int operand) {
      return R::fo_read(walk.address(operand, at, slice), r.dtype[operand]);
    };
    if (is_masked(walk, at, slice)) return 0;
    const float score = rounded_product(staged(FO_LOGITS), r.scale);
    const float gradient = R::fo_named_gradient(&maps_[slice], score, true, 0);
    if (!kSmooths) return gradient;
    return R::fo_smoothed(&maps_[slice], gradient,
                          r.has[FO_CLASS_WEIGHT] ? staged(FO_CLASS_WEIGHT) : 1);
  }

  template <int kDepth>
  FO_DEVICE void read(const Walk& walk, StagedValues<kDepth>& scores) const {
    walk.template read<kDepth>(FO_LOGITS, [&](int k, int s, float logit) { scores[k][s] = logit; });
    if (p_.rules.scale == 1) return;
    for_each_staged<kDepth>(
        [&](int k, int s) { scores[k][s] = rounded_product(scores[k][s], p_.rules.scale); });
  }

  template <int kDepth>
  FO_DEVICE void read_weights(const Walk& walk, float (&weights)[kDepth]) const {
    FO_UNROLL for (float& weight : weights) weight = 1;
    if (!p_.rules.has[FO_CLASS_WEIGHT]) return;
    walk.template read<kDepth, 1>(FO_CLASS_WEIGHT,
                                  [&](int k, int, float each) { weights[k] = each; });
  }
};

}  // namespace fo

bool fo_cuda_tokens_staged(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                           fo_error* error) {
  using namespace fo;
  const auto p = make_staged(make_token_params<float>(*job, *plan, *where), *plan);
  return with_form(*job, [&](auto form, auto differentiates) {
    return launch_staged<StagedTokens<form, differentiates>>(p, *plan, *where, error);
  });
}
