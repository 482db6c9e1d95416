#include "ops/slices/slices.h"

#include "ops/checks.h"
#include "ops/slices/frame.h"
#include "ops/slices/sums.h"

_Static_assert(FO_SLICE_OPERANDS <= FO_MAX_OPERANDS, "raise FO_MAX_OPERANDS");

// Scattered writes cost the most.
static const fo_family FAMILY = {
    FO_SLICE_OPERANDS,
    7,
    {FO_OUTPUT, FO_INPUT, FO_UPSTREAM, FO_BIAS, FO_SCALE, FO_MASK, FO_PER_SLICE}};

static uint32_t per_slice_operands(const fo_slice_operator* op) {
  return 1U << FO_PER_SLICE | 1U << FO_STATS | (op->weighs ? 1U << FO_SIGNS : 0);
}

static bool is_per_slice(const fo_slice_operator* op, int operand) {
  return per_slice_operands(op) >> operand & 1;
}

static bool is_written(const fo_slice_operator* op, int operand) {
  return op->maps ? operand == FO_OUTPUT : is_per_slice(op, operand);
}

static bool build_frame(const fo_slice_operator* op, const fo_tensor* const* tensors,
                        uint64_t reduced, fo_frame* f, fo_error* error) {
  const uint32_t exact = 1U << FO_OUTPUT | per_slice_operands(op);
  if (!fo_build_frame(tensors, ((1U << FO_SLICE_OPERANDS) - 1) & ~exact, f, error)) return false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    if (!tensors[operand] || !(exact >> operand & 1)) continue;
    if (!fo_place_exact(f, tensors[operand], operand, is_per_slice(op, operand) ? reduced : 0,
                        operand == FO_STATS, error))
      return false;
  }
  return true;
}

static bool check_destination(const fo_slice_operator* op, const fo_tensor* const* tensors,
                              int written, fo_error* error) {
  const fo_tensor* destination = tensors[written];
  if (!fo_check_writable(destination, error)) return false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    if (operand == written || !tensors[operand]) continue;
    // A thread writes only elements that it alone reads, so the output may replace an input.
    const bool in_place = written == FO_OUTPUT && !is_per_slice(op, operand);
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
  if (op->weighs) {
    tensors[FO_WEIGHTS] = call->weights;
    tensors[FO_SIGNS] = call->signs;
  }
  fo_operands* operands = &job->operands;
  operands->wide = false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    const fo_contents wanted = operand == FO_MASK ? FO_BOOLS : FO_FLOATS;
    if (!fo_take_operand(operands, operand, tensors[operand], call->input, wanted, error))
      return false;
  }
  fo_frame f;
  if (!build_frame(op, tensors, call->reduced, &f, error)) return false;
  for (int operand = 0; operand < FO_SLICE_OPERANDS; ++operand) {
    if (!tensors[operand] || !is_written(op, operand)) continue;
    if (!check_destination(op, tensors, operand, error)) return false;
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
  if (!op->maps && call->bias && !call->scale.tensor && !call->mask && layout->kept_count > 1) {
    const fo_attempt attempt = fo_try_log_product(&job, backend, device.index, host, error);
    if (attempt != FO_PASSED_OVER) return attempt == FO_RAN;
  }
  return fo_plan_and_run(&(fo_steps){plan_job, run_job}, &job, backend, device.index, host, error);
}
