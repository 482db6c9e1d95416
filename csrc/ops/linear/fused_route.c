// Which calls take the fused head, and what they ask of its planner.
#include "ops/linear/loop.h"

bool fo_smooths_under_cap(const fo_loop* loop) {
  const fo_token_options* options = &loop->call->tokens.options;
  return options->smoothing != 0 && options->softcap != 0;
}

bool fo_wants_tile_field(const fo_loop* loop, int field) {
  const fo_linear_call* call = loop->call;
  const fo_token_options* options = &call->tokens.options;
  const bool in_forward[FO_TILE_FIELDS] = {
      [FO_TILE_MOMENT] =
          fo_traits_of(options->form).has_entropy || options->details & FO_ENTROPY_DETAIL,
      [FO_TILE_SQUARES] = options->details & FO_LOG_SUM_SQ_PROBS,
      [FO_TILE_BEST_CLASS] = options->details & FO_ARGMAX,
      [FO_TILE_TOTAL] = options->details & FO_MEAN_LOGIT,
      [FO_TILE_WEIGHTED_TOTAL] = fo_smooths_under_cap(loop)};
  return !call->is_backward && in_forward[field];
}

fo_head_demand fo_demand_of(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  fo_head_demand demand = {
      .tokens = loop->tokens,
      .classes = loop->classes,
      .hidden = loop->hidden,
      .picks = loop->picks,
      .has_scale_terms = call->of_scale != NULL,
      .differentiates = loop->differentiates || call->kept,
      .weighted_columns = (call->of_weight || call->of_bias ? loop->hidden : 0) +
                          (call->of_bias ? FO_FACTOR_COLUMNS : 0),
      .limit = call->limit,
      .block_tokens = loop->forms && fo_exchanges_blocks(call) ? call->block_tokens : 0,
      .kept_bytes = call->kept && call->kept->ndim == 1 ? call->kept->shape[0] : 0,
      .workers = loop->fused.plan.workers};
  for (int field = 0; field < FO_TILE_SCALE_TERM; ++field)
    demand.tile_fields += fo_wants_tile_field(loop, field);
  return demand;
}

// One of another dtype is copied anyway.
static bool suits_copy_engine(const fo_tensor* weight) {
  const fo_matrix m = fo_matrix_of(weight);
  const bool is_aligned = ((uintptr_t)m.data | (uintptr_t)m.row_step) % FO_VECTOR_BYTES == 0;
  return m.dtype != FO_BF16 || (fo_has_dense_rows(m) && is_aligned && m.row_step > 0);
}

bool fo_has_fused_operands(const fo_loop* loop) {
  return loop->backend->head && loop->call->dtype == FO_BF16 && loop->stats_dtype == FO_F32 &&
         suits_copy_engine(loop->call->weight);
}

bool fo_count_workers(const fo_loop* loop, int* workers) {
  fo_limits limits;
  if (!fo_usable_limits(loop->host, loop->backend, loop->call->weight->device.index, &limits,
                        loop->error))
    return false;
  *workers = limits.runs_head && limits.max_cluster > 1 ? limits.multiprocessors / 2 : 0;
  return true;
}

// Forward and backward must agree, so it asks nothing that only one of them knows.
static bool suits_fused_head(const fo_loop* loop) {
  const fo_head_demand demand = fo_demand_of(loop);
  return fo_has_fused_operands(loop) && fo_head_fits(&demand);
}

// Forward's E must serve backward as it is, against the same shifts.
static bool can_work_ahead(const fo_loop* loop) {
  return loop->is_fused && loop->call->ranks == 0 && loop->picks == 1 &&
         !fo_smooths_under_cap(loop);
}

int64_t fo_kept_bytes(const fo_loop* loop) {
  if (!can_work_ahead(loop) || fo_is_reduced(loop->call->tokens.options.form)) return 0;
  fo_head_demand demand = fo_demand_of(loop);
  demand.differentiates = true;
  demand.weighted_columns = loop->hidden + FO_FACTOR_COLUMNS;
  return fo_exponentials_bytes(loop->classes, fo_plan_head(&demand).most_bands);
}

bool fo_check_work_ahead(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const bool works_ahead = call->kept || (loop->forms && !fo_is_reduced(call->tokens.options.form));
  return !works_ahead || can_work_ahead(loop) ||
         fo_fail(loop->error, FO_ERROR_ARGUMENT,
                 "this call is malformed: expected a mean or a sum");
}

bool fo_choose_route(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  if (suits_fused_head(loop) && !fo_count_workers(loop, &loop->fused.plan.workers)) return false;
  loop->is_fused = loop->fused.plan.workers > 0;
  if (!loop->is_fused) return true;
  loop->with_every_token = *call;
  loop->with_every_token.rows = NULL;
  loop->call = &loop->with_every_token;
  loop->taken = loop->tokens;
  loop->blocks.ends = NULL;
  const fo_head_demand demand = fo_demand_of(loop);
  loop->fused.plan = fo_plan_head(&demand);
  const int64_t kept_bytes = fo_exponentials_bytes(loop->classes, loop->fused.plan.most_bands);
  return !call->kept || fo_check_bytes(call->kept, kept_bytes, call->input, loop->error);
}
