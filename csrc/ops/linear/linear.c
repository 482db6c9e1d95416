// The loop over chunks, and the order of a call's steps.
#include <math.h>

#include "ops/checks.h"
#include "ops/linear/loop.h"

static bool run_chunks(fo_loop* loop, fo_loss_step* loss, bool differentiates) {
  for (fo_chunk chunk = {0, 0}; chunk.start < loop->taken; chunk.start += chunk.count) {
    chunk.count = fo_chunk_end(&loop->chunks, chunk.start) - chunk.start;
    fo_matrix hidden;
    if (!fo_may_continue(loop) || !fo_stage_hidden(loop, chunk, &hidden) ||
        !fo_make_logits(loop, hidden) || !loss(loop, chunk) ||
        (differentiates && !fo_add_gradients(loop, chunk, hidden))) {
      return false;
    }
  }
  return true;
}

static bool take_states_and_gradient_of_all_ranks(fo_loop* loop, fo_chunk chunk) {
  return fo_take_states(loop, chunk) && fo_take_gradient_of_all_ranks(loop, chunk);
}

static bool run_forward_chunks(fo_loop* loop) {
  const bool products = loop->differentiates;
  if (!loop->forms) return run_chunks(loop, fo_take_states, false);
  if (!fo_finishes_chunks(loop)) return run_chunks(loop, fo_take_states_and_gradient, products);
  if (loop->call->ranks == 0 || loop->chunks.blocks)
    return run_chunks(loop, take_states_and_gradient_of_all_ranks, products);
  // A chunk can't hold a block until the others' states come, so the logits are made twice.
  return run_chunks(loop, fo_take_states, false) && fo_share_states(loop, loop->taken) &&
         run_chunks(loop, fo_take_gradient_of_all_ranks, products);
}

static bool is_short_of_workspace(const fo_loop* loop) {
  return loop->call->limit < loop->chunks.bytes_a_token;
}

static bool run_backward_chunks(fo_loop* loop) {
  return run_chunks(loop, fo_take_gradient, loop->differentiates);
}

static bool run_products(fo_loop* loop) {
  if (loop->is_fused) return fo_run_fused(loop);
  return fo_stage_head(loop) && fo_start_gradients(loop) &&
         (loop->call->is_backward ? run_backward_chunks : run_forward_chunks)(loop) &&
         fo_complete_head_gradients(loop);
}

static bool run_forward(fo_loop* loop) {
  if (!fo_stage_token_values(loop) || !fo_start_states(loop) ||
      (loop->forms &&
       !fo_choose_gain(loop, loop->call->tokens.class_weight, loop->call->tokens.scale_number))) {
    return false;
  }
  // A rank that can't run a chunk must not leave the others waiting.
  const bool has_states = is_short_of_workspace(loop) ? fo_fill(loop, loop->partial, NAN) &&
                                                            fo_fill(loop, loop->input_sum, NAN) &&
                                                            fo_fill(loop, loop->scale_sums, NAN)
                                                      : run_products(loop);
  return has_states && fo_share_states(loop, loop->taken) && fo_finish_results(loop) &&
         fo_complete_token_gradients(loop);
}

static bool run_backward(fo_loop* loop) {
  return fo_stage_token_values(loop) && run_products(loop) && fo_complete_token_gradients(loop);
}

static bool open_loop(fo_loop* loop, int64_t* bytes) {
  const fo_linear_call* call = loop->call;
  loop->backend = fo_find_backend(loop->host, call->input->device, loop->error);
  if (!loop->backend ||
      !fo_require(!call->is_backward || call->tokens.stats, "the stats", loop->error) ||
      !fo_check_linear_call(loop) || !fo_choose_route(loop))
    return false;
  *bytes = fo_lay_out(loop);
  return call->ranks > 0 || fo_check_limit(loop);
}

bool fo_linear_workspace(const fo_linear_call* call, fo_linear_needs* needs, fo_host* host,
                         fo_error* error) {
  static const fo_tensor no_memory;
  fo_loop loop = {.call = call, .workspace = &no_memory, .host = host, .error = error};
  if (!open_loop(&loop, &needs->bytes)) return false;
  needs->least_limit = loop.chunks.bytes_a_token;
  needs->is_fused = loop.is_fused;
  needs->kept_bytes = fo_kept_bytes(&loop);
  return true;
}

bool fo_has_fused_head(const fo_linear_call* call, int64_t tokens, bool* is_fused, fo_host* host,
                       fo_error* error) {
  const fo_tensor* weight = call->weight;
  *is_fused = false;
  if (weight->ndim != 2) return true;
  fo_loop loop = {.call = call,
                  .backend = fo_find_backend(host, weight->device, error),
                  .host = host,
                  .error = error,
                  .tokens = tokens,
                  .classes = weight->shape[0],
                  .hidden = weight->shape[1],
                  .picks = 1,
                  .stats_dtype = FO_F32};
  if (!loop.backend || !fo_choose_route(&loop)) return false;
  *is_fused = loop.is_fused;
  return true;
}

bool fo_linear_run(const fo_linear_call* call, const fo_tensor* workspace, fo_host* host,
                   fo_error* error) {
  fo_loop loop = {.call = call, .workspace = workspace, .host = host, .error = error};
  int64_t bytes = 0;
  return open_loop(&loop, &bytes) && fo_check_work_ahead(&loop) &&
         fo_check_bytes(workspace, bytes, call->input, error) &&
         (call->is_backward ? run_backward : run_forward)(&loop);
}

bool fo_linear_rescale(const fo_tensor* gradient, const fo_tensor* factor, const fo_tensor* result,
                       fo_host* host, fo_error* error) {
  const fo_linear_call call = {.input = gradient};
  const fo_loop loop = {.call = &call,
                        .backend = fo_find_backend(host, gradient->device, error),
                        .host = host,
                        .error = error};
  return loop.backend && fo_check_contiguous(gradient, gradient, error) &&
         fo_check_contiguous(result, gradient, error) &&
         fo_check_operand(factor, gradient, FO_FLOATS, error) &&
         fo_check_shape(factor, NULL, 0, error) &&
         fo_scale_by(&loop, fo_matrix_of(factor), fo_matrix_of(gradient), fo_matrix_of(result));
}
