#include "ops/tokens/job.h"

#include "ops/checks.h"
#include "plan/plan.h"

_Static_assert(FO_TOKEN_OPERANDS <= FO_MAX_OPERANDS, "raise FO_MAX_OPERANDS");

static const fo_family FAMILY = {
    FO_TOKEN_OPERANDS,
    6,
    {FO_GRADIENT, FO_LOGITS, FO_CLASS_WEIGHT, FO_TOKEN_SCALE, FO_INDEX, FO_PICKED}};

// A call, with its pass's and its form's traits, and its tensors by operand.
typedef struct {
  const fo_token_call* given;
  fo_token_pass pass;
  fo_form_traits form;
  const fo_tensor* tensors[FO_TOKEN_OPERANDS];
  bool is_run;  // and not only described
} pass_call;

// The tokens' dims and then the axis, with each operand's strides.
typedef struct {
  int token_dims;
  int64_t shape[FO_MAX_DIMS];
  fo_dim dims[FO_MAX_DIMS];
} frame;

static bool is_written(const pass_call* call, int operand) {
  if (operand == FO_TOKEN_STATS) return call->pass.sums || call->pass.merges;
  const bool is_result = operand == FO_PICKED || operand == FO_LSE || operand == FO_ENTROPY;
  return is_result ? call->pass.makes_results : operand == FO_GRADIENT;
}

static bool has_what_it_needs(const pass_call* call) {
  const fo_token_call* given = call->given;
  const fo_form_traits form = call->form;
  if (!form.exists || !given->index) return false;
  if (!form.is_loss && (given->token_weight || given->mask)) return false;
  if (given->mask && given->options.details != 0) return false;
  if (!call->pass.makes_results) {
    const bool fuses = call->pass.sums && call->pass.differentiates;
    const bool has_gradient = given->gradient || given->scale_gradient;
    if (!fuses || !call->is_run) return given->stats;
    return has_gradient && form.is_loss && !given->mask;
  }
  return given->picked && !given->gradient && (form.is_loss || given->lse) &&
         (!form.has_entropy || given->entropy);
}

static bool counts_classes(const fo_token_call* call) {
  return call->mask && call->class_weight && call->options.smoothing != 0;
}

static bool describes(const fo_token_call* call) {
  return call->options.details != 0 || counts_classes(call);
}

int fo_stats_fields(const fo_token_call* call) {
  const bool has_extra =
      fo_traits_of(call->options.form).has_entropy || call->options.smoothing != 0;
  return FO_STAT_EXTRA + has_extra + counts_classes(call) + (call->token_weight != NULL);
}

int64_t fo_partial_fields(const fo_token_call* call, int64_t picks) {
  return FO_PARTIAL_FIELDS + picks + (describes(call) ? FO_DETAIL_FIELDS : 0);
}

static bool check_destination(const pass_call* call, const fo_tensor* written, bool in_place,
                              fo_error* error) {
  if (!fo_check_writable(written, error)) return false;
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    const fo_tensor* other = call->tensors[operand];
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
  return d == f->token_dims ? (int)call->given->dim : d + (d >= call->given->dim);
}

static bool place_gradient(const pass_call* call, frame* f, fo_error* error) {
  const fo_tensor* logits = call->given->logits;
  const fo_tensor* gradient = call->given->gradient;
  if (!fo_check_shape(gradient, logits->shape, logits->ndim, error)) return false;
  for (int d = 0; d <= f->token_dims; ++d) {
    f->dims[d].stride[FO_GRADIENT] = gradient->strides[logits_dim(call, f, d)];
  }
  return true;
}

static bool place_input(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* input = call->given->logits;
  const bool finishes = call->pass.merges;
  f->token_dims = input->ndim - (finishes ? 2 : 1);
  if (!fo_require(call->given->dim >= 0 && call->given->dim <= f->token_dims, "a dim of classes",
                  error)) {
    return false;
  }
  for (int d = 0; d <= f->token_dims; ++d) {
    const int from = !finishes ? logits_dim(call, f, d) : d < f->token_dims ? d + 2 : 0;
    f->shape[d] = input->shape[from];
    f->dims[d] = (fo_dim){input->shape[from], {[FO_LOGITS] = input->strides[from]}};
  }
  const fo_tensor* index = call->given->index;
  const bool has_picks = index->ndim == f->token_dims + 1 && !call->form.is_loss;
  job->extras.picks = has_picks ? index->shape[f->token_dims] : 1;
  job->extras.index_step = has_picks ? index->strides[f->token_dims] : 0;
  job->extras.field_step = finishes ? input->strides[1] : 0;
  return place(f, index, FO_INDEX, -1, has_picks ? job->extras.picks : -1, error) &&
         fo_require(
             !finishes || input->shape[1] == fo_partial_fields(call->given, job->extras.picks),
             "a partial state's fields", error);
}

static bool place_picked(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* picked = call->given->picked;
  if (call->form.is_reduced) {
    if (call->pass.makes_results) {
      job->extras.total = picked->data;
      job->operands.data[FO_PICKED] = NULL;
    }
    return fo_check_shape(picked, NULL, 0, error);
  }
  const bool has_picks = call->given->index->ndim > f->token_dims;
  if (!place(f, picked, FO_PICKED, -1, has_picks ? job->extras.picks : -1, error)) return false;
  job->extras.picked_step = has_picks ? picked->strides[f->token_dims] : 0;
  return true;
}

static bool place_weight(const pass_call* call, frame* f, fo_token_job* job, fo_error* error) {
  const fo_tensor* weight = call->given->class_weight;
  if (!fo_check_shape(weight, &call->given->options.classes, 1, error)) return false;
  job->extras.weight_step = weight->strides[0];
  if (!weight->data) return true;
  job->operands.data[FO_CLASS_WEIGHT] += call->given->options.first_class * weight->strides[0];
  if (!call->pass.merges) {
    f->dims[f->token_dims].stride[FO_CLASS_WEIGHT] = weight->strides[0];
  }
  return true;
}

// To finish, it only matters that there is one.
static bool place_mask(const pass_call* call, frame* f, fo_error* error) {
  const fo_tensor* mask = call->given->mask;
  if (call->pass.merges) return true;
  const int lacking = f->token_dims + 1 - mask->ndim;
  bool fits = lacking >= 0;
  for (int d = 0; fits && d <= f->token_dims; ++d) {
    const int own = logits_dim(call, f, d) - lacking;
    if (own < 0 || mask->shape[own] == 1) continue;
    fits = mask->shape[own] == f->shape[d];
    f->dims[d].stride[FO_CLASS_MASK] = mask->strides[own];
  }
  return fo_require(fits, "a mask that broadcasts to the logits", error);
}

static int64_t stats_fields(const pass_call* call, const fo_token_job* job) {
  return call->pass.writes_partial ? fo_partial_fields(call->given, job->extras.picks)
                                   : job->extras.stats_fields;
}

static bool holds_one_number(const fo_tensor* tensor) {
  for (int d = 0; d < tensor->ndim; ++d) {
    if (tensor->shape[d] != 1) return false;
  }
  return true;
}

static bool place_operand(const pass_call* call, int operand, frame* f, fo_token_job* job,
                          fo_error* error) {
  const fo_tensor* tensor = call->tensors[operand];
  switch (operand) {
    case FO_LOGITS:
    case FO_INDEX:
      return true;
    case FO_PICKED:
      return place_picked(call, f, job, error);
    case FO_CLASS_WEIGHT:
      return place_weight(call, f, job, error);
    case FO_TOKEN_SCALE:
      return holds_one_number(tensor) || place(f, tensor, operand, -1, -1, error);
    case FO_CLASS_MASK:
      return place_mask(call, f, error);
    case FO_GRADIENT:
      return place_gradient(call, f, error);
    case FO_TOKEN_STATS:
      if (!place(f, tensor, operand, stats_fields(call, job), -1, error)) return false;
      job->stats_step = tensor->strides[0];
      return true;
    default:
      return place(f, tensor, operand, -1, -1, error);
  }
}

// Whether a tensor must have the arithmetic's own dtype, which the stats set.
static bool holds_stats(const pass_call* call, int operand) {
  if (operand == FO_LOGITS) return call->pass.merges;
  return operand == FO_TOKEN_STATS ||
         (operand != FO_GRADIENT && is_written(call, operand) && !call->form.is_loss);
}

static bool take_operands(const pass_call* call, fo_operands* operands, fo_error* error) {
  const fo_tensor* input = call->given->logits;
  // Only the fp64 kernels have room for many dims.
  operands->wide = input->ndim - call->pass.merges > FO_FEW_DIMS;
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    const fo_contents wanted = operand == FO_INDEX        ? FO_INDICES
                               : operand == FO_CLASS_MASK ? FO_BOOLS
                                                          : FO_FLOATS;
    if (!fo_take_operand(operands, operand, call->tensors[operand], input, wanted, error))
      return false;
  }
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->tensors[operand];
    if (tensor && holds_stats(call, operand) &&
        !fo_check_stats_dtype(tensor, operands->wide, error)) {
      return false;
    }
  }
  return true;
}

static bool check_numbers(const pass_call* call, bool wide, fo_error* error) {
  return fo_check_invertible("softcap", call->given->options.softcap, wide, error) &&
         fo_check_factor("scale", call->given->scale_number, wide, error) &&
         fo_check_factor("z_loss", call->given->options.z_loss, wide, error);
}

static bool check_number_dtype(const pass_call* call, const fo_tensor* tensor, bool wide,
                               fo_error* error) {
  return fo_check_operand(tensor, call->given->logits, FO_FLOATS, error) &&
         fo_check_stats_dtype(tensor, wide, error);
}

static bool take_like_stats(const pass_call* call, const fo_tensor* tensor, bool holds_classes,
                            char** data, fo_error* error) {
  if (!tensor) return true;
  *data = tensor->data;
  return fo_check_like_stats(tensor, call->given->stats, holds_classes, error) &&
         check_destination(call, tensor, false, error);
}

static bool take_extras(const pass_call* call, fo_token_job* job, fo_error* error) {
  const fo_token_call* given = call->given;
  const bool wide = job->operands.wide;
  fo_token_extras* extras = &job->extras;
  if (given->divisor) {
    extras->divisor = given->divisor->data;
    if (!check_number_dtype(call, given->divisor, wide, error) ||
        !fo_check_shape(given->divisor, NULL, 0, error)) {
      return false;
    }
  }
  for (int place = 0; given->options.details != 0 && place < FO_DETAILS; ++place) {
    if (!take_like_stats(call, given->details[place], place == FO_ARGMAX_PLACE,
                         &extras->details[place], error)) {
      return false;
    }
  }
  return take_like_stats(call, given->scale_gradient, false, &extras->scale_gradient, error);
}

static bool build_job(const pass_call* call, fo_token_job* job, fo_error* error) {
  const fo_token_options* options = &call->given->options;
  job->pass = call->pass;
  job->options = *options;
  job->stats_step = 0;
  job->extras = (fo_token_extras){
      .picks = 1,
      .stats_fields = fo_stats_fields(call->given),
      .counts_classes = counts_classes(call->given),
      .describes = describes(call->given) && (call->pass.sums || call->pass.merges)};
  frame f;
  if (!fo_require(has_what_it_needs(call), "the pass's operands", error) ||
      !take_operands(call, &job->operands, error) ||
      !check_numbers(call, job->operands.wide, error) || !place_input(call, &f, job, error)) {
    return false;
  }
  const double scale = call->given->scale_number;
  job->scale = job->operands.wide ? scale : (float)scale;
  const int64_t width = call->pass.merges ? 0 : f.shape[f.token_dims];
  if (!fo_require(options->first_class >= 0 && options->first_class <= options->classes - width,
                  "logits within the vocabulary", error)) {
    return false;
  }
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->tensors[operand];
    if (!tensor) continue;
    if (!place_operand(call, operand, &f, job, error)) return false;
    // The logits of later indices are read after their gradients are first written.
    const bool in_place = operand == FO_GRADIENT && job->extras.picks <= 1;
    if (is_written(call, operand) && !check_destination(call, tensor, in_place, error))
      return false;
  }
  fo_build_layout(&job->operands.layout, &FAMILY, f.dims, f.token_dims + 1,
                  (uint64_t)1 << f.token_dims);
  return take_extras(call, job, error);
}

bool fo_build_token_job(const fo_token_pass* pass, const fo_token_call* given, bool is_run,
                        fo_token_job* job, fo_error* error) {
  const pass_call call = {
      .given = given,
      .pass = *pass,
      .is_run = is_run,
      .form = fo_traits_of(given->options.form),
      .tensors = {[FO_LOGITS] = given->logits,
                  [FO_GRADIENT] = given->gradient,
                  [FO_PICKED] = given->picked,
                  [FO_LSE] = given->lse,
                  [FO_TOKEN_STATS] = given->stats,
                  [FO_TOKEN_SCALE] = given->scale,
                  [FO_CLASS_WEIGHT] = given->class_weight,
                  [FO_INDEX] = given->index,
                  [FO_ENTROPY] = given->entropy,
                  [FO_TOKEN_WEIGHT] = given->token_weight,
                  [FO_CLASS_MASK] = given->mask},
  };
  return build_job(&call, job, error);
}
