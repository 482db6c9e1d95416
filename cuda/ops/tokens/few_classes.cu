// A loss over so few classes that a token's own arithmetic is most of the work. A block stages a
// box of whole tokens, and a thread takes one at a time. Backward may make the stats again, which
// costs less than their way through memory.
#include "device/stage.cuh"
#include "ops/tokens/forms.cuh"
#include "tiles/vector.cuh"

namespace fo {

using P = Staged<TokenParams<float>>;

// A token's logits in shared memory: kClasses of them, or any number if that is 0, or with
// kInVectors any whole number of aligned vectors.
constexpr int kInVectors = -1;

template <class T, int kClasses>
struct FewLogits {
  static constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  int classes, step, gradient_step;
  char *logits, *gradients;

  FO_DEVICE char* at(int place) const { return logits + place * step; }

  // Calls visit(the first place, a few logits from there).
  template <class Visit>
  FO_DEVICE void for_each_strip(Visit visit) const {
    const auto take = [&](int first, auto count) {
      constexpr int kCount = decltype(count)::value;
      float strip[kCount];
      if constexpr (kClasses == kInVectors) {
        FO_UNROLL for (int i = 0; i < kCount; i += kWidth) {
          const auto pack = load<Pack<T, kWidth>>(logits + (first + i) * sizeof(T));
          FO_UNROLL for (int v = 0; v < kWidth; ++v) strip[i + v] = pack[v];
        }
      } else {
        FO_UNROLL for (int i = 0; i < kCount; ++i) strip[i] = widen(load<T>(at(first + i)));
      }
      visit(first, strip);
    };
    if constexpr (kClasses > 0) {
      take(0, Constant<kClasses>());
    } else if constexpr (kClasses == kInVectors) {
      int first = 0;
      FO_NO_UNROLL for (; first + 2 * kWidth <= classes; first += 2 * kWidth)
          take(first, Constant<2 * kWidth>());
      if (first < classes) take(first, Constant<kWidth>());
    } else {
      in_strips(classes, take);
    }
  }

  template <int kCount, class GradientAt>
  FO_DEVICE void write(int first, GradientAt gradient_at) const {
    if constexpr (kClasses == kInVectors) {
      FO_UNROLL for (int i = 0; i < kCount; i += kWidth) {
        store(gradients + (first + i) * sizeof(T),
              Pack<T, kWidth>::rounding([&](int v) { return gradient_at(i + v); }));
      }
    } else {
      FO_UNROLL for (int i = 0; i < kCount; ++i) {
        store(gradients + (first + i) * gradient_step, round_to<T>(gradient_at(i)));
      }
    }
  }
};

// The stats of a token whose target has this score, and has become -inf among the logits.
template <bool kSmooths, class Logits>
FO_DEVICE R::fo_token_stats sum_token(const R::fo_rules& r, const R::fo_token& token,
                                      const Logits& row, int place, float score) {
  // From the target's score on, so that adding it restates nothing.
  R::fo_token_state state = {fmin(fmax(score, -r.highest), r.highest), 0, 0, 0};
  row.for_each_strip([&](int first, const auto& strip) {
    constexpr int kCount = sizeof strip / sizeof(float);
    const float largest = fold<kCount>(Larger(), [&](int i) { return strip[i]; });
    const float top = fmin(fmax(state.max, rounded_product(largest, r.scale)), r.highest);
    if (first > 0) state = R::fo_restate(state, top, false);
    state.max = top;
    state.sum += fold<kCount>(Add(), [&](int i) {
      const float distance = rounded_product(strip[i], r.scale) - top;
      if (kSmooths && i != place - first) state.moment += distance;
      return exponential(distance);
    });
    if (kSmooths) state.mass += kCount - (unsigned(place - first) < kCount);
  });
  return R::fo_add_target_below(&r, token, state, score);
}

template <class T, bool kSmooths, bool kDifferentiates, int kClasses>
FO_DEVICE R::fo_token_total take_tokens(const P& p, const Stage<P>& stage, int gradients) {
  constexpr Form kForm = kSmooths ? Form::kSmoothedLoss : Form::kLoss;
  R::fo_rules r = usual_rules<kForm, kDifferentiates>(p.rules);
  r.has[FO_CLASS_MASK] = r.has[FO_TOKEN_WEIGHT] = false;
  r.first_class = 0, r.width = r.classes = unsigned(kClasses > 0 ? kClasses : r.width);
  r.z_loss = 0, r.dtype[FO_INDEX] = FO_I64;
  if (kSmooths) r.has[FO_CLASS_WEIGHT] = false;
  const fo_region* const regions = p.staging.region;
  const Cursor first = stage.cursor({});
  const int logits = stage.start_of(FO_LOGITS, {});
  const int indices = stage.start_of(FO_INDEX, {});
  // A mean's or a sum's is the same for every token.
  const bool shares_upstream =
      (p.dims[kLine].stride[FO_PICKED] | p.dims[kGroups].stride[FO_PICKED]) == 0;
  float upstream = 0, inverse_divisor = 1;
  if constexpr (kDifferentiates) {
    const float divisor = r.extras.divisor ? load<float>(r.extras.divisor) : 1;
    upstream = R::fo_upstream(&r, first.at, FO_PICKED, 0) / divisor;
    inverse_divisor = 1 / divisor;
  }
  const bool writes = r.has[FO_PICKED] || r.has[FO_TOKEN_STATS];
  R::fo_token_total total = {0, 0};
  stage.for_each_whole_slice([&](const BoxSeat& own) {
    const FewLogits<T, kClasses> row = {
        int(r.width), kClasses == kInVectors ? int(sizeof(T)) : regions[FO_LOGITS].step[kAxis],
        regions[FO_GRADIENT].step[kAxis],
        shared_memory() + logits + stage.offset_in_box(FO_LOGITS, own),
        shared_memory() + gradients + stage.offset_in_box(FO_GRADIENT, own)};
    const auto target =
        load<int64_t>(shared_memory() + indices + stage.offset_in_box(FO_INDEX, own));
    R::fo_token token = {target, r.scale, 1, upstream, target != r.ignore_index, r.class_count};
    const int place = R::fo_is_class(&r, target) ? int(target) : -1;
    float score = NAN;
    if (place >= 0) {
      token.weight = R::fo_weight_of(&r, first.at, unsigned(place));
      score = rounded_product(widen(load<T>(row.at(place))), r.scale);
      store(row.at(place), filler<T, Filler::kMinusInfinity>());
    }
    const R::fo_token_stats stats = sum_token<kSmooths>(r, token, row, place, score);
    if constexpr (kDifferentiates) {
      if (!shares_upstream)
        token.upstream = R::fo_read(stage.in_global(first, FO_PICKED, own), r.dtype[FO_PICKED]) *
                         inverse_divisor;
      const R::fo_token_map map =
          through_scale(r, R::fo_make_map_of_one(&r, first.at, token, stats));
      row.for_each_strip([&](int from, const auto& strip) {
        row.template write<sizeof strip / sizeof(float)>(from, [&](int i) {
          const float gradient =
              R::fo_class_gradient(&map, rounded_product(strip[i], r.scale), false);
          return !token.counted ? 0 : kSmooths ? R::fo_smoothed(&map, gradient, 1) : gradient;
        });
      });
      if (place < 0 || !token.counted) return;
      const float gradient = R::fo_named_gradient(&map, score, true, 0);
      store(row.gradients + place * row.gradient_step,
            round_to<T>(kSmooths ? R::fo_smoothed(&map, gradient, 1) : gradient));
    } else {
      const float loss =
          token.counted ? R::fo_loss(&r, token, stats, R::fo_take_logs(stats), score) : 0;
      total = {total.loss + loss, total.weight + (token.counted ? token.weight : 0)};
      if (!writes) return;
      Cursor at;
      at.at[FO_TOKEN_STATS] = stage.in_global(first, FO_TOKEN_STATS, own);
      if (r.has[FO_TOKEN_STATS]) R::fo_write_stats(&r, at.at, stats);
      if (r.has[FO_PICKED])
        R::fo_write(stage.in_global(first, FO_PICKED, own), r.dtype[FO_PICKED], loss);
    }
  });
  return total;
}

// Tokens of up to this many classes get straight code.
constexpr int kMostStraightClasses = 7;

template <class T, bool kSmooths, bool kDifferentiates, int kClasses = 2>
FO_DEVICE R::fo_token_total take_any_tokens(const P& p, const Stage<P>& stage, int gradients) {
  if constexpr (kClasses == 2) {
    if (p.staging.has_vector_rows)
      return take_tokens<T, kSmooths, kDifferentiates, kInVectors>(p, stage, gradients);
  }
  if constexpr (kClasses > kMostStraightClasses) {
    return take_tokens<T, kSmooths, kDifferentiates, 0>(p, stage, gradients);
  } else if (int(p.rules.width) == kClasses) {
    return take_tokens<T, kSmooths, kDifferentiates, kClasses>(p, stage, gradients);
  } else {
    return take_any_tokens<T, kSmooths, kDifferentiates, kClasses + 1>(p, stage, gradients);
  }
}

template <class T, bool kSmooths, bool kDifferentiates>
FO_KERNEL(FO_STAGED_BLOCKS)
void few_classes_kernel(FO_PARAMS(P) p) {
  Stage<P> stage(p);
  wait_for_earlier_kernels();
  stage.fetch(0);
  stage.await();
  if constexpr (kDifferentiates) {
    const Runs gradients = stage.piece(0);
    take_any_tokens<T, kSmooths, true>(p, stage, gradients.shared);
    sync_block();  // or a thread copies out a token that its neighbours have not finished
    drain_runs<T>(p.staging.region[FO_GRADIENT].runs, gradients);
  } else {
    leave_total(p, blockIdx.x, {1, int(blockDim.x)},
                take_any_tokens<T, kSmooths, false>(p, stage, 0));
  }
}

}  // namespace fo

bool fo_cuda_tokens_few_classes(const fo_token_job* job, const fo_plan* plan,
                                const fo_launch* where, fo_error* error) {
  using namespace fo;
  const P p = make_staged(make_token_params<float>(*job, *plan, *where), *plan);
  return with_packed_dtype(job->operands.dtype[FO_LOGITS], [&](auto type) {
    using T = decltype(type);
    const auto forward = p.rules.smooths ? launch<few_classes_kernel<T, true, false>, P>
                                         : launch<few_classes_kernel<T, false, false>, P>;
    const auto backward = p.rules.smooths ? launch<few_classes_kernel<T, true, true>, P>
                                          : launch<few_classes_kernel<T, false, true>, P>;
    return (p.rules.differentiates ? backward : forward)(p, shape_of(*plan), *where, error);
  });
}
