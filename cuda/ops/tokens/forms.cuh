// The usual calls on logits: one index a token, a positive number as scale, and no cap or details.
// Each form of them gets kernels of its own, where testing options would be much of a token's work.
#pragma once

#include "ops/tokens/params.cuh"

namespace fo {

using R = Rules<float>;

enum class Form { kLoss, kSmoothedLoss, kLogprobs, kEntropy };

// A job's rules, with constants for all that its plan has settled.
template <Form kForm, bool kDifferentiates>
FO_DEVICE R::fo_rules usual_rules(const R::fo_rules& given) {
  R::fo_rules r = given;
  r.smooths = kForm == Form::kSmoothedLoss, r.entropy = kForm == Form::kEntropy;
  r.is_loss = kForm == Form::kLoss || r.smooths;
  r.differentiates = kDifferentiates, r.finishes = false;
  r.softcap = 0, r.extras.picks = 1, r.highest = MaxSum<float>::kHighest;
  r.has[FO_TOKEN_SCALE] = false;
  if (r.is_loss) r.ignores = true;
  if (!r.smooths) r.smoothing = 0;
  if (kForm != Form::kLoss) r.has[FO_CLASS_MASK] = false;
  return r;
}

// A map that gives the gradients of logits, and not of their scores.
FO_DEVICE R::fo_token_map through_scale(const R::fo_rules& r, R::fo_token_map map) {
  map.flat *= r.scale, map.slope *= r.scale, map.share *= r.scale;
  map.first *= r.scale, map.flat_without_first *= r.scale;
  return map;
}

// Calls start(the job's form, whether it differentiates), both as constants.
template <class Start>
bool with_form(const fo_token_job& job, Start start) {
  const auto in_form = [&](auto form) {
    return job.pass.differentiates ? start(form, Constant<true>()) : start(form, Constant<false>());
  };
  const fo_form_traits traits = fo_traits_of(job.options.form);
  if (traits.has_entropy) return in_form(Constant<Form::kEntropy>());
  if (!traits.is_loss) return in_form(Constant<Form::kLogprobs>());
  if (job.options.smoothing != 0) return in_form(Constant<Form::kSmoothedLoss>());
  return in_form(Constant<Form::kLoss>());
}

}  // namespace fo
