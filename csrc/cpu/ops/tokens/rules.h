// core/token_rules.h twice: for one token as fo_NAME, and for a token in each lane as lane_NAME.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_RULES_H
#define FUSEDOPS_CPU_OPS_TOKENS_RULES_H

#include "core/token_job.h"
#include "cpu/vector/access.h"

typedef real fo_real;
#define FO_RULE static inline
#define FO_STATS_DTYPE(r) REAL_DTYPE
#define FO_ROLLED
#define fo_exp exp
#define fo_inverse(x) (1 / (x))
#define fo_product(a, b) ((a) * (b))
// As in a vector, since forward and backward must give a target the same score to the last bit.
#undef tanh
#define tanh(x) hyperbolic_tangent(SPLAT(x))[0]
#define fo_read_index fo_load_index

INLINE real fo_read(const char* from, int dtype) {
  return WITH_DTYPE(dtype, read_repeated, from)[0];
}

INLINE void fo_write(char* to, int dtype, real value) {
  if (dtype == REAL_DTYPE) {
    memcpy(to, &value, sizeof value);
  } else {
    write_converted(to, fo_itemsize(dtype), dtype, 1, SPLAT(value));
  }
}

INLINE void fo_write_index(char* to, int64_t index) { memcpy(to, &index, sizeof index); }

#include "core/token_steps.h"

#undef FO_RULE
#undef FO_ALL
#undef FO_SELECT
#undef fo_exp
#undef fo_log1p
#undef fo_larger
#undef fo_smaller
#undef fo_fma
#undef fo_multiply_add
#define FO_RULE INLINE
#define FO_ALL SPLAT
#define FO_SELECT CHOOSE
#define fo_exp exponential
#define fo_log1p log_of_one_plus
#define fo_larger larger
#define fo_smaller smaller
#define fo_fma fused
#define fo_multiply_add fused

// C has no templates. A name that is missing here fails to compile, as defined twice.
#define fo_real vec
#define fo_truth __typeof__((vec){0} == 0)
#define fo_token lane_token
#define fo_token_state lane_token_state
#define fo_token_stats lane_token_stats
#define fo_token_map lane_token_map
#define fo_token_logs lane_token_logs
#define fo_scaled_score lane_scaled_score
#define fo_cap_argument lane_cap_argument
#define fo_capped_score lane_capped_score
#define fo_finite_distance lane_finite_distance
#define fo_restate lane_restate
#define fo_merge_states lane_merge_states
#define fo_token_sums lane_token_sums
#define fo_restate_sums lane_restate_sums
#define fo_merge_sums lane_merge_sums
#define fo_add_target lane_add_target
#define fo_add_target_below lane_add_target_below
#define fo_take_logs lane_take_logs
#define fo_logprob lane_logprob
#define fo_entropy lane_entropy
#define fo_smoothing_share lane_smoothing_share
#define fo_loss lane_loss
#define fo_open_map lane_open_map
#define fo_map_loss lane_map_loss
#define fo_map_logprobs lane_map_logprobs
#define fo_map_lse_and_entropy lane_map_lse_and_entropy
#define fo_close_map lane_close_map
#define fo_class_gradient lane_class_gradient
#define fo_named_gradient lane_named_gradient
#define fo_smoothed lane_smoothed
#define fo_scale_term lane_scale_term
#define fo_token_total lane_token_total
#include "core/token_rules.h"
#undef fo_real
#undef fo_truth
#undef fo_token
#undef fo_token_state
#undef fo_token_stats
#undef fo_token_map
#undef fo_token_logs
#undef fo_scaled_score
#undef fo_cap_argument
#undef fo_capped_score
#undef fo_finite_distance
#undef fo_restate
#undef fo_merge_states
#undef fo_token_sums
#undef fo_restate_sums
#undef fo_merge_sums
#undef fo_add_target
#undef fo_add_target_below
#undef fo_take_logs
#undef fo_logprob
#undef fo_entropy
#undef fo_smoothing_share
#undef fo_loss
#undef fo_open_map
#undef fo_map_loss
#undef fo_map_logprobs
#undef fo_map_lse_and_entropy
#undef fo_close_map
#undef fo_class_gradient
#undef fo_named_gradient
#undef fo_smoothed
#undef fo_scale_term
#undef fo_token_total

#endif
