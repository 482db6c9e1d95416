#include "ops/linear/products.h"

#include "core/integers.h"
#include "ops/checks.h"

static const fo_backend* find_gpu_backend(const fo_host* host, fo_device device, fo_error* error) {
  const fo_backend* backend = fo_find_backend(host, device, error);
  if (backend != &fo_cpu_backend) return backend;
  fo_fail(error, FO_ERROR_DEVICE, "input is on the CPU: expected a CUDA device");
  return NULL;
}

static bool is_dense_along(const fo_tensor* tensor, int dim) {
  return tensor->shape[dim] == 1 || tensor->strides[dim] == fo_itemsize(tensor->dtype);
}

static bool take_matrix(const fo_tensor* tensor, int64_t rows, int64_t columns,
                        const fo_tensor* first, fo_matrix* matrix, fo_error* error) {
  const int64_t shape[] = {rows, columns};
  if (!fo_check_operand(tensor, first, FO_FLOATS, error) ||
      !fo_check_shape(tensor, shape, 2, error)) {
    return false;
  }
  for (int outer = 0; outer < 2 && !fo_is_empty(tensor); ++outer) {
    const int64_t pitch = tensor->strides[outer] / fo_itemsize(tensor->dtype);
    const int64_t run = shape[1 - outer];
    if (is_dense_along(tensor, 1 - outer) && (pitch >= run || shape[outer] == 1)) {
      *matrix = (fo_matrix){tensor->data, fo_max(pitch, run), outer == 1};
      return true;
    }
  }
  return fo_fail(error, FO_ERROR_ARGUMENT, "%s is empty or strided: expected dense rows or columns",
                 tensor->name);
}

static bool build_product(const fo_product_call* call, fo_product_job* job, fo_error* error) {
  const fo_tensor* left = call->left;
  const fo_tensor* result = call->result;
  const fo_tensor* bias = call->bias;
  if (left->ndim != 2 || result->ndim != 2 || call->workspace->ndim != 1) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "a product's operand has the wrong number of dims");
  }
  *job = (fo_product_job){.rows = left->shape[0],
                          .columns = result->shape[1],
                          .depth = left->shape[1],
                          .bias = bias ? bias->data : NULL,
                          .dtype = left->dtype,
                          .result_dtype = result->dtype,
                          .accumulates = call->accumulates,
                          .tf32 = call->tf32,
                          .workspace = call->workspace->data,
                          .workspace_bytes = (size_t)call->workspace->shape[0]};
  if (!take_matrix(left, job->rows, job->depth, left, &job->left, error) ||
      !take_matrix(call->right, job->depth, job->columns, left, &job->right, error) ||
      !take_matrix(result, job->rows, job->columns, left, &job->result, error) ||
      (bias && !(fo_check_operand(bias, left, FO_FLOATS, error) &&
                 fo_check_shape(bias, &job->columns, 1, error)))) {
    return false;
  }
  const bool fits = !job->result.transposed && call->right->dtype == job->dtype &&
                    (!bias || (bias->dtype == result->dtype && is_dense_along(bias, 0)));
  return fits || fo_fail(error, FO_ERROR_ARGUMENT, "a product's dtypes or strides do not match");
}

bool fo_multiply(const fo_product_call* call, fo_host* host, fo_error* error) {
  const fo_device device = call->left->device;
  const fo_backend* backend = find_gpu_backend(host, device, error);
  fo_product_job job;
  if (!backend || !build_product(call, &job, error)) return false;
  const fo_launch launch = {device.index, host->stream, NULL};
  host->suspend(host);
  const bool ran = backend->run_product(&job, &launch, error);
  host->resume(host);
  return ran;
}

bool fo_rescale(const fo_tensor* values, const fo_tensor* factor, fo_host* host, fo_error* error) {
  const fo_backend* backend = find_gpu_backend(host, values->device, error);
  if (!backend || !fo_check_operand(values, values, FO_FLOATS, error) ||
      !fo_check_operand(factor, values, FO_FLOATS, error) ||
      !fo_check_shape(factor, NULL, 0, error)) {
    return false;
  }
  if (fo_is_empty(values)) return true;
  if (values->ndim != 1 || !is_dense_along(values, 0) ||
      (uintptr_t)values->data % FO_VECTOR_BYTES != 0 ||
      factor->dtype != (values->dtype == FO_F64 ? FO_F64 : FO_F32)) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "a rescaling's dtypes or strides do not match");
  }
  const fo_rescale_job job = {values->data, values->shape[0], values->dtype, factor->data};
  const fo_launch launch = {values->device.index, host->stream, NULL};
  host->suspend(host);
  const bool ran = backend->run_rescale(&job, &launch, error);
  host->resume(host);
  return ran;
}
