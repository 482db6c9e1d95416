#include "ops/slices/slices.h"

#include "core/integers.h"
#include "ops/checks.h"

_Static_assert(FO_SLICE_OPERANDS <= FO_MAX_OPERANDS, "raise FO_MAX_OPERANDS");

// Scattered writes cost the most.
static const fo_family FAMILY = {
    FO_SLICE_OPERANDS, 6, {FO_OUTPUT, FO_INPUT, FO_BIAS, FO_SCALE, FO_MASK, FO_PER_SLICE}};

// The shape that the operands broadcast to, and each one's strides over it.
typedef struct {
  int ndim;
  fo_dim dims[FO_MAX_DIMS];
} frame;

static bool is_per_slice(int operand) { return operand == FO_PER_SLICE || operand == FO_STATS; }

static bool is_written(const fo_slice_operator* op, int operand) {
  return op->maps ? operand == FO_OUTPUT : is_per_slice(operand);
}

static bool broadcast_into(frame* f, const fo_tensor* tensor, int operand, fo_error* error) {
  for (int d = 0; d < tensor->ndim; ++d) {
    fo_dim* dim = &f->dims[f->ndim - tensor->ndim + d];
    if (tensor->shape[d] == 1) continue;
    if (dim->size != 1 && dim->size != tensor->shape[d]) {
      return fo_fail(error, FO_ERROR_ARGUMENT, "%s has size %lld in dim %d: expected %lld or 1",
                     tensor->name, (long long)tensor->shape[d], d, (long long)dim->size);
    }
    dim->size = tensor->shape[d];
    dim->stride[operand] = tensor->strides[d];
  }
  return true;
}

// Places an operand that must have the frame's shape exactly, less the `reduced` dims.
static bool place_exact(frame* f, const fo_tensor* tensor, int operand, uint64_t reduced,
                        fo_error* error) {
  const int leading = operand == FO_STATS;
  const bool keeps_dims = tensor->ndim - leading == f->ndim;
  int64_t shape[FO_MAX_DIMS + 1];
  shape[0] = 2;
  int ndim = leading;
  for (int d = 0; d < f->ndim; ++d) {
    if (reduced >> d & 1) {
      if (keeps_dims) shape[ndim++] = 1;
      continue;
    }
    if (ndim < tensor->ndim) f->dims[d].stride[operand] = tensor->strides[ndim];
    shape[ndim++] = f->dims[d].size;
  }
  return fo_check_shape(tensor, shape, ndim, error);
}

static bool check_count(const frame* f, fo_error* error) {
  int64_t count = 1;
  for (int d = 0; d < f->ndim; ++d) {
    if (__builtin_mul_overflow(count, fo_max(f->dims[d].size, 1), &count) || count >> 56 != 0) {
      return fo_fail(error, FO_ERROR_ARGUMENT,
                     "input broadcasts to 2^56 elements or more: expected fewer");
    }
  }
  return true;
}

static bool build_frame(const fo_tensor* const* tensors, uint64_t reduced, frame* f,
                        fo_error* error) {
  f->ndim = 0;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    const fo_tensor* tensor = tensors[operand];
    if (!tensor || is_per_slice(operand) || operand == FO_OUTPUT) continue;
    f->ndim = (int)fo_max(f->ndim, tensor->ndim);
  }
  for (int d = 0; d < f->ndim; ++d) f->dims[d] = (fo_dim){.size = 1};
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    const fo_tensor* tensor = tensors[operand];
    if (!tensor || is_per_slice(operand) || operand == FO_OUTPUT) continue;
    if (!broadcast_into(f, tensor, operand, error)) return false;
  }
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    const fo_tensor* tensor = tensors[operand];
    if (!tensor || !(is_per_slice(operand) || operand == FO_OUTPUT)) continue;
    if (!place_exact(f, tensor, operand, is_per_slice(operand) ? reduced : 0, error)) return false;
  }
  return check_count(f, error);
}

static bool check_destination(const fo_tensor* const* tensors, int written, fo_error* error) {
  const fo_tensor* destination = tensors[written];
  if (!fo_check_writable(destination, error)) return false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    if (operand == written || !tensors[operand]) continue;
    // A thread writes only elements that it alone reads, so the output may replace an input.
    const bool in_place = written == FO_OUTPUT && !is_per_slice(operand);
    if (!fo_check_apart(destination, tensors[operand], in_place, error)) return false;
  }
  return true;
}

static bool build_job(const fo_slice_operator* op, const fo_slice_call* call, fo_slice_job* job,
                      fo_error* error) {
  const fo_tensor* tensors[FO_SLICE_OPERANDS] = {
      [FO_INPUT] = call->input, [FO_STATS] = call->stats, [FO_SCALE] = call->scale.tensor,
      [FO_BIAS] = call->bias,   [FO_MASK] = call->mask,   [FO_FACTOR] = call->factor.tensor};
  tensors[op->from_result ? FO_UPSTREAM : FO_PER_SLICE] = call->upstream;
  tensors[op->maps ? FO_OUTPUT : FO_PER_SLICE] = call->result;
  fo_operands* operands = &job->operands;
  operands->wide = false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    const fo_contents wanted = operand == FO_MASK ? FO_BOOLS : FO_FLOATS;
    if (!fo_take_operand(operands, operand, tensors[operand], call->input, wanted, error))
      return false;
  }
  frame f;
  if (!build_frame(tensors, call->reduced, &f, error)) return false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    if (!tensors[operand] || !is_written(op, operand)) continue;
    if (!check_destination(tensors, operand, error)) return false;
  }
  if (call->stats && !fo_check_stats_dtype(call->stats, operands->wide, error)) return false;

  job->op = *op;
  job->scale = operands->wide ? call->scale.number : (float)call->scale.number;
  job->factor = operands->wide ? call->factor.number : (float)call->factor.number;
  job->stats_gap = call->stats ? call->stats->strides[0] : 0;
  fo_build_layout(&operands->layout, &FAMILY, f.dims, f.ndim, call->reduced);
  if (fo_reads_stats(job)) fo_separate_segments(&operands->layout);
  return true;
}

static bool plan_job(const void* job, const fo_limits* limits, const fo_plan_request* request,
                     fo_plan* plan, fo_error* error) {
  return fo_plan_slices(job, limits, request, plan, error);
}

static bool run_job(const fo_backend* backend, const void* job, const fo_plan* plan,
                    const fo_launch* launch, fo_error* error) {
  return backend->run_slices(job, plan, launch, error);
}

bool fo_run_slice_operator(const fo_slice_operator* op, const fo_slice_call* call, fo_host* host,
                           fo_error* error) {
  const fo_device device = call->input->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_slice_job job;
  if (!backend || !build_job(op, call, &job, error)) return false;
  const fo_layout* layout = &job.operands.layout;
  if (layout->slices == 0 || (op->maps && layout->reduced[0].size == 0)) return true;
  if (op->maps && layout->segments > 1) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "dim names several dims: expected one, or stats");
  }
  return fo_plan_and_run(&(fo_steps){plan_job, run_job}, &job, backend, device.index, host, error);
}
