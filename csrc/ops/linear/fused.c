// The order of the fused head's steps. See core/head/job.h.
#include "ops/linear/loop.h"

bool fo_run_head_step(const fo_loop* loop, fo_head_step* step, const fo_head* head) {
  const fo_launch launch = fo_start_job(loop);
  return fo_end_job(loop, step(head, &launch, loop->error));
}

bool fo_run_head_product(const fo_loop* loop, fo_head_step* step, const fo_head* head,
                         fo_matrix left) {
  const fo_linear_callbacks* callbacks = loop->call->callbacks;
  const fo_product_job product = {.left = left};
  return (!callbacks->watch || fo_called_back(loop, callbacks->watch(callbacks, &product))) &&
         fo_run_head_step(loop, step, head);
}

static bool sum_columns(const fo_loop* loop, fo_matrix values, const float* factors,
                        fo_matrix total) {
  return fo_sum_columns(loop, &(fo_column_sum_job){values, total, false, factors});
}

static bool stage_class_weights(const fo_loop* loop) {
  const fo_token_call* tokens = &loop->call->tokens;
  const fo_matrix staged = loop->fused.class_weights;
  if (!tokens->class_weight) return fo_fill(loop, staged, 1);
  const fo_matrix all = fo_matrix_of(tokens->class_weight);
  return fo_copy(loop, fo_columns_of(all, tokens->options.first_class, loop->classes), staged);
}

bool fo_stage_fused_head(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_fused* fused = &loop->fused;
  return fo_copy(loop, fo_matrix_of(call->weight), loop->weight) &&
         fo_copy(loop, fo_matrix_of(call->bias), fused->bias) &&
         (!fused->job.class_weights || stage_class_weights(loop)) &&
         (!fused->job.weight_mass ||
          (sum_columns(loop, loop->weight, fused->job.class_weights, fused->weight_mass_parts) &&
           sum_columns(loop, fused->weight_mass_parts, NULL, fused->weight_mass)));
}

static bool take_later_indices(const fo_loop* loop, const fo_head* head) {
  return loop->picks == 1 || fo_run_head_step(loop, loop->backend->head->take_later_indices, head);
}

// Leaves the tokens' partial states, and if it is `for_gradients` what these need of the logits.
static bool take_states(const fo_loop* loop, fo_head head, bool for_gradients) {
  const fo_head_steps* steps = loop->backend->head;
  fo_head_job* job = &head.job;
  if (!for_gradients) job->exponentials.data = NULL, job->fields[FO_TILE_SCALE_TERM] = NULL;
  return fo_run_head_step(loop, steps->open_rows, &head) &&
         fo_run_head_product(loop, steps->make_exponentials, &head, job->states) &&
         fo_run_head_step(loop, steps->close_rows, &head) && take_later_indices(loop, &head) &&
         (!for_gradients || fo_run_head_step(loop, steps->repeat_exponentials, &head));
}

static bool add_to_weight_sum(const fo_loop* loop, const fo_head* head) {
  const fo_head_job* job = &head->job;
  fo_head_step* step = loop->backend->head->add_to_weight_sum;
  return (!job->shares || sum_columns(loop, job->weighted, job->shares, loop->fused.states_mass)) &&
         (loop->call->of_weight
              ? fo_run_head_product(loop, step, head, fo_transposed(job->exponentials))
              : fo_run_head_step(loop, step, head));
}

bool fo_add_fused_gradients(const fo_loop* loop, const fo_head* head, fo_head_step* finish_rows) {
  const fo_head_steps* steps = loop->backend->head;
  const fo_head_job* job = &head->job;
  return (!loop->call->of_input ||
          fo_run_head_product(loop, steps->make_pulls, head, job->exponentials)) &&
         (!finish_rows || fo_run_head_step(loop, finish_rows, head)) &&
         (!job->weighted.data || add_to_weight_sum(loop, head));
}

// Once the tokens' stats are known.
static bool add_gradients_anew(fo_loop* loop, const fo_head* given) {
  fo_head head = *given;
  const fo_linear_call* call = loop->call;
  const fo_head_steps* steps = loop->backend->head;
  fo_head_job* job = &head.job;
  job->sums = NULL;
  job->is_whole =
      (call->is_backward && call->tokens.entropy) || loop->picks > 1 || fo_smooths_under_cap(loop);
  const bool is_kept = call->kept && job->index == 0 && !job->is_whole && !call->of_scale;
  return fo_run_head_step(loop, steps->open_rows, &head) &&
         (is_kept || fo_run_head_product(loop, steps->make_exponentials, &head, job->states)) &&
         take_later_indices(loop, &head) && fo_add_fused_gradients(loop, &head, steps->finish_rows);
}

// From here on, `head` reads the stats of all ranks.
static bool join_ranks(fo_loop* loop, fo_head* head) {
  const fo_chunk range = {head->job.first_token, head->job.end_token - head->job.first_token};
  return fo_merge_ranks(loop, range, fo_in_chunk(loop->chunk_stats, range)) &&
         fo_describe_merged_tokens(loop, &head->tokens);
}

typedef bool chunk_step(fo_loop* loop, const fo_head* head);

static bool states_alone(fo_loop* loop, const fo_head* head) {
  return take_states(loop, *head, loop->call->kept && head->job.index == 0);
}

static bool states_and_gradients(fo_loop* loop, const fo_head* head) {
  const bool smooths = fo_smooths_under_cap(loop);
  const bool is_made_twice =
      smooths && (loop->call->of_scale || head->job.softcap > FO_LARGEST_SMOOTHED_CAP);
  fo_head known = *head;
  if (!take_states(loop, *head, !is_made_twice) ||
      (loop->call->ranks > 0 && !join_ranks(loop, &known)))
    return false;
  if (is_made_twice) return add_gradients_anew(loop, &known);
  known.job.is_whole = smooths;
  return (!smooths || fo_run_head_step(loop, loop->backend->head->smooth_exponentials, &known)) &&
         fo_add_fused_gradients(loop, &known, loop->backend->head->finish_rows);
}

// The host launches as many chunks as it would take with no token ignored. The spare ones end at
// once.
static bool run_chunks(fo_loop* loop, fo_head* head, chunk_step* step) {
  fo_head_job* job = &head->job;
  for (int64_t first = 0; first < loop->tokens; first += head->plan.range_tokens) {
    job->first_token = (int)first;
    job->end_token = (int)fo_min(first + head->plan.range_tokens, loop->tokens);
    job->is_last_range = job->end_token == loop->tokens;
    if (!fo_run_head_step(loop, loop->backend->head->list_tokens, head)) return false;
    for (job->index = 0; job->index < head->plan.chunks; ++job->index) {
      if (!fo_may_continue(loop) || !step(loop, head)) return false;
    }
  }
  return true;
}

static bool run_passes(fo_loop* loop, fo_head* head) {
  const fo_linear_call* call = loop->call;
  if (!loop->differentiates && !call->of_scale)
    return call->is_backward || run_chunks(loop, head, states_alone);
  if (call->is_backward) return run_chunks(loop, head, add_gradients_anew);
  if (call->ranks == 0 || head->plan.holds_blocks)
    return run_chunks(loop, head, states_and_gradients);
  // A chunk can't hold a block until the others' states come, so E is made twice.
  return run_chunks(loop, head, states_alone) && join_ranks(loop, head) &&
         run_chunks(loop, head, add_gradients_anew);
}

fo_head fo_head_of(const fo_loop* loop) {
  fo_head head = {.job = loop->fused.job, .plan = loop->fused.plan, .input = loop->input};
  head.job.targets = loop->index;
  return head;
}

bool fo_complete_fused_gradients(const fo_loop* loop) {
  return fo_copy(loop, loop->fused.job.weight_sum, fo_matrix_of(loop->call->of_weight)) &&
         fo_copy(loop, loop->bias_sum, fo_matrix_of(loop->call->of_bias));
}

bool fo_run_fused(fo_loop* loop) {
  fo_head head = fo_head_of(loop);
  return fo_describe_all_tokens(loop, &head.tokens) && fo_stage_fused_head(loop) &&
         run_passes(loop, &head) && fo_complete_fused_gradients(loop);
}
