#include "ops/merge/merge_attention.h"

#include <math.h>
#include <stdlib.h>

#include "core/overlap.h"
#include "ops/checks.h"
#include "ops/merge/table.h"
#include "plan/merge.h"

// Keeps every index into the table within an int.
enum { MOST_TABLE_WORDS = 1 << 30, MOST_PARTS = 1 << 30 };

// Checks tensors against the merged state's `model`, with the parts' dim added if stacked.
static bool check_tensors(const fo_attention_states* states, const fo_tensor* tensors,
                          const fo_tensor* model, int ndim, const fo_tensor* first,
                          fo_merge_job* job, fo_error* error) {
  int64_t shape[FO_MAX_DIMS + 1];
  int count = 0;
  for (int d = 0; d <= ndim; ++d) {
    if (d == states->dim) shape[count++] = job->parts;
    if (d < ndim) shape[count++] = model->shape[d];
  }
  for (int i = 0; tensors && i < states->count; ++i) {
    if (!fo_check_operand(&tensors[i], first, FO_FLOATS, error) ||
        !fo_check_shape(&tensors[i], shape, count, error))
      return false;
    job->wide |= tensors[i].dtype == FO_F64;
  }
  return true;
}

static bool check_roles(const fo_merge_roles* roles, double base, fo_merge_job* job,
                        fo_error* error) {
  const fo_attention_states* parts = roles->states[0];
  const fo_tensor* model = roles->states[1]->values;
  const bool stacked = parts->dim >= 0;
  if (!(base > 1 && isfinite(base))) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "base is %g: expected a number above 1", base);
  }
  if (model->ndim < 1 || (stacked && (parts->count != 1 || parts->dim >= model->ndim ||
                                      parts->dim >= parts->values->ndim))) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "dim is %d: expected a dim of one stacked array, before the head's", parts->dim);
  }
  const int64_t count = stacked ? parts->values->shape[parts->dim] : parts->count;
  if (count > MOST_PARTS || fo_most_table_words(roles) > MOST_TABLE_WORDS) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "outputs has %lld parts: expected fewer",
                   (long long)count);
  }
  job->parts = (int)count;
  job->head = model->shape[model->ndim - 1];
  job->log2_base = log2(base);
  for (int role = 0; role < roles->count; ++role) {
    const fo_attention_states* s = roles->states[role];
    if (!check_tensors(s, s->values, model, model->ndim, parts->values, job, error) ||
        !check_tensors(s, s->lses, model, model->ndim - 1, parts->values, job, error)) {
      return false;
    }
  }
  return true;
}

// `written` may be exactly one or more of the states in `tensors`. Sets `same` if it is.
static bool check_same_or_apart(const fo_tensor* written, const fo_attention_states* parts,
                                const fo_tensor* tensors, bool* same, fo_error* error) {
  for (int i = 0; i < parts->count; ++i) {
    const fo_tensor* whole = &tensors[i];
    if (!fo_tensors_overlap(written, whole)) continue;
    *same = true;
    fo_tensor part = *whole;
    const bool stacked = parts->dim >= 0;
    part.ndim -= stacked;
    for (int d = parts->dim; stacked && d < part.ndim; ++d) {
      part.shape[d] = whole->shape[d + 1];
      part.strides[d] = whole->strides[d + 1];
    }
    for (int64_t p = 0; p < (stacked ? whole->shape[parts->dim] : 1); ++p) {
      if (stacked) part.data = whole->data + p * whole->strides[parts->dim];
      if (!fo_check_apart(written, &part, true, error)) return false;
    }
  }
  return true;
}

static bool check_result(const fo_attention_states* parts, const fo_attention_states* result,
                         fo_merge_job* job, fo_error* error) {
  bool same_values = false;
  if (!fo_check_writable(result->values, error) || !fo_check_writable(result->lses, error) ||
      !fo_check_apart(result->values, result->lses, false, error) ||
      !check_same_or_apart(result->values, parts, parts->values, &same_values, error) ||
      !check_same_or_apart(result->lses, parts, parts->lses, &job->in_place, error)) {
    return false;
  }
  for (int i = 0; i < parts->count; ++i) {
    if (!fo_check_apart(result->values, &parts->lses[i], false, error) ||
        !fo_check_apart(result->lses, &parts->values[i], false, error)) {
      return false;
    }
  }
  return true;
}

static bool check_gradients(const fo_attention_states* gradients, const fo_merge_job* job,
                            fo_error* error) {
  for (int i = 0; gradients->lses && i < gradients->count; ++i) {
    if (gradients->lses[i].dtype != (job->wide ? FO_F64 : FO_F32)) {
      return fo_fail(error, FO_ERROR_ARGUMENT,
                     "an LSE's gradient has the wrong dtype: expected float%d",
                     job->wide ? 64 : 32);
    }
  }
  return true;
}

static bool plan_and_run(const fo_merge_job* job, const fo_backend* backend, int device,
                         fo_host* host, fo_error* error) {
  fo_limits limits;
  fo_merge_plan plan;
  fo_launch launch;
  if (!fo_usable_limits(host, backend, device, &limits, error) ||
      !fo_plan_merge(job, &limits, &host->overrides->request, &plan, error) ||
      !fo_prepare_launch(host, device, plan.workspace_bytes, &launch, error)) {
    return false;
  }
  if (host->overrides->records) {
    host->overrides->last_plan = (fo_plan){.access = plan.access,
                                           .threads = plan.threads,
                                           .lanes = plan.part_lanes,
                                           .splits = plan.splits,
                                           .blocks = plan.blocks,
                                           .workspace_bytes = plan.workspace_bytes};
  }
  host->suspend(host);
  const bool ran = backend->run_merge(job, &plan, &launch, error);
  host->resume(host);
  return ran;
}

static bool run(const fo_merge_operator* op, const fo_merge_roles* roles, double base,
                fo_host* host, fo_error* error) {
  const fo_device device = roles->states[0]->values->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_merge_job job = {.op = *op};
  if (!backend || !check_roles(roles, base, &job, error)) return false;
  if (op->is_gradient ? !check_gradients(roles->states[2], &job, error)
                      : !check_result(roles->states[0], roles->states[1], &job, error)) {
    return false;
  }
  int64_t* table = malloc((size_t)fo_most_table_words(roles) * sizeof *table);
  if (!table) return fo_fail(error, FO_ERROR_MEMORY, "no memory to describe %d parts", job.parts);
  fo_write_merge_table(roles, table, &job);
  const bool ran = job.rows == 0 || plan_and_run(&job, backend, device.index, host, error);
  free(table);
  return ran;
}

bool fo_merge_attention(const fo_attention_states* parts, double base,
                        const fo_attention_states* result, fo_host* host, fo_error* error) {
  return run(&fo_merge_attention_op, &(fo_merge_roles){2, {parts, result}}, base, host, error);
}

bool fo_merge_attention_backward(const fo_attention_states* parts, double base,
                                 const fo_attention_states* upstream,
                                 const fo_attention_states* gradients, fo_host* host,
                                 fo_error* error) {
  return run(&fo_merge_attention_backward_op, &(fo_merge_roles){3, {parts, upstream, gradients}},
             base, host, error);
}
