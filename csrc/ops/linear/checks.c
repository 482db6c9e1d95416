// All that a linear call must satisfy. The passes over logits check their own tensors again.
#include "ops/checks.h"

#include "ops/linear/loop.h"

static bool check(const fo_loop* loop, const fo_tensor* tensor, fo_contents contents,
                  const int64_t* shape, int ndim) {
  return !tensor || (fo_check_operand(tensor, loop->call->input, contents, loop->error) &&
                     fo_check_shape(tensor, shape, ndim, loop->error));
}

bool fo_check_head(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const fo_tensor* input = call->input;
  if (!fo_require(input->ndim > 0 && call->weight->ndim == 2 && fo_is_float(call->dtype),
                  "hidden states, a weight of two dims and a float dtype", loop->error)) {
    return false;
  }
  loop->token_dims = input->ndim - 1;
  loop->classes = call->weight->shape[0];
  loop->hidden = input->shape[loop->token_dims];
  loop->tokens = 1;
  for (int d = 0; d < loop->token_dims; ++d) loop->tokens *= input->shape[d];
  const int64_t shape[] = {loop->classes, loop->hidden};
  return fo_check_operand(input, input, FO_FLOATS, loop->error) &&
         check(loop, call->weight, FO_FLOATS, shape, 2) &&
         check(loop, call->bias, FO_FLOATS, shape, 1);
}

static bool check_rows(fo_loop* loop) {
  const fo_tensor* rows = loop->call->rows;
  loop->taken = rows && rows->ndim == 1 ? rows->shape[0] : loop->tokens;
  return check(loop, rows, FO_INDICES, &loop->taken, 1);
}

static bool is_wide(const fo_tensor* tensor) { return tensor && tensor->dtype == FO_F64; }

// As the passes would choose it for the whole logits.
static fo_dtype stats_dtype(const fo_linear_call* call) {
  const fo_token_call* tokens = &call->tokens;
  if (tokens->stats) return is_wide(tokens->stats) ? FO_F64 : FO_F32;
  const bool wide = call->is_wide || call->dtype == FO_F64 || call->input->ndim > FO_FEW_DIMS ||
                    is_wide(tokens->picked) || is_wide(tokens->class_weight) ||
                    is_wide(tokens->scale) || is_wide(tokens->token_weight);
  return wide ? FO_F64 : FO_F32;
}

static bool check_stats(const fo_loop* loop) {
  const fo_tensor* stats = loop->call->tokens.stats;
  if (!stats) return true;
  int64_t shape[FO_MAX_DIMS] = {stats->ndim > 0 ? stats->shape[0] : 0};
  memcpy(shape + 1, loop->call->input->shape, (size_t)loop->token_dims * sizeof *shape);
  return check(loop, stats, FO_FLOATS, shape, loop->token_dims + 1);
}

static bool check_tokens(fo_loop* loop) {
  const fo_token_call* tokens = &loop->call->tokens;
  const fo_token_options* options = &tokens->options;
  const int dims = loop->token_dims;
  const bool has_picks = tokens->index->ndim == dims + 1 && !fo_is_loss(options->form);
  int64_t shape[FO_MAX_DIMS];
  memcpy(shape, loop->call->input->shape, sizeof shape);
  shape[dims] = loop->picks = has_picks ? tokens->index->shape[dims] : 1;
  loop->fields = fo_partial_fields(tokens, loop->picks);
  loop->stats_dtype = stats_dtype(loop->call);
  const int picked_dims = fo_is_reduced(options->form) ? 0 : dims + has_picks;
  return fo_require(!tokens->mask, "no mask", loop->error) &&
         check(loop, tokens->token_weight, FO_FLOATS, shape, dims) &&
         check(loop, tokens->index, FO_INDICES, shape, dims + has_picks) &&
         check(loop, tokens->class_weight, FO_FLOATS, &options->classes, 1) &&
         check(loop, tokens->scale, FO_FLOATS, shape, dims) &&
         check(loop, tokens->picked, FO_FLOATS, shape, picked_dims) &&
         check(loop, tokens->lse, FO_FLOATS, shape, dims) &&
         check(loop, tokens->entropy, FO_FLOATS, shape, dims) &&
         check(loop, tokens->divisor, FO_FLOATS, shape, 0) && check_stats(loop);
}

bool fo_check_contiguous(const fo_tensor* written, const fo_tensor* like, fo_error* error) {
  if (!written) return true;
  if (!fo_require(like != NULL, "an operand for each gradient", error) ||
      !fo_check_operand(written, like, FO_FLOATS, error) ||
      !fo_check_shape(written, like->shape, like->ndim, error) ||
      !fo_check_writable(written, error)) {
    return false;
  }
  const fo_nested_matrix flat = fo_nested(written, 0, written->ndim);
  const bool is_contiguous =
      flat.matrix.rows == 0 ||
      (flat.inner_dims == 0 && flat.matrix.row_step == fo_itemsize(written->dtype));
  return fo_require(is_contiguous, "contiguous gradients", error);
}

static bool check_gradients(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  loop->differentiates = call->of_input || call->of_weight || call->of_bias;
  loop->forms = (loop->differentiates || call->of_scale) && !call->is_backward;
  const bool can_form = call->unit && call->unit->dtype == loop->stats_dtype;
  return fo_require(!loop->forms || can_form, "a unit for the gradients that forward forms",
                    loop->error) &&
         check(loop, call->unit, FO_FLOATS, NULL, 0) &&
         fo_check_contiguous(call->of_input, call->input, loop->error) &&
         fo_check_contiguous(call->of_weight, call->weight, loop->error) &&
         fo_check_contiguous(call->of_bias, call->bias, loop->error) &&
         fo_check_contiguous(call->of_scale, call->tokens.scale, loop->error);
}

static bool are_block_ends(const fo_loop* loop, const fo_tensor* ends) {
  const int64_t count = fo_count_blocks(&loop->blocks);
  if (!ends || ends->device.kind != FO_CPU || ends->dtype != FO_I64 || ends->ndim != 1 ||
      ends->shape[0] != count || (count > 1 && ends->strides[0] != sizeof(int64_t))) {
    return false;
  }
  int64_t start = 0;
  for (int64_t block = 0; block < count; ++block) {
    const int64_t end = fo_load_index(ends->data + block * ends->strides[0], FO_I64);
    if (end < start || end - start > loop->blocks.size) return false;
    start = end;
  }
  return start == loop->taken;
}

static bool check_blocks(fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  if (!fo_exchanges_blocks(call)) return true;
  loop->blocks = (fo_blocks){call->block_tokens, loop->tokens, NULL};
  if (!fo_require(call->block_tokens > 0 && (!call->rows || are_block_ends(loop, call->block_ends)),
                  "blocks that hold each token once", loop->error)) {
    return false;
  }
  if (call->rows) loop->blocks.ends = (const int64_t*)call->block_ends->data;
  return true;
}

bool fo_check_linear_call(fo_loop* loop) {
  return fo_check_head(loop) && check_rows(loop) && check_tokens(loop) && check_gradients(loop) &&
         check_blocks(loop);
}

bool fo_check_limit(const fo_loop* loop) {
  return loop->call->limit >= loop->chunks.bytes_a_token ||
         fo_fail(loop->error, FO_ERROR_VALUE,
                 "max_workspace_bytes is %lld: expected at least %lld, which one token needs",
                 (long long)loop->call->limit, (long long)loop->chunks.bytes_a_token);
}

bool fo_check_bytes(const fo_tensor* memory, int64_t bytes, const fo_tensor* like,
                    fo_error* error) {
  const bool fits = memory->ndim == 1 && memory->shape[0] == bytes &&
                    (bytes == 0 || (memory->data && memory->strides[0] == 1)) &&
                    memory->device.kind == like->device.kind &&
                    memory->device.index == like->device.index;
  return fo_require(fits, "the workspace that it asked for", error);
}
