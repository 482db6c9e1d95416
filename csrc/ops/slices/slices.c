#include "ops/slices/slices.h"

#include "core/integers.h"
#include "ops/checks.h"

// The shape that the operands broadcast to, and each one's strides over it.
typedef struct {
  int ndim;
  fo_dim dims[FO_MAX_DIMS];
} frame;

static bool is_per_slice(int operand) { return operand == FO_PER_SLICE || operand == FO_STATS; }

static bool is_written(const fo_slice_call* call, int operand) {
  return call->kernel == FO_LOGSUMEXP ? is_per_slice(operand) : operand == FO_OUTPUT;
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

static bool build_frame(const fo_slice_call* call, frame* f, fo_error* error) {
  f->ndim = 0;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    if (!tensor || is_per_slice(operand) || operand == FO_OUTPUT) continue;
    f->ndim = (int)fo_max(f->ndim, tensor->ndim);
  }
  for (int d = 0; d < f->ndim; ++d) f->dims[d] = (fo_dim){.size = 1};
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    if (!tensor || is_per_slice(operand) || operand == FO_OUTPUT) continue;
    if (!broadcast_into(f, tensor, operand, error)) return false;
  }
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    if (!tensor || !(is_per_slice(operand) || operand == FO_OUTPUT)) continue;
    const uint64_t reduced = is_per_slice(operand) ? call->reduced : 0;
    if (!place_exact(f, tensor, operand, reduced, error)) return false;
  }
  return check_count(f, error);
}

static bool check_destination(const fo_slice_call* call, int written, fo_error* error) {
  const fo_tensor* destination = call->operands[written];
  if (!fo_check_writable(destination, error)) return false;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    if (operand == written || !call->operands[operand]) continue;
    // A thread writes only elements that it alone reads, so the output may replace an input.
    const bool in_place = written == FO_OUTPUT && !is_per_slice(operand);
    if (!fo_check_apart(destination, call->operands[operand], in_place, error)) return false;
  }
  return true;
}

static bool build_job(const fo_slice_call* call, fo_job* job, fo_error* error) {
  job->kernel = call->kernel;
  job->log = call->log;
  job->wide = false;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const fo_tensor* tensor = call->operands[operand];
    job->data[operand] = tensor ? tensor->data : NULL;
    job->dtype[operand] = tensor ? tensor->dtype : FO_F32;
    if (!tensor) continue;
    const fo_contents wanted = operand == FO_MASK ? FO_BOOLS : FO_FLOATS;
    if (!fo_check_operand(tensor, call->operands[FO_INPUT], wanted, error)) return false;
    job->wide |= tensor->dtype == FO_F64;
  }
  job->scale = job->wide ? call->scale : (float)call->scale;
  job->factor = job->wide ? call->factor : (float)call->factor;

  frame f;
  if (!build_frame(call, &f, error)) return false;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    if (!call->operands[operand] || !is_written(call, operand)) continue;
    if (!check_destination(call, operand, error)) return false;
  }
  const fo_tensor* stats = call->operands[FO_STATS];
  if (stats && stats->dtype != (job->wide ? FO_F64 : FO_F32)) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "stats has the wrong dtype: expected float%d",
                   job->wide ? 64 : 32);
  }
  job->stats_gap = stats ? stats->strides[0] : 0;
  fo_build_layout(&job->layout, f.dims, f.ndim, call->reduced);
  if (fo_reads_stats(job)) fo_separate_segments(&job->layout);
  return true;
}

static bool plan_and_run(const fo_job* job, const fo_backend* backend, const fo_limits* limits,
                         int device, fo_host* host, fo_error* error) {
  fo_plan plan;
  if (!fo_make_plan(job, limits, &host->overrides->request, &plan, error)) return false;
  if (host->overrides->records) host->overrides->last_plan = plan;
  fo_launch launch;
  if (!fo_prepare_launch(host, device, plan.workspace_bytes, &launch, error)) return false;
  host->suspend(host);
  const bool ran = backend->run_slices(job, &plan, &launch, error);
  host->resume(host);
  return ran;
}

bool fo_run_slice_call(const fo_slice_call* call, fo_host* host, fo_error* error) {
  const fo_device device = call->operands[FO_INPUT]->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_job job;
  if (!backend || !build_job(call, &job, error)) return false;
  if (job.layout.slices == 0) return true;
  if (job.layout.reduced[0].size == 0 && job.kernel != FO_LOGSUMEXP) return true;
  if (job.layout.segments > 1 && job.kernel != FO_LOGSUMEXP) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "dim names several dims: expected one, or stats");
  }

  fo_limits limits;
  if (!fo_usable_limits(host, backend, device.index, &limits, error)) return false;
  while (!plan_and_run(&job, backend, &limits, device.index, host, error)) {
    if (!fo_retreat(&limits, error)) return false;
  }
  return true;
}
