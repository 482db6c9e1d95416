// Brings into the workspace what a product or a kernel can't take as it lies.
#include "ops/linear/loop.h"

static bool stage_values(const fo_loop* loop, const fo_tensor* tensor, int first_dim,
                         fo_matrix values) {
  if (!fo_is_staged(loop, values)) return true;
  const fo_nested_matrix from = fo_nested(tensor, first_dim, loop->token_dims);
  return fo_gather(loop, &from, loop->rows, values);
}

bool fo_stage_token_values(const fo_loop* loop) {
  const fo_token_call* tokens = &loop->call->tokens;
  return stage_values(loop, tokens->index, 0, loop->index) &&
         stage_values(loop, tokens->scale, 0, loop->scale) &&
         stage_values(loop, tokens->token_weight, 0, loop->token_weight) &&
         stage_values(loop, tokens->stats, 1, loop->stats) &&
         stage_values(loop, tokens->picked, 0, loop->picked) &&
         stage_values(loop, tokens->lse, 0, loop->lse) &&
         stage_values(loop, tokens->entropy, 0, loop->entropy);
}

// Zero weights keep the padding of the logits at zero. A gradient beside them needs that too.
static bool stage_last_classes(const fo_loop* loop) {
  const fo_piece* last = &loop->last;
  const int64_t count = loop->classes - last->first;
  const int64_t padding = last->weight.rows - count;
  return fo_copy(loop, fo_rows_of(loop->weight, last->first, count),
                 fo_rows_of(last->weight, 0, count)) &&
         fo_fill(loop, fo_rows_of(last->weight, count, padding), 0) &&
         fo_fill(loop, fo_columns_of(last->bias, count, padding), 0) &&
         (loop->gradient.data == loop->logits.data ||
          fo_fill(loop, fo_columns_of(loop->gradient, loop->classes, padding), 0));
}

bool fo_stage_head(const fo_loop* loop) {
  return fo_copy(loop, fo_matrix_of(loop->call->weight), loop->weight) &&
         fo_copy(loop, fo_matrix_of(loop->call->bias), loop->bias) &&
         (!loop->last.weight.owner || stage_last_classes(loop));
}

bool fo_stage_hidden(const fo_loop* loop, fo_chunk chunk, fo_matrix* hidden) {
  if (!loop->staged_hidden.owner) {
    *hidden = fo_in_chunk(loop->input.matrix, chunk);
    return true;
  }
  *hidden = fo_for_chunk(loop->staged_hidden, chunk);
  fo_copy_job job = {.rows = chunk.count,
                     .first = chunk.start,
                     .from = loop->input,
                     .from_rows = fo_in_chunk(loop->rows, chunk),
                     .to = *hidden,
                     .ignore_index = loop->call->tokens.options.ignore_index};
  if (fo_zeroes_ignored(loop)) job.targets = fo_in_chunk(loop->index, chunk);
  return fo_run_copy(loop, &job);
}
