// What goes from the tokens that were taken to all tokens, and from one rank to all ranks.
//
// Each rank cuts its own chunks, from its own shard, layout, dtype and workspace. The collectives
// must not depend on these, and no rank can ask the others without a wait. So a mean or a sum,
// which needs the others' states chunk by chunk, has one exchange for each block of tokens, skipped
// ones included.
#include "ops/linear/loop.h"

bool fo_start_states(const fo_loop* loop) {
  return !loop->call->rows || fo_fill(loop, loop->own_states, 0);
}

static bool exchange(const fo_loop* loop, int64_t first, int64_t count) {
  const fo_linear_callbacks* callbacks = loop->call->callbacks;
  const fo_matrix own = fo_transposed(fo_rows_of(loop->own_states, first, count));
  const fo_matrix all = fo_transposed(fo_rows_of(loop->states, first, count));
  return fo_called_back(loop, callbacks->gather(callbacks, own, all));
}

bool fo_share_states(fo_loop* loop, int64_t taken) {
  const fo_linear_call* call = loop->call;
  if (call->rows && taken > loop->shared) {
    const fo_chunk fresh = {loop->shared, taken - loop->shared};
    loop->shared = taken;
    if (!fo_scatter(loop, fo_in_chunk(loop->partial, fresh), fo_in_chunk(loop->rows, fresh),
                    loop->own_states)) {
      return false;
    }
  }
  if (!fo_exchanges_blocks(call)) return call->ranks == 0 || exchange(loop, 0, loop->tokens);
  const int64_t size = loop->blocks.size;
  for (; loop->blocks_sent < fo_blocks_within(&loop->blocks, taken); ++loop->blocks_sent) {
    const int64_t first = loop->blocks_sent * size;
    if (!exchange(loop, first, fo_min(size, loop->tokens - first))) return false;
  }
  return true;
}

static bool sum_over_ranks(const fo_loop* loop, fo_matrix values) {
  const fo_linear_callbacks* callbacks = loop->call->callbacks;
  return loop->call->ranks == 0 || fo_called_back(loop, callbacks->sum(callbacks, values));
}

// Into `whole`, which may be `sum`.
static bool complete_sum(const fo_loop* loop, fo_matrix sum, fo_matrix whole) {
  const fo_linear_call* call = loop->call;
  if (call->ranks == 0 || call->is_backward || call->dtype != FO_F16) {
    return sum_over_ranks(loop, sum) && fo_copy(loop, sum, whole);
  }
  // Summed without fp16's gain, which a rank with another autocast dtype lacks.
  return fo_scale_by(loop, fo_matrix_of(call->unit), sum, sum) && sum_over_ranks(loop, sum) &&
         fo_scale_by(loop, fo_columns_of(loop->gain, FO_INVERSE_UNIT, 1), sum, whole);
}

// Summed for every token, since ranks may differ in those that they skip.
static bool complete_scale_gradient(const fo_loop* loop) {
  const fo_matrix whole = fo_nested(loop->call->of_scale, 0, loop->token_dims).matrix;
  return (!loop->call->rows || fo_fill(loop, whole, 0)) &&
         fo_scatter(loop, loop->scale_sums, loop->rows, whole) && complete_sum(loop, whole, whole);
}

bool fo_complete_token_gradients(const fo_loop* loop) {
  return (!loop->call->of_input ||
          complete_sum(loop, loop->input_sum, fo_matrix_of(loop->call->of_input))) &&
         (!loop->call->of_scale || complete_scale_gradient(loop));
}
