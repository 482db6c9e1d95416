// Where each array of the fused route lies.
#include "ops/linear/arena.h"
#include "plan/tuning.h"

static void* reserve_items(fo_arena* a, int64_t count, size_t size) {
  return fo_reserve(a, count, (int64_t)size, FO_BOOL).data;
}

// One row of floats for each class, with room for the last tile to read past them.
static fo_matrix reserve_for_classes(fo_arena* a, const fo_loop* loop) {
  return fo_reserve_pitched(a, 1, loop->classes, loop->classes + FO_BAND, FO_F32);
}

static void lay_out_chunk(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_head_plan* plan = &loop->fused.plan;
  fo_head_job* job = &loop->fused.job;
  const int64_t rows = (int64_t)plan->most_bands * FO_BAND;
  fo_arena apart = {plan->borrows ? call->of_weight : call->kept, 0};
  if (call->kept || loop->differentiates) {
    job->exponentials =
        fo_reserve_padded(plan->borrows || call->kept ? &apart : a, rows, loop->classes, FO_BF16);
  }
  job->states = fo_reserve_padded(a, rows, loop->hidden, FO_BF16);
  job->rows = reserve_items(a, rows, sizeof *job->rows);
  job->logits = reserve_items(a, rows, sizeof *job->logits);
  if (call->of_weight || call->of_bias) job->factors = reserve_items(a, rows, sizeof(float));

  // The sums are merged before the pulls are made, so both have one place.
  fo_arena same = *a;
  if (call->of_input)
    job->pulls = fo_reserve(&same, (int64_t)plan->pull_bands * FO_BAND, loop->hidden, FO_F32);
  if (!call->is_backward) {
    const int64_t sums = rows * fo_ceil_div(loop->classes, FO_LOGITS_WIDTH);
    job->sums = reserve_items(a, sums, sizeof *job->sums);
    if (fo_traits_of(call->tokens.options.form).has_entropy)
      job->moments = reserve_items(a, sums, sizeof(float));
  }
  a->used = fo_max(a->used, same.used);
}

static void lay_out_smoothing(fo_arena* a, fo_loop* loop) {
  fo_fused* fused = &loop->fused;
  fused->class_weights = reserve_for_classes(a, loop);
  fused->weight_mass_parts =
      fo_reserve(a, fo_ceil_div(loop->classes, FO_HEAD_MASS_CLASSES), loop->hidden, FO_F32);
  fused->weight_mass = fo_reserve(a, 1, loop->hidden, FO_F32);
  fused->states_mass = fo_reserve(a, 1, loop->hidden, FO_F32);
  fused->job.class_weights = (float*)fused->class_weights.data;
  fused->job.weight_mass = (float*)fused->weight_mass.data;
  fused->job.states_mass = (float*)fused->states_mass.data;
  if (loop->call->of_weight || loop->call->of_bias)
    fused->job.shares = reserve_items(a, fused->job.states.rows, sizeof(float));
}

static void lay_out_sums(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  fo_head_job* job = &loop->fused.job;
  job->of_input = loop->input_sum = fo_matrix_of(call->of_input);
  if (call->of_weight) {
    const bool in_bf16 = call->of_weight->dtype == FO_BF16 && !loop->fused.plan.sums_in_fp32;
    job->weight_sum = fo_sum_for(a, call->of_weight, in_bf16 ? FO_BF16 : FO_F32);
  }
  if (call->of_bias) loop->bias_sum = fo_sum_for(a, call->of_bias, FO_F32);
  job->bias_sum = (float*)loop->bias_sum.data;
}

void fo_lay_out_fused(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  fo_fused* fused = &loop->fused;
  fused->plan = fo_plan_fused(loop, loop->differentiates || call->kept);
  loop->weight = fo_matrix_of(call->weight);
  if (loop->weight.dtype != FO_BF16)
    loop->weight = fo_reserve(a, loop->classes, loop->hidden, FO_BF16);
  if (call->bias) fused->bias = reserve_for_classes(a, loop);
  fused->job = (fo_head_job){.classes = (int)loop->classes,
                             .hidden = (int)loop->hidden,
                             .most_bands = fused->plan.most_bands,
                             .scale = (float)call->tokens.scale_number,
                             .softcap = (float)call->tokens.options.softcap,
                             .slopes = call->is_backward && call->tokens.entropy,
                             .weight = loop->weight,
                             .bias = (float*)fused->bias.data};
  fused->job.status = reserve_items(a, 1, sizeof(fo_head_status));
  fused->job.order = reserve_items(a, loop->tokens, sizeof(int32_t));
  lay_out_chunk(a, loop);
  if (call->tokens.options.smoothing != 0) lay_out_smoothing(a, loop);
  lay_out_sums(a, loop);
}
