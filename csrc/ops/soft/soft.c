#include "ops/soft/soft.h"

#include <float.h>

#include "ops/checks.h"
#include "plan/soft.h"

_Static_assert(FO_SOFT_OPERANDS <= FO_MAX_OPERANDS, "raise FO_MAX_OPERANDS");

static const fo_family FAMILY = {
    FO_SOFT_OPERANDS, 4, {FO_SOFT_GRADIENT, FO_SOFT_LOGITS, FO_SOFT_TARGET, FO_SOFT_LOSS}};

// The job's dims are the logits', in their order.
typedef struct {
  const fo_soft_call* call;
  fo_soft_job* job;
  fo_error* error;
  const fo_tensor* tensors[FO_SOFT_OPERANDS];
  int token_dims;
  int64_t token_shape[FO_MAX_DIMS];
  fo_dim dims[FO_MAX_DIMS];
} builder;

static fo_dim* token_dim(builder* b, int d) { return &b->dims[d + (d >= b->call->dim)]; }

static bool is_written(const builder* b, int operand) {
  if (operand == FO_SOFT_STATS) return b->call->measures;
  if (operand == FO_SOFT_LOSS) return !b->call->upstream;
  // The checks would take slabs for rows that overlap.
  if (operand == FO_SOFT_GRADIENT) return b->call->slab_step == 0;
  return operand == FO_SOFT_TARGET_GRADIENT;
}

static bool has_what_it_needs(const fo_soft_call* call) {
  const fo_form_traits form = fo_traits_of(call->options.form);
  const bool has_gradient = call->gradient || call->target_gradient || call->scale_gradient;
  const bool has_class_options =
      call->class_weight || call->class_mask || call->scale || call->target_gradient;
  return form.is_loss && call->dim >= 0 && call->dim < call->logits->ndim &&
         has_gradient == (call->upstream != NULL) &&
         (call->measures || (call->stats && has_gradient)) &&
         !(call->loss && call->upstream && !form.is_reduced) &&
         !(call->options.has_teacher ? has_class_options : call->token_mask != NULL);
}

static bool check_destination(const builder* b, const fo_tensor* written) {
  if (!fo_check_writable(written, b->error)) return false;
  for (int operand = 0; operand < FO_SOFT_OPERANDS; ++operand) {
    const fo_tensor* other = b->tensors[operand];
    const bool in_place = written == b->call->gradient && operand == FO_SOFT_LOGITS;
    if (other && other != written && !fo_check_apart(written, other, in_place, b->error))
      return false;
  }
  return true;
}

static bool place_classes(builder* b, int operand) {
  const fo_tensor* tensor = b->tensors[operand];
  const fo_tensor* logits = b->call->logits;
  if (operand == FO_SOFT_CLASS_WEIGHT) {
    b->dims[b->call->dim].stride[operand] = tensor->strides[0];
    return fo_check_shape(tensor, &logits->shape[b->call->dim], 1, b->error);
  }
  const int lacking = logits->ndim - tensor->ndim;
  const bool broadcasts = operand == FO_SOFT_CLASS_MASK && lacking >= 0;
  if (!broadcasts && !fo_check_shape(tensor, logits->shape, logits->ndim, b->error)) return false;
  for (int d = 0; d < tensor->ndim; ++d) {
    if (tensor->shape[d] == 1) continue;
    if (!fo_require(tensor->shape[d] == logits->shape[lacking + d],
                    "a mask that broadcasts to the logits", b->error))
      return false;
    b->dims[lacking + d].stride[operand] = tensor->strides[d];
  }
  return true;
}

static bool place_tokens(builder* b, int operand) {
  const fo_tensor* tensor = b->tensors[operand];
  const int before = operand == FO_SOFT_STATS;
  if (tensor->ndim == 0 && !before && !is_written(b, operand)) return true;
  int64_t shape[FO_MAX_DIMS] = {b->call->options.has_teacher ? FO_STATS_OF_TEACHER
                                                             : FO_STATS_OF_PROBABILITIES};
  memcpy(shape + before, b->token_shape, (size_t)b->token_dims * sizeof *shape);
  if (!fo_check_shape(tensor, shape, before + b->token_dims, b->error)) return false;
  for (int d = 0; d < b->token_dims; ++d)
    token_dim(b, d)->stride[operand] = tensor->strides[before + d];
  if (before) b->job->extras.stats_step = tensor->strides[0];
  return true;
}

static bool take_operand(builder* b, int operand) {
  const fo_tensor* tensor = b->tensors[operand];
  fo_contents wanted = operand == FO_SOFT_CLASS_MASK ? FO_BOOLS : FO_FLOATS;
  if (tensor && operand == FO_SOFT_TOKEN_MASK)
    wanted = tensor->dtype == FO_I32 ? FO_INDICES : FO_BOOLS;
  if (!fo_take_operand(&b->job->operands, operand, tensor, b->call->logits, wanted, b->error))
    return false;
  return !tensor || ((operand < FO_SOFT_LOSS ? place_classes : place_tokens)(b, operand) &&
                     (!is_written(b, operand) || check_destination(b, tensor)));
}

static bool has_stats_dtype(const builder* b, const fo_tensor* tensor) {
  return fo_check_operand(tensor, b->call->logits, FO_FLOATS, b->error) &&
         fo_check_stats_dtype(tensor, b->job->operands.wide, b->error);
}

static bool take_number(const builder* b, const fo_tensor* tensor, char** data) {
  *data = tensor ? tensor->data : NULL;
  return !tensor || (has_stats_dtype(b, tensor) && fo_check_shape(tensor, NULL, 0, b->error));
}

static bool take_like_stats(const builder* b, const fo_tensor* tensor, bool holds_classes,
                            char** data) {
  if (!tensor) return true;
  *data = tensor->data;
  return fo_check_like_stats(tensor, b->call->stats, holds_classes, b->error) &&
         check_destination(b, tensor);
}

static bool take_extras(const builder* b) {
  const fo_soft_call* call = b->call;
  fo_soft_extras* extras = &b->job->extras;
  for (int place = 0; place < FO_DETAILS; ++place) {
    if (!take_like_stats(b, call->details[place], place == FO_ARGMAX_PLACE,
                         &extras->details[place]))
      return false;
    extras->describes |= call->details[place] != NULL;
  }
  if (call->loss && fo_is_reduced(call->options.form)) {
    extras->total = call->loss->data, extras->total_dtype = call->loss->dtype;
    if (!fo_check_operand(call->loss, call->logits, FO_FLOATS, b->error) ||
        !fo_check_shape(call->loss, NULL, 0, b->error) || !check_destination(b, call->loss)) {
      return false;
    }
  }
  return (!call->stats || has_stats_dtype(b, call->stats)) &&
         take_number(b, call->count, &extras->count) &&
         take_number(b, call->divisor, &extras->divisor) &&
         take_like_stats(b, call->scale_gradient, false, &extras->scale_gradient);
}

bool fo_check_soft_options(const fo_soft_options* o, bool wide, fo_error* error) {
  return fo_require(o->beta >= 0 && o->beta <= 1 && o->temperature > 0, "a beta and a temperature",
                    error) &&
         fo_check_invertible("temperature", o->temperature, wide, error) &&
         fo_check_invertible("softcap", o->softcap, wide, error) &&
         fo_check_invertible("teacher_softcap", o->teacher_softcap, wide, error) &&
         fo_check_factor("scale", o->scale, wide, error) &&
         fo_check_factor("teacher_scale", o->teacher_scale, wide, error) &&
         fo_check_factor("z_loss", o->z_loss, wide, error);
}

// A scale that both models share is part of the temperature, which rounds no score.
static fo_soft_options simplified(fo_soft_options o) {
  const double temperature = o.temperature / o.scale;
  if (o.has_teacher && o.scale == o.teacher_scale && o.softcap == 0 && o.teacher_softcap == 0 &&
      temperature >= FLT_MIN && temperature <= FLT_MAX) {
    o.temperature = temperature, o.scale = o.teacher_scale = 1;
  }
  return o;
}

static bool build_job(const fo_soft_call* call, fo_soft_job* job, fo_error* error) {
  if (!fo_require(has_what_it_needs(call), "the operands of a loss against soft targets", error))
    return false;
  const fo_tensor* each_loss = fo_is_reduced(call->options.form) ? NULL : call->loss;
  builder b = {.call = call,
               .job = job,
               .error = error,
               .tensors = {[FO_SOFT_LOGITS] = call->logits,
                           [FO_SOFT_GRADIENT] = call->gradient,
                           [FO_SOFT_TARGET] = call->target,
                           [FO_SOFT_TARGET_GRADIENT] = call->target_gradient,
                           [FO_SOFT_CLASS_WEIGHT] = call->class_weight,
                           [FO_SOFT_CLASS_MASK] = call->class_mask,
                           [FO_SOFT_LOSS] = call->upstream ? call->upstream : each_loss,
                           [FO_SOFT_STATS] = call->stats,
                           [FO_SOFT_SCALE] = call->scale,
                           [FO_SOFT_TOKEN_WEIGHT] = call->token_weight,
                           [FO_SOFT_TOKEN_MASK] = call->token_mask,
                           [FO_SOFT_CLASS_COUNT] = call->class_count}};
  const fo_tensor* logits = call->logits;
  for (int d = 0; d < logits->ndim; ++d) {
    b.dims[d].size = logits->shape[d];
    if (d != call->dim) b.token_shape[b.token_dims++] = logits->shape[d];
  }
  job->options = simplified(call->options);
  job->extras = (fo_soft_extras){.measures = call->measures,
                                 .differentiates = call->upstream != NULL,
                                 .carried = call->carried,
                                 .end = call->end,
                                 .first = call->first,
                                 .slab_step = call->slab_step,
                                 .tile_sums = {call->tile_sums[0], call->tile_sums[1]},
                                 .tiles = call->tiles};
  // Only the fp64 kernels have room for many dims.
  job->operands.wide = logits->ndim > FO_FEW_DIMS || (call->loss && call->loss->dtype == FO_F64);
  for (int operand = 0; operand < FO_SOFT_OPERANDS; ++operand) {
    if (!take_operand(&b, operand)) return false;
  }
  fo_build_layout(&job->operands.layout, &FAMILY, b.dims, logits->ndim, (uint64_t)1 << call->dim);
  return take_extras(&b) && fo_check_soft_options(&call->options, job->operands.wide, error);
}

static bool plan_job(const void* job, const fo_limits* limits, const fo_plan_request* request,
                     fo_plan* plan, fo_error* error) {
  return fo_plan_soft(job, limits, request, plan, error);
}

static bool run_job(const fo_backend* backend, const void* job, const fo_plan* plan,
                    const fo_launch* launch, fo_error* error) {
  return backend->run_soft(job, plan, launch, error);
}

bool fo_soft_run(const fo_soft_call* call, fo_host* host, fo_error* error) {
  const fo_device device = call->logits->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_soft_job job;
  return backend && build_job(call, &job, error) &&
         fo_plan_and_run(&(fo_steps){plan_job, run_job}, &job, backend, device.index, host, error);
}
