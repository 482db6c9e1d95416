#include "ops/tokens/tokens.h"

#include <float.h>
#include <math.h>

#include "ops/checks.h"

typedef struct {
  fo_token_options options;
  int64_t dim;
  double scale;
  const fo_tensor* operands[FO_OPERANDS];
  const fo_tensor* divisor;
  const fo_tensor* scale_gradient;
} pass_call;

// The tokens' dims and then the axis, with each operand's strides.
typedef struct {
  int token_dims;
  int64_t shape[FO_MAX_DIMS];
  fo_dim dims[FO_MAX_DIMS];
} frame;

static bool require(bool holds, const char* what, fo_error* error) {
  return holds || fo_fail(error, FO_ERROR_ARGUMENT, "this call is malformed: expected %s", what);
}

static bool is_written(const pass_call* call, int operand) {
  const fo_token_pass pass = call->options.pass;
  if (operand == FO_STATS) return pass != FO_TOKENS_GRADIENT;
  const bool is_result = operand == FO_PICKED || operand == FO_LSE || operand == FO_ENTROPY;
  return is_result ? fo_makes_results(pass) : operand == FO_GRADIENT;
}

static bool has_what_it_needs(const pass_call* call) {
  const fo_token_options* options = &call->options;
  const fo_tensor* const* operands = call->operands;
  if (!fo_makes_results(options->pass)) {
    return operands[FO_STATS] && (options->pass != FO_TOKENS_FUSED ||
                                  (operands[FO_GRADIENT] && fo_is_loss(options->form)));
  }
  return operands[FO_PICKED] && !operands[FO_GRADIENT] &&
         (fo_is_loss(options->form) || operands[FO_LSE]) &&
         (options->form != FO_LOGPROBS_AND_ENTROPY || operands[FO_ENTROPY]);
}

static bool check_destination(const pass_call* call, const fo_tensor* written, bool in_place,
                              fo_error* error) {
  if (!fo_check_writable(written, error)) return false;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* other = call->operands[operand];
    if (!other || other == written) continue;
    if (!fo_check_apart(written, other, in_place && operand == FO_LOGITS, error)) return false;
  }
  return true;
}

// Places a tensor of shape (before, *T, after), where -1 leaves a dim out.
static bool place(frame* f, const fo_tensor* tensor, int operand, int64_t before, int64_t after,
                  fo_error* error) {
  int64_t shape[FO_MAX_DIMS + 2];
  int ndim = 0;
  if (before >= 0) shape[ndim++] = before;
  for (int d = 0; d < f->token_dims; ++d) shape[ndim++] = f->shape[d];
  if (after >= 0) shape[ndim++] = after;
  if (!fo_check_shape(tensor, shape, ndim, error)) return false;
  for (int d = 0; d < f->token_dims; ++d) {
    f->dims[d].stride[operand] = tensor->strides[d + (before >= 0)];
  }
  return true;
}

// The dim of the logits that is dim d of the frame.
static int logits_dim(const pass_call* call, const frame* f, int d) {
  return d == f->token_dims ? (int)call->dim : d + (d >= call->dim);
}

static bool place_gradient(const pass_call* call, frame* f, fo_error* error) {
  const fo_tensor* logits = call->operands[FO_LOGITS];
  const fo_tensor* gradient = call->operands[FO_GRADIENT];
  if (!fo_check_shape(gradient, logits->shape, logits->ndim, error)) return false;
  for (int d = 0; d <= f->token_dims; ++d) {
    f->dims[d].stride[FO_GRADIENT] = gradient->strides[logits_dim(call, f, d)];
  }
  return true;
}

static bool place_input(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* input = call->operands[FO_INPUT];
  const bool finishes = call->options.pass == FO_TOKENS_FINISH;
  f->token_dims = input->ndim - (finishes ? 2 : 1);
  if (!require(call->dim >= 0 && call->dim <= f->token_dims, "a dim of classes", error)) {
    return false;
  }
  for (int d = 0; d <= f->token_dims; ++d) {
    const int from = !finishes ? logits_dim(call, f, d) : d < f->token_dims ? d + 2 : 0;
    f->shape[d] = input->shape[from];
    f->dims[d] = (fo_dim){input->shape[from], {[FO_INPUT] = input->strides[from]}};
  }
  const fo_tensor* index = call->operands[FO_INDEX];
  const bool has_picks = index->ndim == f->token_dims + 1 && !fo_is_loss(call->options.form);
  job->extras.picks = has_picks ? index->shape[f->token_dims] : 1;
  job->extras.index_step = has_picks ? index->strides[f->token_dims] : 0;
  job->extras.field_step = finishes ? input->strides[1] : 0;
  return place(f, index, FO_INDEX, -1, has_picks ? job->extras.picks : -1, error) &&
         require(!finishes || input->shape[1] == FO_PARTIAL_FIELDS + job->extras.picks,
                 "a partial state's fields", error);
}

static bool place_picked(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* picked = call->operands[FO_PICKED];
  if (fo_is_reduced(call->options.form)) {
    if (fo_makes_results(call->options.pass)) {
      job->extras.total = picked->data;
      job->slices.data[FO_PICKED] = NULL;
    }
    return fo_check_shape(picked, NULL, 0, error);
  }
  const bool has_picks = call->operands[FO_INDEX]->ndim > f->token_dims;
  if (!place(f, picked, FO_PICKED, -1, has_picks ? job->extras.picks : -1, error)) return false;
  job->extras.picked_step = has_picks ? picked->strides[f->token_dims] : 0;
  return true;
}

static bool place_weight(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* weight = call->operands[FO_CLASS_WEIGHT];
  if (!fo_check_shape(weight, &call->options.classes, 1, error)) return false;
  job->extras.weight_step = weight->strides[0];
  if (!weight->data) return true;
  job->slices.data[FO_CLASS_WEIGHT] += call->options.first_class * weight->strides[0];
  if (call->options.pass != FO_TOKENS_FINISH) {
    f->dims[f->token_dims].stride[FO_CLASS_WEIGHT] = weight->strides[0];
  }
  return true;
}

static int64_t stats_fields(const fo_token_job* job) {
  const fo_token_options* options = &job->options;
  if (options->pass == FO_TOKENS_PARTIAL || options->pass == FO_TOKENS_FUSED) {
    return FO_PARTIAL_FIELDS + job->extras.picks;
  }
  return FO_STAT_EXTRA + (options->form == FO_LOGPROBS_AND_ENTROPY || options->smoothing != 0);
}

static bool place_operand(const pass_call* call, int operand, frame* f, fo_token_job* job,
                          fo_error* error) {
  const fo_tensor* tensor = call->operands[operand];
  switch (operand) {
    case FO_INPUT:
    case FO_INDEX:
      return true;
    case FO_PICKED:
      return place_picked(call, f, job, error);
    case FO_CLASS_WEIGHT:
      return place_weight(call, f, job, error);
    case FO_GRADIENT:
      return place_gradient(call, f, error);
    case FO_STATS:
      if (!place(f, tensor, operand, stats_fields(job), -1, error)) return false;
      job->slices.stats_gap = tensor->strides[0];
      return true;
    default:
      return place(f, tensor, operand, -1, -1, error);
  }
}

// Whether a tensor must have the arithmetic's own dtype, which the stats set.
static bool holds_stats(const pass_call* call, int operand) {
  if (operand == FO_INPUT) return call->options.pass == FO_TOKENS_FINISH;
  return operand == FO_STATS ||
         (operand != FO_GRADIENT && is_written(call, operand) && !fo_is_loss(call->options.form));
}

static bool check_stats_dtype(const fo_tensor* tensor, bool wide, fo_error* error) {
  return tensor->dtype == (wide ? FO_F64 : FO_F32) ||
         fo_fail(error, FO_ERROR_ARGUMENT, "%s has the wrong dtype: expected float%d", tensor->name,
                 wide ? 64 : 32);
}

static bool take_operands(const pass_call* call, fo_job* slices, fo_error* error) {
  const fo_tensor* input = call->operands[FO_INPUT];
  // Only the fp64 kernels have room for many dims.
  slices->wide = input->ndim - (call->options.pass == FO_TOKENS_FINISH) > FO_FEW_DIMS;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    slices->data[operand] = tensor ? tensor->data : NULL;
    slices->dtype[operand] = tensor ? tensor->dtype : FO_F32;
    if (!tensor) continue;
    const fo_contents wanted = operand == FO_INDEX ? FO_INDICES : FO_FLOATS;
    if (!fo_check_operand(tensor, input, wanted, error)) return false;
    slices->wide |= tensor->dtype == FO_F64;
  }
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    if (tensor && holds_stats(call, operand) && !check_stats_dtype(tensor, slices->wide, error)) {
      return false;
    }
  }
  slices->scale = slices->wide ? call->scale : (float)call->scale;
  slices->factor = 1;
  slices->stats_gap = 0;
  slices->log = false;
  return true;
}

static bool check_fits_fp32(const char* name, double number, double least, double most,
                            fo_error* error) {
  return number == 0 || (fabs(number) >= least && fabs(number) <= most) ||
         fo_fail(error, FO_ERROR_VALUE,
                 "%s is %g: expected a size from %g to %g, or float64 logits", name, number, least,
                 most);
}

// A cap's reciprocal must fit too.
static bool check_numbers(const pass_call* call, bool wide, fo_error* error) {
  const double softcap = call->options.softcap;
  if (wide) {
    return softcap == 0 || softcap >= DBL_MIN ||
           fo_fail(error, FO_ERROR_VALUE, "softcap is %g: expected %g or more", softcap, DBL_MIN);
  }
  return check_fits_fp32("softcap", softcap, FLT_MIN, FLT_MAX, error) &&
         check_fits_fp32("scale", call->scale, 0, FLT_MAX, error) &&
         check_fits_fp32("z_loss", call->options.z_loss, 0, FLT_MAX, error);
}

static bool take_extra(const pass_call* call, const fo_tensor* tensor, const int64_t* shape,
                       int ndim, bool wide, char** data, fo_error* error) {
  if (!tensor) return true;
  *data = tensor->data;
  return fo_check_operand(tensor, call->operands[FO_INPUT], FO_FLOATS, error) &&
         check_stats_dtype(tensor, wide, error) && fo_check_shape(tensor, shape, ndim, error);
}

static bool take_extras(const pass_call* call, const frame* f, fo_token_job* job, fo_error* error) {
  const bool wide = job->slices.wide;
  const fo_tensor* gradient = call->scale_gradient;
  if (!take_extra(call, call->divisor, NULL, 0, wide, &job->extras.divisor, error) ||
      !take_extra(call, gradient, f->shape, f->token_dims, wide, &job->extras.scale_gradient,
                  error)) {
    return false;
  }
  bool like_stats = true;
  for (int d = 0; gradient && !fo_is_empty(gradient) && d < f->token_dims; ++d) {
    like_stats &= f->shape[d] == 1 || gradient->strides[d] == f->dims[d].stride[FO_STATS];
  }
  return require(like_stats, "the scale's gradient laid out as the stats", error);
}

static bool build_job(const pass_call* call, fo_token_job* job, fo_error* error) {
  const fo_token_options* options = &call->options;
  job->options = *options;
  job->extras = (fo_token_extras){.picks = 1};
  frame f;
  if (!require(has_what_it_needs(call), "the pass's operands", error) ||
      !take_operands(call, &job->slices, error) || !check_numbers(call, job->slices.wide, error) ||
      !place_input(call, &f, job, error)) {
    return false;
  }
  const int64_t width = options->pass == FO_TOKENS_FINISH ? 0 : f.shape[f.token_dims];
  if (!require(options->first_class >= 0 && options->first_class <= options->classes - width,
               "logits within the vocabulary", error)) {
    return false;
  }
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    if (!tensor) continue;
    if (!place_operand(call, operand, &f, job, error)) return false;
    // The logits of later indices are read after their gradients are first written.
    const bool in_place = operand == FO_GRADIENT && job->extras.picks <= 1;
    if (is_written(call, operand) && !check_destination(call, tensor, in_place, error))
      return false;
  }
  fo_build_layout(&job->slices.layout, f.dims, f.token_dims + 1, (uint64_t)1 << f.token_dims);
  return take_extras(call, &f, job, error);
}

static bool plan_and_run(const fo_token_job* job, const fo_backend* backend,
                         const fo_limits* limits, int device, fo_host* host, fo_error* error) {
  fo_token_plan plan;
  fo_launch launch;
  if (!fo_plan_tokens(job, limits, &host->overrides->request, &plan, error) ||
      !fo_prepare_launch(host, device, plan.teams.workspace_bytes, &launch, error)) {
    return false;
  }
  if (host->overrides->records) host->overrides->last_plan = plan.teams;
  host->suspend(host);
  const bool ran = backend->run_tokens(job, &plan, &launch, error);
  host->resume(host);
  return ran;
}

static bool run_pass(const pass_call* call, fo_host* host, fo_error* error) {
  const fo_token_options* options = &call->options;
  const fo_device device = call->operands[FO_INPUT]->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_token_job job;
  if (!backend || !build_job(call, &job, error)) return false;
  if (backend == &fo_cpu_backend && fo_makes_results(options->pass)) {
    const int64_t* ignored = fo_is_loss(options->form) ? &options->ignore_index : NULL;
    if (!fo_check_indices(call->operands[FO_INDEX], options->classes, ignored, error)) return false;
  }
  fo_limits limits;
  if (!fo_usable_limits(host, backend, device.index, &limits, error)) return false;
  while (!plan_and_run(&job, backend, &limits, device.index, host, error)) {
    if (!fo_retreat(&limits, error)) return false;
  }
  return true;
}

static bool run(fo_token_pass pass, const fo_token_call* call, fo_host* host, fo_error* error) {
  pass_call numbered = {call->options,
                        call->dim,
                        call->scale_number,
                        {[FO_LOGITS] = call->logits,
                         [FO_INDEX] = call->index,
                         [FO_CLASS_WEIGHT] = call->class_weight,
                         [FO_SCALE] = call->scale,
                         [FO_PICKED] = call->picked,
                         [FO_LSE] = call->lse,
                         [FO_ENTROPY] = call->entropy,
                         [FO_STATS] = call->stats,
                         [FO_GRADIENT] = call->gradient},
                        call->divisor,
                        call->scale_gradient};
  numbered.options.pass = pass;
  return run_pass(&numbered, host, error);
}

bool fo_tokens_forward(const fo_token_call* call, fo_host* host, fo_error* error) {
  return run(FO_TOKENS_FORWARD, call, host, error);
}

bool fo_tokens_partial(const fo_token_call* call, fo_host* host, fo_error* error) {
  return run(FO_TOKENS_PARTIAL, call, host, error);
}

bool fo_tokens_finish(const fo_token_call* call, fo_host* host, fo_error* error) {
  return run(FO_TOKENS_FINISH, call, host, error);
}

bool fo_tokens_backward(const fo_token_call* call, fo_host* host, fo_error* error) {
  return run(FO_TOKENS_GRADIENT, call, host, error);
}

bool fo_tokens_fused(const fo_token_call* call, fo_host* host, fo_error* error) {
  return run(FO_TOKENS_FUSED, call, host, error);
}
