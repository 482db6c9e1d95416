// One checked call on its way through the chunks, and the steps that linear.c puts in order.
#ifndef FUSEDOPS_OPS_LINEAR_LOOP_H
#define FUSEDOPS_OPS_LINEAR_LOOP_H

#include "ops/linear/linear.h"
#include "plan/head.h"

typedef struct {
  int64_t start, count;  // among the tokens that are taken
} fo_chunk;

// Classes that get products of their own.
typedef struct {
  int64_t first;
  fo_matrix weight, bias, weight_sum;
} fo_piece;

// The fused route's part of the workspace, beside what its job points to.
typedef struct {
  fo_head_job job;
  fo_head_plan plan;
  fo_matrix bias, class_weights;  // in fp32
  fo_matrix weight_mass_parts, weight_mass, states_mass;
} fo_fused;

// A matrix is a view of the call's own tensor where that will do, and else lies in the workspace.
typedef struct {
  const fo_linear_call* call;
  const fo_tensor* workspace;
  const fo_backend* backend;
  fo_host* host;
  fo_error* error;

  int token_dims;
  int64_t tokens, taken, classes, hidden, picks;
  int64_t fields;  // of a partial state
  fo_dtype stats_dtype;
  bool differentiates;  // the logits
  bool forms;           // any gradient in forward, if only the scale's
  fo_blocks blocks;
  fo_chunk_plan chunks;
  int64_t shared, blocks_sent;  // how far fo_share_states has come

  fo_nested_matrix input;
  fo_matrix weight, bias;
  // cuBLAS takes up to ten times as long if the classes don't fill whole 16-byte vectors, however
  // the rows are padded. So the last few are a piece of their own, with zero-padded weights, whose
  // logits reach into the padding of a chunk's rows.
  fo_piece main, last;
  fo_matrix product_scratch, gain;

  // A row for each token that is taken.
  fo_matrix rows, index, scale, token_weight;
  fo_matrix scale_sums;                   // for the scale's gradient
  fo_matrix partial;                      // forward's
  fo_matrix stats, picked, lse, entropy;  // backward's

  // A row for each token. The states of all ranks stand side by side.
  fo_matrix own_states, states;

  // A row for each token of a chunk. The gradient takes the logits' place, unless they are kept
  // or wider.
  fo_matrix staged_hidden, logits, gradient, staged_input_gradient;
  fo_matrix chunk_states, chunk_stats, chunk_losses;

  // The gradients while they are summed over chunks or ranks.
  fo_matrix input_sum, weight_sum, bias_sum;

  // The fused head has chunks of its own, and skips ignored tokens by itself.
  bool is_fused;
  fo_fused fused;
  fo_linear_call with_every_token;
} fo_loop;

static inline bool fo_is_staged(const fo_loop* loop, fo_matrix m) {
  return m.owner == loop->workspace;
}

static inline fo_matrix fo_in_chunk(fo_matrix of_tokens, fo_chunk chunk) {
  return fo_rows_of(of_tokens, chunk.start, chunk.count);
}

static inline fo_matrix fo_for_chunk(fo_matrix buffer, fo_chunk chunk) {
  return fo_rows_of(buffer, 0, chunk.count);
}

// These two bracket the back end's work.
static inline fo_launch fo_start_job(const fo_loop* loop) {
  loop->host->suspend(loop->host);
  return (fo_launch){loop->call->input->device.index, loop->host->stream, NULL};
}

static inline bool fo_end_job(const fo_loop* loop, bool ran) {
  loop->host->resume(loop->host);
  return ran;
}

static inline bool fo_called_back(const fo_loop* loop, bool succeeded) {
  return succeeded || fo_fail(loop->error, FO_ERROR_HOST, "a callback failed");
}

// Asked before each chunk.
static inline bool fo_may_continue(const fo_loop* loop) {
  return fo_called_back(loop, loop->call->callbacks->may_continue(loop->call->callbacks));
}

// Whether ranks exchange the states in blocks, and not all at once.
static inline bool fo_exchanges_blocks(const fo_linear_call* call) {
  return call->ranks > 0 && !call->is_backward && fo_is_reduced(call->tokens.options.form);
}

// Whether forward needs the states finished before it can form a chunk's gradients. A GPU's fused
// pass has no registers to spare for details or for the scale.
static inline bool fo_finishes_chunks(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const bool is_crowded = loop->backend->run_product && !loop->is_fused &&
                          (call->tokens.options.details != 0 || call->of_scale);
  return loop->forms && (call->ranks > 0 || is_crowded);
}

static inline int64_t fo_main_classes(const fo_loop* loop) {
  const int itemsize = fo_itemsize(loop->call->dtype);
  return loop->backend->run_product ? fo_aligned_classes(loop->classes, itemsize) : loop->classes;
}

// A NaN in an ignored token's hidden state would spoil a product: with its zero gradient for the
// weight's, or by way of the padding in its logits for the input's.
static inline bool fo_zeroes_ignored(const fo_loop* loop) {
  const fo_linear_call* call = loop->call;
  const bool is_padded = fo_main_classes(loop) < loop->classes;
  return (call->of_weight || (call->of_input && is_padded)) && fo_ignores(&call->tokens.options) &&
         loop->picks > 0 && !call->rows;
}

// checks.c. The first two set the loop's sizes.
bool fo_check_linear_call(fo_loop* loop);
bool fo_check_head(fo_loop* loop);
bool fo_check_limit(const fo_loop* loop);
bool fo_check_bytes(const fo_tensor* memory, int64_t bytes, const fo_tensor* like, fo_error* error);
bool fo_check_contiguous(const fo_tensor* written, const fo_tensor* like, fo_error* error);

// workspace.c. It plans the chunks, sets every matrix, and returns the bytes that they take. A size
// query gives it a workspace with no memory.
int64_t fo_lay_out(fo_loop* loop);

// copies.c
// `dims` dims from `first` on are the rows, and the one that is left, if any, the columns.
fo_nested_matrix fo_nested(const fo_tensor* tensor, int first, int dims);
// A tensor of up to two dims, or a contiguous one. Its last dim is the columns.
fo_matrix fo_matrix_of(const fo_tensor* tensor);
// With no dims it is one number, and with one dim a column. Null for a matrix that is absent.
const fo_tensor* fo_view_matrix(const fo_loop* loop, const char* name, fo_matrix m, int ndim,
                                fo_tensor* room);
bool fo_sum_columns(const fo_loop* loop, const fo_column_sum_job* job);
bool fo_run_copy(const fo_loop* loop, const fo_copy_job* job);
bool fo_copy(const fo_loop* loop, fo_matrix from, fo_matrix to);  // nothing, if they are the same
bool fo_fill(const fo_loop* loop, fo_matrix to, double value);
bool fo_scale_by(const fo_loop* loop, fo_matrix factor, fo_matrix from, fo_matrix to);
// `rows` may be absent, for all of them.
bool fo_gather(const fo_loop* loop, const fo_nested_matrix* from, fo_matrix rows, fo_matrix to);
bool fo_scatter(const fo_loop* loop, fo_matrix from, fo_matrix rows, fo_matrix to);

// staging.c
bool fo_stage_token_values(const fo_loop* loop);
bool fo_stage_head(const fo_loop* loop);
bool fo_stage_hidden(const fo_loop* loop, fo_chunk chunk, fo_matrix* hidden);

// products.c
bool fo_make_logits(const fo_loop* loop, fo_matrix hidden);
bool fo_start_gradients(const fo_loop* loop);
bool fo_add_gradients(const fo_loop* loop, fo_chunk chunk, fo_matrix hidden);
bool fo_complete_head_gradients(const fo_loop* loop);

// losses.c: the passes over a chunk's logits, and what comes before and after them.
typedef bool fo_loss_step(fo_loop* loop, fo_chunk chunk);
fo_loss_step fo_take_states, fo_take_states_and_gradient, fo_take_gradient;
fo_loss_step fo_take_gradient_of_all_ranks;  // once this rank's states are taken
// Waits for the states of all ranks up to the chunk's end.
bool fo_merge_ranks(fo_loop* loop, fo_chunk chunk, fo_matrix stats);
// For the fused head. The second has the stats that were merged into `chunk_stats`.
bool fo_describe_all_tokens(const fo_loop* loop, fo_token_job* job);
bool fo_describe_merged_tokens(const fo_loop* loop, fo_token_job* job);
// `scale` and the class weights bound the logits' gradient. A mean's divisor sums the second.
bool fo_choose_gain(const fo_loop* loop, const fo_tensor* class_weight, double scale);
bool fo_finish_results(const fo_loop* loop);

// fused_route.c
bool fo_choose_route(fo_loop* loop);
bool fo_has_fused_operands(const fo_loop* loop);
bool fo_count_workers(const fo_loop* loop, int* workers);  // 0 if the device has no fused head
fo_head_demand fo_demand_of(const fo_loop* loop);
bool fo_wants_tile_field(const fo_loop* loop, int field);  // of those that describe the scores
// Smoothing is then no longer linear in the weight.
bool fo_smooths_under_cap(const fo_loop* loop);
int64_t fo_kept_bytes(const fo_loop* loop);
bool fo_check_work_ahead(const fo_loop* loop);

// fused.c, which takes the place of the staged head, the products and the passes over logits.
bool fo_run_fused(fo_loop* loop);
fo_head fo_head_of(const fo_loop* loop);
bool fo_run_head_step(const fo_loop* loop, fo_head_step* step, const fo_head* head);
bool fo_run_head_product(const fo_loop* loop, fo_head_step* step, const fo_head* head,
                         fo_matrix left);
bool fo_stage_fused_head(const fo_loop* loop);
bool fo_add_fused_gradients(const fo_loop* loop, const fo_head* head, fo_head_step* finish_rows);
bool fo_complete_fused_gradients(const fo_loop* loop);

// exchange.c
bool fo_start_states(const fo_loop* loop);
// Makes `states` whole for the first `taken` tokens. With blocks, one must end there.
bool fo_share_states(fo_loop* loop, int64_t taken);
// Sums the input's and the scale's gradients over the ranks, and leaves them in the call's tensors.
bool fo_complete_token_gradients(const fo_loop* loop);

#endif
