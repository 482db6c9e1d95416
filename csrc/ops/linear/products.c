// A chunk's logits from its hidden states, and the operands' gradients from that of the logits.
#include "ops/linear/loop.h"

static bool multiply_on_gpu(const fo_loop* loop, const fo_product_job* whole) {
  const int64_t depth = whole->left.columns;
  const int64_t step = fo_product_depth(depth, whole->left.dtype, whole->tf32);
  fo_product_job job = *whole;
  bool ran = true;
  const fo_launch launch = fo_start_job(loop);
  for (int64_t first = 0; ran && first < depth; first += step) {
    job.left = fo_columns_of(whole->left, first, fo_min(step, depth - first));
    job.right = fo_rows_of(whole->right, first, job.left.columns);
    ran = loop->backend->run_product(&job, &launch, loop->error);
    job.bias = fo_matrix_of(NULL);
    job.accumulates = true;
  }
  return fo_end_job(loop, ran);
}

static bool multiply(const fo_loop* loop, fo_product_job job) {
  const fo_linear_callbacks* callbacks = loop->call->callbacks;
  job.tf32 = loop->call->tf32;
  job.workspace = loop->product_scratch.data;
  job.workspace_bytes = (size_t)loop->chunks.product_bytes;
  if (callbacks->watch && !fo_called_back(loop, callbacks->watch(callbacks, &job))) return false;
  if (job.result.rows == 0 || job.result.columns == 0) return true;
  if (job.left.columns == 0) {  // a sum of no terms
    if (!job.bias.owner) return job.accumulates || fo_fill(loop, job.result, 0);
    job.bias.rows = job.result.rows;
    job.bias.row_step = 0;
    return fo_copy(loop, job.bias, job.result);
  }
  if (loop->backend->run_product) return multiply_on_gpu(loop, &job);
  return fo_called_back(loop, callbacks->multiply(callbacks, &job));
}

static fo_matrix columns_for(const fo_piece* piece, fo_matrix logits, int64_t tokens) {
  return fo_columns_of(fo_rows_of(logits, 0, tokens), piece->first, piece->weight.rows);
}

static bool make_logits_of(const fo_loop* loop, const fo_piece* piece, fo_matrix hidden) {
  return !piece->weight.owner ||
         multiply(loop, (fo_product_job){.left = hidden,
                                         .right = fo_transposed(piece->weight),
                                         .bias = piece->bias,
                                         .result = columns_for(piece, loop->logits, hidden.rows)});
}

bool fo_make_logits(const fo_loop* loop, fo_matrix hidden) {
  return make_logits_of(loop, &loop->last, hidden) && make_logits_of(loop, &loop->main, hidden);
}

static bool to_hidden(const fo_loop* loop, const fo_piece* piece, fo_matrix result,
                      bool accumulates) {
  return multiply(loop, (fo_product_job){.left = columns_for(piece, loop->gradient, result.rows),
                                         .right = piece->weight,
                                         .result = result,
                                         .accumulates = accumulates});
}

static bool write_input_gradient(const fo_loop* loop, fo_chunk chunk) {
  const fo_matrix place = fo_in_chunk(loop->input_sum, chunk);
  const fo_matrix staged = loop->staged_input_gradient;
  const fo_matrix result = staged.owner ? fo_for_chunk(staged, chunk) : place;
  // The last classes come first, so that there is one rounding that matters.
  const bool has_last = loop->last.weight.owner != NULL;
  if ((has_last && !to_hidden(loop, &loop->last, result, false)) ||
      !to_hidden(loop, &loop->main, result, has_last)) {
    return false;
  }
  if (!loop->call->rows) return fo_copy(loop, result, place);
  return fo_scatter(loop, result, fo_in_chunk(loop->rows, chunk), loop->input_sum);
}

static bool add_weight_gradient(const fo_loop* loop, const fo_piece* piece, fo_chunk chunk,
                                fo_matrix hidden) {
  return !piece->weight_sum.owner ||
         multiply(loop, (fo_product_job){
                            .left = fo_transposed(columns_for(piece, loop->gradient, chunk.count)),
                            .right = hidden,
                            .result = piece->weight_sum,
                            .accumulates = chunk.start > 0});
}

static bool add_bias_gradient(const fo_loop* loop, fo_chunk chunk) {
  if (!loop->bias_sum.owner || loop->classes == 0) return true;
  const fo_column_sum_job job = {fo_for_chunk(loop->gradient, chunk), loop->bias_sum,
                                 chunk.start > 0, NULL};
  return fo_sum_columns(loop, &job);
}

bool fo_start_gradients(const fo_loop* loop) {
  return !loop->call->rows || fo_fill(loop, loop->input_sum, 0);
}

bool fo_add_gradients(const fo_loop* loop, fo_chunk chunk, fo_matrix hidden) {
  return (!loop->input_sum.owner || write_input_gradient(loop, chunk)) &&
         add_weight_gradient(loop, &loop->last, chunk, hidden) &&
         add_weight_gradient(loop, &loop->main, chunk, hidden) && add_bias_gradient(loop, chunk);
}

static bool complete_weight_gradient(const fo_loop* loop, const fo_piece* piece) {
  if (!piece->weight_sum.owner) return true;
  const int64_t count = fo_min(piece->weight.rows, loop->classes - piece->first);
  return fo_copy(loop, fo_rows_of(piece->weight_sum, 0, count),
                 fo_rows_of(fo_matrix_of(loop->call->of_weight), piece->first, count));
}

bool fo_complete_head_gradients(const fo_loop* loop) {
  const fo_matrix of_bias = fo_matrix_of(loop->call->of_bias);
  if (loop->chunks.count == 0) {
    return fo_fill(loop, fo_matrix_of(loop->call->of_weight), 0) && fo_fill(loop, of_bias, 0);
  }
  return complete_weight_gradient(loop, &loop->main) &&
         complete_weight_gradient(loop, &loop->last) && fo_copy(loop, loop->bias_sum, of_bias);
}
