// Where each matrix of a call lies. The size query and the run both go through here.
#include "ops/linear/arena.h"

static const fo_matrix NONE;

// The nearest that a product can write.
static fo_dtype written_dtype(const fo_linear_call* call, fo_dtype wanted) {
  return wanted == call->dtype || call->dtype == FO_F64 ? call->dtype : FO_F32;
}

// What ranks add up is rounded to 16 bits only after that.
static fo_dtype input_sum_dtype(const fo_linear_call* call) {
  const fo_dtype own = call->of_input->dtype;
  return call->ranks > 0 && fo_itemsize(own) == 2 ? FO_F32 : own;
}

static fo_dtype logits_dtype(const fo_linear_call* call) {
  return call->unrounded ? written_dtype(call, FO_F32) : call->dtype;
}

fo_chunk_job fo_chunk_job_of(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const bool converts =
      call->of_input && written_dtype(call, input_sum_dtype(call)) != input_sum_dtype(call);
  const bool widens = logits_dtype(call) != call->dtype;
  return (fo_chunk_job){
      .tokens = loop->taken,
      .classes = loop->classes,
      .hidden = loop->hidden,
      .itemsize = fo_itemsize(call->dtype),
      // With several indices, the kernel reads some logits after their gradients are written.
      .keeps_logits = loop->differentiates && (loop->picks > 1 || widens),
      .widens_logits = widens,
      .stages_input_gradient = converts || (call->of_input && call->rows),
      .limit = call->limit,
      .blocks = fo_exchanges_blocks(call) && loop->forms ? &loop->blocks : NULL};
}

static void lay_out_chunk(fo_arena* a, fo_loop* loop) {
  const fo_chunk_job job = fo_chunk_job_of(loop);
  const fo_linear_call* call = loop->call;
  const int64_t size = loop->chunks.size;
  if (call->rows || loop->input.inner_dims > 0 || !fo_is_dense(loop->input.matrix) ||
      call->input->dtype != call->dtype || fo_zeroes_ignored(loop)) {
    loop->staged_hidden = fo_reserve_padded(a, size, loop->hidden, call->dtype);
  }
  const int64_t pitch = fo_padded(loop->classes, job.itemsize);
  loop->logits = loop->gradient =
      fo_reserve_pitched(a, size, loop->classes, pitch, logits_dtype(call));
  if (job.keeps_logits) loop->gradient = fo_reserve_padded(a, size, loop->classes, call->dtype);
  if (job.stages_input_gradient) {
    const fo_dtype dtype = written_dtype(call, input_sum_dtype(call));
    loop->staged_input_gradient = fo_reserve(a, size, loop->hidden, dtype);
  }
  if (loop->backend->run_product && !loop->product_scratch.owner) {
    loop->product_scratch = fo_reserve(a, 1, loop->chunks.product_bytes, FO_BOOL);
  }
}

static void lay_out_sums(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  if (call->of_weight) {
    const fo_dtype dtype = written_dtype(call, call->of_weight->dtype);
    loop->weight_sum =
        fo_sum_for(a, call->of_weight, fo_sums_in_place(&loop->chunks, dtype) ? dtype : FO_F32);
  }
  if (call->of_bias) loop->bias_sum = fo_sum_for(a, call->of_bias, written_dtype(call, FO_F32));
}

static fo_piece piece_of(const fo_loop* loop, int64_t first, int64_t count) {
  return (fo_piece){first, fo_rows_of(loop->weight, first, count),
                    fo_columns_of(loop->bias, first, count),
                    fo_rows_of(loop->weight_sum, first, count)};
}

static void lay_out_head(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const int itemsize = fo_itemsize(call->dtype);
  const int64_t classes = loop->classes;
  const bool on_gpu = loop->backend->run_product != NULL;
  const bool takes_any = call->takes_any_weight && !on_gpu;
  const int64_t aligned = fo_main_classes(loop);

  const fo_matrix weight = loop->weight = fo_matrix_of(call->weight);
  if (!takes_any && (weight.dtype != call->dtype || !fo_is_dense(weight))) {
    // In the order that it has, for the copy's sake.
    loop->weight = fo_has_dense_rows(weight) || !fo_is_dense(weight)
                       ? fo_reserve(a, classes, loop->hidden, call->dtype)
                       : fo_transposed(fo_reserve(a, loop->hidden, classes, call->dtype));
  }
  const fo_matrix bias = loop->bias = fo_matrix_of(call->bias);
  if (call->bias && !takes_any &&
      (bias.dtype != logits_dtype(call) || !fo_has_dense_rows(bias) || aligned < classes ||
       (on_gpu && (uintptr_t)bias.data % FO_ARENA_ALIGNMENT != 0))) {
    loop->bias =
        fo_reserve_pitched(a, 1, classes, fo_padded(classes, itemsize), logits_dtype(call));
  }

  loop->main = piece_of(loop, 0, aligned);
  if (aligned == classes) return;
  const int64_t count = fo_padded(classes, itemsize) - aligned;
  loop->last = (fo_piece){aligned, fo_reserve(a, count, loop->hidden, call->dtype),
                          fo_columns_of(loop->bias, aligned, count), NONE};
  if (call->of_weight) {
    loop->last.weight_sum = fo_reserve(a, count, loop->hidden, loop->weight_sum.dtype);
  }
}

static fo_matrix token_values(fo_arena* a, const fo_loop* loop, const fo_tensor* tensor) {
  if (!tensor) return NONE;
  const fo_nested_matrix own = fo_nested(tensor, 0, loop->token_dims);
  if (own.inner_dims == 0 && !loop->call->rows) return own.matrix;
  return fo_reserve(a, loop->taken, own.matrix.columns, tensor->dtype);
}

static void lay_out_backward(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_token_call* tokens = &call->tokens;
  const fo_nested_matrix stats = fo_nested(tokens->stats, 1, loop->token_dims);
  loop->stats = stats.matrix;
  if (call->rows || stats.inner_dims > 0 || !fo_has_dense_rows(fo_transposed(stats.matrix))) {
    loop->stats = fo_reserve_fields(a, loop->taken, stats.matrix.columns, stats.matrix.dtype);
  }
  if (!fo_is_reduced(tokens->options.form)) loop->picked = token_values(a, loop, tokens->picked);
  loop->lse = token_values(a, loop, tokens->lse);
  loop->entropy = token_values(a, loop, tokens->entropy);
}

static void lay_out_forward(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_dtype dtype = loop->stats_dtype;
  const int64_t fields = loop->fields;
  loop->partial = fo_reserve_fields(a, loop->taken, fields, dtype);
  loop->own_states = call->rows ? fo_reserve_fields(a, loop->tokens, fields, dtype) : loop->partial;
  loop->states = loop->own_states;
  if (call->ranks > 0)
    loop->states = fo_reserve_fields(a, loop->tokens, call->ranks * fields, dtype);
  if (!loop->forms) return;
  loop->gain = fo_reserve(a, 1, FO_GAIN_NUMBERS, dtype);
  if (!fo_finishes_chunks(loop)) return;
  const int64_t size = loop->is_fused ? loop->tokens : loop->chunks.size;
  if (call->rows) loop->chunk_states = fo_reserve_fields(a, size, loop->states.columns, dtype);
  loop->chunk_stats = fo_reserve_fields(a, size, fo_stats_fields(&call->tokens), dtype);
  loop->chunk_losses = fo_reserve(a, size, 1, dtype);
}

void fo_lay_out_products(fo_arena* a, fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  loop->input = fo_nested(call->input, 0, loop->token_dims);
  loop->rows = fo_transposed(fo_matrix_of(call->rows));
  if (call->of_input) loop->input_sum = fo_sum_for(a, call->of_input, input_sum_dtype(call));
  if (loop->is_fused) {
    fo_lay_out_fused(a, loop);
  } else {
    lay_out_chunk(a, loop);
    lay_out_sums(a, loop);
    lay_out_head(a, loop);
  }
}

int64_t fo_lay_out(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  fo_arena a = {loop->workspace, 0};
  const fo_chunk_job job = fo_chunk_job_of(loop);
  if (!loop->is_fused) loop->chunks = fo_plan_chunks(&job);
  fo_lay_out_products(&a, loop);
  loop->index = token_values(&a, loop, call->tokens.index);
  loop->scale = token_values(&a, loop, call->tokens.scale);
  loop->token_weight = token_values(&a, loop, call->tokens.token_weight);
  if (call->of_scale) loop->scale_sums = fo_reserve(&a, loop->taken, 1, loop->stats_dtype);
  (call->is_backward ? lay_out_backward : lay_out_forward)(&a, loop);
  return a.used;
}
