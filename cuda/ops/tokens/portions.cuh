// Which portion a job's kernel takes.
#pragma once

#include "ops/tokens/single_portion.cuh"
#include "ops/tokens/weighted_portion.cuh"

namespace fo {

// Tells the portion where its token's target is. Returns the target's logit if it is `wanted`.
template <class Portion, class Token>
FO_DEVICE typename Portion::Stored meet_target(const typename Portion::P& p, const Cursor& row,
                                               const Token& token, int rank, Portion& portion,
                                               bool wanted) {
  const int64_t place = token.counted ? Portion::S::fo_place_of(&p.rules, token.target) : -1;
  portion.find_target(p, place, rank);
  if (place < 0 || !(wanted || portion.target != kElsewhere)) return {};
  return Portion::peek(p, row, place);
}

template <class Portion, class Token>
FO_DEVICE bool masks_target(const typename Portion::P& p, const Cursor& row, const Token& token) {
  using S = typename Portion::S;
  return Portion::kMasks && token.counted &&
         S::fo_is_masked(&p.rules, row.at, S::fo_place_of(&p.rules, token.target));
}

template <class Portion>
constexpr Portion* kKind = nullptr;

// A set of portions has one for each type of arithmetic, and one for each dtype of packs.
template <bool kUsual>
struct PlainPortions {
  template <class Real>
  using Single = SinglePortion<Strips<Real, kUsual && sizeof(Real) == sizeof(float)>>;
  template <class T>
  using Vector = VectorPortion<T, Strips<float, kUsual, sizeof(T) == 2>>;
};

struct MaskedPortions {
  template <class Real>
  using Single = Masked<PlainPortions<false>::Single<Real>>;
  template <class T>
  using Vector = Masked<PlainPortions<false>::Vector<T>>;
};

// Calls start(a null pointer to the set's portion that the plan names, the kernel's arguments).
template <class Portions, class Start>
bool with_one_of(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                 Start start) {
  if (job.operands.wide) {
    return start(kKind<typename Portions::template Single<double>>,
                 make_token_params<double>(job, plan, where));
  }
  const auto p = make_token_params<float>(job, plan, where);
  if (!FO_MOVES_VECTORS(plan.access))
    return start(kKind<typename Portions::template Single<float>>, p);
  const fo_dtype dtype = job.operands.dtype[FO_LOGITS];
  if (dtype == FO_F16) return start(kKind<typename Portions::template Vector<Half>>, p);
  if (dtype == FO_BF16) return start(kKind<typename Portions::template Vector<BFloat>>, p);
  return start(kKind<typename Portions::template Vector<float>>, p);
}

// The same for a job with no mask and no details.
template <class Start>
bool with_portion(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                  Start start) {
  if (plan.access == FO_VECTOR || plan.access == FO_SCALAR)
    return with_one_of<PlainPortions<true>>(job, plan, where, start);
  return with_one_of<PlainPortions<false>>(job, plan, where, start);
}

// If this holds, the plan names a weighted portion.
inline bool loads_weights_in_packs(const fo_token_job& job, const fo_plan& plan) {
  return FO_MOVES_VECTORS(plan.access) && fo_smooths_over_weights(&job);
}

template <class Start>
bool with_weighted_portion(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                           Start start) {
  const auto p = make_token_params<float>(job, plan, where);
  return with_packed_dtype(job.operands.dtype[FO_LOGITS], [&](auto type) {
    using T = decltype(type);
    if (job.operands.dtype[FO_CLASS_WEIGHT] == FO_F32)
      return start(kKind<WeightedPortion<T, float>>, p);
    return start(kKind<WeightedPortion<T, T>>, p);
  });
}

// with_portion for a job that writes a gradient, which may be narrower than its logits.
template <class Start>
bool with_writing_portion(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                          Start start) {
  if (!FO_MOVES_VECTORS(plan.access) || !fo_narrows_gradient(&job))
    return with_portion(job, plan, where, start);
  using S = Strips<float, false>;
  const auto p = make_token_params<float>(job, plan, where);
  if (job.operands.dtype[FO_GRADIENT] == FO_F16)
    return start(kKind<VectorPortion<float, S, Half>>, p);
  return start(kKind<VectorPortion<float, S, BFloat>>, p);
}

}  // namespace fo
