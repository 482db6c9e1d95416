// Where each array of the fused route lies.
#include "ops/linear/arena.h"
#include "plan/tuning.h"

static void* reserve_items(fo_arena* a, int64_t count, size_t size) {
  return fo_reserve(a, count, (int64_t)size, FO_BOOL).data;
}

// One row of floats, with room for the last tile to read past them.
static fo_matrix reserve_past_last_tile(fo_arena* a, int64_t count) {
  return fo_reserve_pitched(a, 1, count, count + FO_BAND, FO_F32);
}

static void lay_out_rows(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  fo_head_job* job = &loop->fused.job;
  const int64_t rows = (int64_t)job->most_bands * FO_BAND;
  fo_arena apart = {call->kept, 0};
  if (call->kept || loop->differentiates)
    job->exponentials = fo_reserve(call->kept ? &apart : a,
                                   rows * fo_ceil_div(loop->classes, FO_STEP), FO_STEP, FO_BF16);
  const int64_t end = loop->hidden + (call->of_bias ? FO_FACTOR_COLUMNS : 0);
  const fo_matrix states = fo_reserve_padded(a, rows, end, FO_BF16);
  job->states = fo_columns_of(states, 0, loop->hidden);
  const int64_t first = call->of_weight ? 0 : loop->hidden;
  if (first < end) job->weighted = fo_columns_of(states, first, end - first);
  job->rows = reserve_items(a, rows, sizeof *job->rows);
  job->maps = reserve_items(a, rows, sizeof *job->maps);
  job->logits = reserve_items(a, rows, sizeof *job->logits);
}

static void lay_out_tiles(fo_arena* a, fo_loop* loop) {
  fo_head_job* job = &loop->fused.job;
  const int64_t count = job->states.rows * fo_ceil_div(loop->classes, FO_LOGITS_WIDTH);
  if (loop->call->of_scale)
    job->fields[FO_TILE_SCALE_TERM] = reserve_items(a, count, sizeof(float));
  // The rest are merged before the pulls are made, so both have one place.
  fo_arena same = *a;
  const int64_t pulls = (int64_t)loop->fused.plan.pull_bands * FO_BAND;
  if (loop->call->of_input) job->pulls = fo_reserve(&same, pulls, loop->hidden, FO_F32);
  if (!loop->call->is_backward) job->sums = reserve_items(a, count, sizeof *job->sums);
  for (int field = 0; field < FO_TILE_SCALE_TERM; ++field) {
    if (fo_wants_tile_field(loop, field))
      job->fields[field] = reserve_items(a, count, sizeof(float));
  }
  a->used = fo_max(a->used, same.used);
}

static void lay_out_smoothing(fo_arena* a, fo_loop* loop) {
  fo_fused* fused = &loop->fused;
  fo_head_job* job = &fused->job;
  fused->class_weights = reserve_past_last_tile(a, loop->classes);
  job->class_weights = (float*)fused->class_weights.data;
  if (fo_smooths_under_cap(loop)) return;
  fused->weight_mass_parts =
      fo_reserve(a, fo_ceil_div(loop->classes, FO_HEAD_MASS_CLASSES), loop->hidden, FO_F32);
  fused->weight_mass = fo_reserve(a, 1, loop->hidden, FO_F32);
  job->weight_mass = (float*)fused->weight_mass.data;
  if (!job->weighted.owner) return;
  fused->states_mass = reserve_past_last_tile(a, job->weighted.columns);
  job->states_mass = (float*)fused->states_mass.data;
  job->shares = reserve_items(a, job->states.rows, sizeof(float));
}

static void lay_out_weight_sum(fo_arena* a, fo_loop* loop) {
  const fo_tensor* gradient = loop->call->of_weight;
  const fo_head_plan* plan = &loop->fused.plan;
  fo_head_job* job = &loop->fused.job;
  const bool in_place = gradient->dtype == FO_BF16 && plan->summing != FO_SUM_IN_FP32;
  job->weight_sum = fo_sum_for(a, gradient, in_place ? FO_BF16 : FO_F32);
  if (in_place && plan->summing == FO_SUM_RUNNING)
    job->exponents = reserve_items(a, loop->classes, fo_ceil_div(loop->hidden, plan->weight_width));
}

void fo_lay_out_fused(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_token_call* tokens = &call->tokens;
  fo_fused* fused = &loop->fused;
  loop->weight = fo_matrix_of(call->weight);
  if (loop->weight.dtype != FO_BF16)
    loop->weight = fo_reserve(a, loop->classes, loop->hidden, FO_BF16);
  if (call->bias) fused->bias = reserve_past_last_tile(a, loop->classes);
  if (call->of_bias) loop->bias_sum = fo_sum_for(a, call->of_bias, FO_F32);
  fused->job = (fo_head_job){
      .classes = (int)loop->classes,
      .hidden = (int)loop->hidden,
      .most_bands = fused->plan.most_bands,
      .ignore_index = tokens->options.ignore_index,
      .ignores = fo_ignores(&tokens->options),
      .is_shard = call->ranks > 0,
      .has_scales = tokens->scale != NULL,
      .scale = (float)tokens->scale_number,
      .softcap = (float)tokens->options.softcap,
      .inverse_softcap = (float)(tokens->options.softcap != 0 ? 1 / tokens->options.softcap : 0),
      .weight = loop->weight,
      .bias = (float*)fused->bias.data,
      .of_input = loop->input_sum,
      .bias_sum = (float*)loop->bias_sum.data};
  fused->job.status = reserve_items(a, 1, sizeof(fo_head_status));
  fused->job.progress = reserve_items(a, fused->plan.workers, sizeof(int32_t));
  fused->job.order = reserve_items(a, fused->plan.range_tokens, sizeof(int32_t));
  lay_out_rows(a, loop);
  lay_out_tiles(a, loop);
  if (tokens->options.smoothing != 0) lay_out_smoothing(a, loop);
  if (call->of_weight) lay_out_weight_sum(a, loop);
}
