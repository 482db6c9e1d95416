// The passes of ops/tokens, on one chunk's logits and on the states of all the tokens.
#include <math.h>

#include "ops/linear/loop.h"

// A call of a pass, with room for the tensors that it points to.
typedef struct {
  const fo_loop* loop;
  fo_token_call call;
  int viewed;
  fo_tensor views[20];
} pass;

static fo_tensor* add_view(pass* p, fo_tensor tensor) {
  tensor.device = p->loop->call->input->device;
  p->views[p->viewed] = tensor;
  return &p->views[p->viewed++];
}

static const fo_tensor* view(pass* p, const char* name, fo_matrix m, int ndim) {
  return fo_view_matrix(p->loop, name, m, ndim, &p->views[p->viewed++]);
}

// (ranges, fields, tokens)
static fo_tensor* view_states(pass* p, fo_matrix m) {
  const int64_t fields = p->loop->fields;
  return add_view(p, (fo_tensor){.name = "states",
                                 .data = m.data,
                                 .dtype = m.dtype,
                                 .ndim = 3,
                                 .shape = {m.columns / fields, fields, m.rows},
                                 .strides = {fields * m.column_step, m.column_step, m.row_step}});
}

static int index_dims(const fo_loop* loop) {
  return 1 + loop->call->tokens.index->ndim - loop->token_dims;
}

static void open_tokens(pass* p, const fo_loop* loop, fo_chunk chunk) {
  const fo_token_call* whole = &loop->call->tokens;
  p->loop = loop;
  p->viewed = 0;
  p->call = (fo_token_call){.options = whole->options,
                            .class_weight = whole->class_weight,
                            .scale_number = whole->scale_number};
  p->call.index = view(p, whole->index->name, fo_in_chunk(loop->index, chunk), index_dims(loop));
  p->call.scale = view(p, "scale", fo_in_chunk(loop->scale, chunk), 1);
  p->call.token_weight = view(p, "token_weight", fo_in_chunk(loop->token_weight, chunk), 1);
}

static void open_logits(pass* p, const fo_loop* loop, fo_chunk chunk, fo_matrix stats) {
  open_tokens(p, loop, chunk);
  p->call.logits = view(p, "logits", fo_for_chunk(loop->logits, chunk), 2);
  p->call.dim = 1;
  p->call.stats = view(p, "stats", fo_transposed(stats), 2);
}

static void add_scale_gradient(pass* p, fo_chunk chunk) {
  p->call.scale_gradient = view(p, "scale_gradient", fo_in_chunk(p->loop->scale_sums, chunk), 1);
}

static void add_gradient(pass* p, fo_chunk chunk) {
  if (p->loop->differentiates)
    p->call.gradient = view(p, "gradient", fo_for_chunk(p->loop->gradient, chunk), 2);
  add_scale_gradient(p, chunk);
}

static void add_gain(pass* p) {
  p->call.picked = view(p, "gain", fo_columns_of(p->loop->gain, FO_GAIN, 1), 0);
  p->call.divisor = view(p, "divisor", fo_columns_of(p->loop->gain, FO_DIVISOR, 1), 0);
}

bool fo_choose_gain(const fo_loop* loop, const fo_tensor* class_weight, double scale) {
  const fo_token_call* tokens = &loop->call->tokens;
  fo_gain_job job = {.targets = loop->index,
                     .token_weights = loop->token_weight,
                     .scales = loop->scale,
                     .ignore_index = tokens->options.ignore_index,
                     .averages = fo_traits_of(tokens->options.form).averages,
                     .lifts = loop->call->dtype == FO_F16,
                     .scale = fabs(scale),
                     .z_loss = fabs(tokens->options.z_loss),
                     .numbers = loop->gain,
                     .unit = fo_matrix_of(loop->call->unit)};
  if (tokens->options.classes > 0) {
    job.class_weight = fo_transposed(fo_matrix_of(class_weight));
  }
  const fo_launch launch = fo_start_job(loop);
  return fo_end_job(loop, loop->backend->run_gain(&job, &launch, loop->error));
}

bool fo_take_states(fo_loop* loop, fo_chunk chunk) {
  pass p;
  open_logits(&p, loop, chunk, fo_in_chunk(loop->partial, chunk));
  return fo_tokens_partial(&p.call, loop->host, loop->error);
}

bool fo_take_states_and_gradient(fo_loop* loop, fo_chunk chunk) {
  pass p;
  open_logits(&p, loop, chunk, fo_in_chunk(loop->partial, chunk));
  add_gradient(&p, chunk);
  add_gain(&p);
  return fo_tokens_fused(&p.call, loop->host, loop->error);
}

static void add_upstream(pass* p, fo_chunk chunk) {
  const fo_loop* loop = p->loop;
  const fo_token_call* whole = &loop->call->tokens;
  p->call.picked = fo_is_reduced(whole->options.form)
                       ? whole->picked
                       : view(p, "upstream", fo_in_chunk(loop->picked, chunk), index_dims(loop));
  p->call.lse = view(p, "upstream", fo_in_chunk(loop->lse, chunk), 1);
  p->call.entropy = view(p, "upstream", fo_in_chunk(loop->entropy, chunk), 1);
  p->call.divisor = whole->divisor;
}

bool fo_take_gradient(fo_loop* loop, fo_chunk chunk) {
  pass p;
  open_logits(&p, loop, chunk, fo_in_chunk(loop->stats, chunk));
  add_gradient(&p, chunk);
  add_upstream(&p, chunk);
  return fo_tokens_backward(&p.call, loop->host, loop->error);
}

// Every element of it is the one number of `m`.
static fo_matrix repeated(fo_matrix m, int64_t rows, int64_t columns) {
  return (fo_matrix){m.owner, m.data, m.dtype, rows, columns, 0, 0};
}

static void open_all_tokens(pass* p, const fo_loop* loop, fo_matrix stats) {
  open_tokens(p, loop, (fo_chunk){0, loop->tokens});
  p->call.logits = view(p, "logits", repeated(loop->weight, loop->tokens, loop->classes), 2);
  p->call.dim = 1;
  p->call.stats = view(p, "stats", fo_transposed(stats), 2);
  add_scale_gradient(p, (fo_chunk){0, loop->tokens});
}

bool fo_describe_merged_tokens(const fo_loop* loop, fo_token_job* job) {
  pass p;
  open_all_tokens(&p, loop, loop->chunk_stats);
  add_gain(&p);
  return fo_describe_tokens(&fo_tokens_backward_op, &p.call, job, loop->error);
}

bool fo_describe_all_tokens(const fo_loop* loop, fo_token_job* job) {
  const bool is_backward = loop->call->is_backward;
  const fo_chunk all = {0, loop->tokens};
  pass p;
  open_all_tokens(&p, loop, is_backward ? loop->stats : loop->partial);
  if (is_backward) {
    add_upstream(&p, all);
    return fo_describe_tokens(&fo_tokens_backward_op, &p.call, job, loop->error);
  }
  if (!loop->forms) return fo_describe_tokens(&fo_tokens_partial_op, &p.call, job, loop->error);
  add_gain(&p);
  if (!fo_is_reduced(p.call.options.form)) {
    p.call.picked =
        view(&p, "gain", repeated(fo_columns_of(loop->gain, FO_GAIN, 1), loop->tokens, 1),
             index_dims(loop));
  }
  return fo_describe_tokens(&fo_tokens_fused_op, &p.call, job, loop->error);
}

bool fo_merge_ranks(fo_loop* loop, fo_chunk chunk, fo_matrix stats) {
  if (!fo_share_states(loop, chunk.start + chunk.count)) return false;
  fo_matrix states = fo_in_chunk(loop->states, chunk);
  if (loop->call->rows) {
    states = fo_for_chunk(loop->chunk_states, chunk);
    const fo_nested_matrix all = {.matrix = loop->states};
    if (!fo_gather(loop, &all, fo_in_chunk(loop->rows, chunk), states)) return false;
  }
  pass p;
  open_tokens(&p, loop, chunk);
  p.call.options.form = FO_EACH_LOSS;
  p.call.logits = view_states(&p, states);
  p.call.picked = view(&p, "losses", fo_for_chunk(loop->chunk_losses, chunk), 1);
  p.call.stats = view(&p, "stats", fo_transposed(stats), 2);
  return fo_tokens_finish(&p.call, loop->host, loop->error);
}

bool fo_take_gradient_of_all_ranks(fo_loop* loop, fo_chunk chunk) {
  const fo_matrix stats = fo_for_chunk(loop->chunk_stats, chunk);
  if (!fo_merge_ranks(loop, chunk, stats)) return false;
  pass p;
  open_logits(&p, loop, chunk, stats);
  add_gradient(&p, chunk);
  add_gain(&p);
  return fo_tokens_backward(&p.call, loop->host, loop->error);
}

// The states have one dim more than the input, so with the most dims the tokens must give one up.
// Some dim then has size 1, or else there are no tokens. -1 if none need go.
static int spare_dim(const fo_loop* loop) {
  const fo_tensor* input = loop->call->input;
  if (input->ndim < FO_MAX_DIMS) return -1;
  if (loop->tokens == 0) return input->shape[0] == 0;
  int dim = 0;
  while (dim + 1 < loop->token_dims && input->shape[dim] != 1) ++dim;
  return dim;
}

static const fo_tensor* without_dim(pass* p, const fo_tensor* tensor, int dim) {
  if (!tensor || tensor->ndim == 0) return tensor;
  fo_tensor* fewer = add_view(p, *tensor);
  for (--fewer->ndim; dim < fewer->ndim; ++dim) {
    fewer->shape[dim] = tensor->shape[dim + 1];
    fewer->strides[dim] = tensor->strides[dim + 1];
  }
  return fewer;
}

bool fo_finish_results(const fo_loop* loop) {
  pass p;
  p.loop = loop;
  p.viewed = 0;
  p.call = loop->call->tokens;
  const int spare = spare_dim(loop);
  if (spare >= 0) {
    p.call.index = without_dim(&p, p.call.index, spare);
    p.call.scale = without_dim(&p, p.call.scale, spare);
    p.call.token_weight = without_dim(&p, p.call.token_weight, spare);
    for (int place = 0; place < FO_DETAILS; ++place)
      p.call.details[place] = without_dim(&p, p.call.details[place], spare);
    p.call.picked = without_dim(&p, p.call.picked, spare);
    p.call.lse = without_dim(&p, p.call.lse, spare);
    p.call.entropy = without_dim(&p, p.call.entropy, spare);
    p.call.stats = without_dim(&p, p.call.stats, spare + 1);
  }
  fo_tensor* states = view_states(&p, loop->states);
  const int dims = loop->token_dims - (spare >= 0);
  int64_t step = loop->states.row_step;
  for (int d = dims - 1; d >= 0; --d) {
    states->shape[2 + d] = p.call.index->shape[d];
    states->strides[2 + d] = step;
    step *= states->shape[2 + d];
  }
  states->ndim = 2 + dims;
  p.call.logits = states;
  p.call.dim = 0;
  return fo_tokens_finish(&p.call, loop->host, loop->error);
}
