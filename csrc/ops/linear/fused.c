// The route on the fused head: which calls take it, and the order of its steps. See
// core/head/job.h.
#include <float.h>

#include "ops/linear/loop.h"

// A kept E must lie as forward left it.
static int64_t bytes_to_borrow(const fo_loop* loop) {
  const fo_tensor* gradient = loop->call->of_weight;
  if (!gradient || gradient->dtype != FO_BF16 || loop->call->kept) return 0;
  return loop->classes * loop->hidden * fo_itemsize(FO_BF16);
}

static fo_head_demand demand_of(const fo_loop* loop, bool differentiates) {
  return (fo_head_demand){loop->tokens,
                          loop->classes,
                          loop->hidden,
                          differentiates,
                          fo_traits_of(loop->call->tokens.options.form).has_entropy,
                          loop->call->limit,
                          bytes_to_borrow(loop),
                          loop->fused.plan.workers};
}

// One of another dtype is copied anyway.
static bool suits_copy_engine(const fo_tensor* weight) {
  const fo_matrix m = fo_matrix_of(weight);
  const bool is_aligned = ((uintptr_t)m.data | (uintptr_t)m.row_step) % FO_VECTOR_BYTES == 0;
  return m.dtype != FO_BF16 || (fo_has_dense_rows(m) && is_aligned && m.row_step > 0);
}

// Forward and backward must agree, so it asks nothing that only one of them knows.
static bool suits_fused_head(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_token_call* tokens = &call->tokens;
  // Under a cap, smoothing is no longer linear in the weight.
  const bool has_usual_options = !tokens->scale && tokens->scale_number >= FLT_MIN &&
                                 loop->picks == 1 && tokens->options.details == 0 &&
                                 (tokens->options.smoothing == 0 || tokens->options.softcap == 0);
  const fo_head_demand demand = demand_of(loop, true);
  return call->dtype == FO_BF16 && loop->stats_dtype == FO_F32 && call->ranks == 0 &&
         has_usual_options && suits_copy_engine(call->weight) && fo_head_fits(&demand);
}

fo_head_plan fo_plan_fused(const fo_loop* loop, bool differentiates) {
  const fo_head_demand demand = demand_of(loop, differentiates);
  return fo_plan_head(&demand);
}

int64_t fo_kept_bytes(const fo_loop* loop) {
  const int size = fo_itemsize(FO_BF16);
  return (int64_t)fo_plan_fused(loop, true).most_bands * FO_BAND * fo_padded(loop->classes, size) *
         size;
}

bool fo_choose_route(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  if (loop->backend->head && suits_fused_head(loop)) {
    fo_limits limits;
    if (!fo_usable_limits(loop->host, loop->backend, call->input->device.index, &limits,
                          loop->error))
      return false;
    loop->fused.plan.workers = limits.multiprocessors / 2;
    loop->is_fused = limits.runs_head && limits.max_cluster > 1 && loop->fused.plan.workers > 0;
  }
  if (!loop->is_fused) {
    const bool forms = loop->differentiates && !call->is_backward;
    return !forms || fo_is_reduced(call->tokens.options.form) ||
           fo_fail(loop->error, FO_ERROR_ARGUMENT,
                   "this call is malformed: expected a mean or a sum");
  }
  loop->with_every_token = *call;
  loop->with_every_token.rows = NULL;
  loop->call = &loop->with_every_token;
  loop->taken = loop->tokens;
  const int64_t kept_bytes = call->kept ? fo_kept_bytes(loop) : 0;
  return !call->kept || fo_check_bytes(call->kept, kept_bytes, call->input, loop->error);
}

static bool run(const fo_loop* loop, fo_head_step* step, const fo_head* head) {
  const fo_launch launch = fo_start_job(loop);
  return fo_end_job(loop, step(head, &launch, loop->error));
}

static bool multiply(const fo_loop* loop, fo_head_step* step, const fo_head* head, fo_matrix left) {
  const fo_linear_callbacks* callbacks = loop->call->callbacks;
  const fo_product_job product = {.left = left};
  return (!callbacks->watch || fo_called_back(loop, callbacks->watch(callbacks, &product))) &&
         run(loop, step, head);
}

static bool sum_columns(const fo_loop* loop, fo_matrix values, const float* factors,
                        fo_matrix total, bool accumulates) {
  return fo_sum_columns(loop, &(fo_column_sum_job){values, total, accumulates, factors});
}

static bool stage_head(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_fused* fused = &loop->fused;
  if (!fo_copy(loop, fo_matrix_of(call->weight), loop->weight) ||
      !fo_copy(loop, fo_matrix_of(call->bias), fused->bias))
    return false;
  if (!fused->job.class_weights) return true;
  const fo_tensor* given = call->tokens.class_weight;
  return (given ? fo_copy(loop, fo_matrix_of(given), fused->class_weights)
                : fo_fill(loop, fused->class_weights, 1)) &&
         sum_columns(loop, loop->weight, fused->job.class_weights, fused->weight_mass_parts,
                     false) &&
         sum_columns(loop, fused->weight_mass_parts, NULL, fused->weight_mass, false);
}

static bool make_exponentials(const fo_loop* loop, fo_head* head) {
  const fo_linear_call* call = loop->call;
  const fo_head_steps* steps = loop->backend->head;
  fo_head_job* job = &head->job;
  if (!run(loop, steps->open_rows, head)) return false;
  if (call->is_backward) {
    const bool is_kept = call->kept && job->index == 0 && !job->slopes;
    return is_kept || multiply(loop, steps->make_exponentials, head, job->states);
  }
  if (!loop->differentiates && job->index > 0) job->exponentials.data = NULL;
  return multiply(loop, steps->make_exponentials, head, job->states) &&
         run(loop, steps->close_rows, head) &&
         (!job->exponentials.data || run(loop, steps->repeat_exponentials, head));
}

static bool add_to_weight_sum(const fo_loop* loop, const fo_head* head) {
  const fo_head_job* job = &head->job;
  return (!job->shares ||
          sum_columns(loop, job->states, job->shares, loop->fused.states_mass, false)) &&
         multiply(loop, loop->backend->head->add_to_weight_sum, head,
                  fo_transposed(job->exponentials));
}

static bool add_to_bias_sum(const fo_loop* loop, const fo_head* head) {
  const fo_head_job* job = &head->job;
  return sum_columns(loop, job->exponentials, job->factors, loop->bias_sum, job->index > 0) &&
         (!job->shares || run(loop, loop->backend->head->share_bias, head));
}

static bool add_gradients(const fo_loop* loop, const fo_head* head) {
  const fo_linear_call* call = loop->call;
  const fo_head_steps* steps = loop->backend->head;
  return (!call->of_input || multiply(loop, steps->make_pulls, head, head->job.exponentials)) &&
         run(loop, steps->finish_rows, head) &&
         (!call->of_weight || add_to_weight_sum(loop, head)) &&
         (!call->of_bias || add_to_bias_sum(loop, head));
}

// The host launches as many chunks as it would take with no token ignored. The spare ones end at
// once.
bool fo_run_fused(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_linear_callbacks* callbacks = call->callbacks;
  if (call->is_backward && !loop->differentiates) return true;
  fo_head head = {.job = loop->fused.job, .plan = loop->fused.plan, .input = loop->input};
  if (!fo_describe_all_tokens(loop, &head.tokens) || !stage_head(loop) ||
      !run(loop, loop->backend->head->list_tokens, &head))
    return false;
  for (; head.job.index < head.plan.chunks; ++head.job.index) {
    if (!fo_called_back(loop, callbacks->may_continue(callbacks)) ||
        !make_exponentials(loop, &head) || (loop->differentiates && !add_gradients(loop, &head))) {
      return false;
    }
  }
  return fo_copy(loop, head.job.weight_sum, fo_matrix_of(call->of_weight)) &&
         fo_copy(loop, loop->bias_sum, fo_matrix_of(call->of_bias));
}
