#include "ops/checks.h"

#include <stdio.h>

#include "core/overlap.h"

typedef struct {
  char text[96];
} phrase;

static phrase device_phrase(fo_device device) {
  phrase result;
  (void)snprintf(result.text, sizeof result.text, device.kind == FO_CUDA ? "cuda:%d" : "cpu",
                 device.index);
  return result;
}

static phrase shape_phrase(const int64_t* shape, int ndim) {
  phrase result = {""};
  size_t used = 0;
  for (int d = 0; d < ndim && used < sizeof result.text; ++d) {
    used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%lld",
                             d > 0 ? ", " : "", (long long)shape[d]);
  }
  return result;
}

bool fo_check_operand(const fo_tensor* tensor, const fo_tensor* first, bool wants_bool,
                      fo_error* error) {
  if (tensor->device.kind != first->device.kind || tensor->device.index != first->device.index) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s is on %s: expected %s, the device of %s",
                   tensor->name, device_phrase(tensor->device).text,
                   device_phrase(first->device).text, first->name);
  }
  if (wants_bool ? tensor->dtype != FO_BOOL : !fo_is_float(tensor->dtype)) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s has an unsupported dtype: expected %s",
                   tensor->name, wants_bool ? "bool" : "float16, bfloat16, float32 or float64");
  }
  if (tensor->data == NULL && !fo_is_empty(tensor)) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s has elements but no memory: expected real data",
                   tensor->name);
  }
  const int itemsize = fo_itemsize(tensor->dtype);
  if (tensor->device.kind == FO_CUDA && ((uintptr_t)tensor->data & (itemsize - 1U)) != 0) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "%s starts at address %p: on CUDA, expected a multiple of its item size, %d",
                   tensor->name, (void*)tensor->data, itemsize);
  }
  return true;
}

bool fo_check_writable(const fo_tensor* tensor, fo_error* error) {
  if (tensor->read_only) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s is read-only: expected a writable array",
                   tensor->name);
  }
  if (fo_overlaps_itself(tensor)) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "%s has elements that share memory: expected a place for each result",
                   tensor->name);
  }
  return true;
}

bool fo_check_apart(const fo_tensor* written, const fo_tensor* read, bool in_place,
                    fo_error* error) {
  if ((in_place && fo_same_view(written, read)) || !fo_tensors_overlap(written, read)) return true;
  return fo_fail(error, FO_ERROR_ARGUMENT, "%s overlaps %s: expected separate memory%s",
                 written->name, read->name, in_place ? ", or the very same view" : "");
}

bool fo_check_shape(const fo_tensor* tensor, const int64_t* shape, int ndim, fo_error* error) {
  bool same = tensor->ndim == ndim;
  for (int d = 0; same && d < ndim; ++d) same = tensor->shape[d] == shape[d];
  return same ||
         fo_fail(error, FO_ERROR_ARGUMENT, "%s has shape [%s]: expected [%s]", tensor->name,
                 shape_phrase(tensor->shape, tensor->ndim).text, shape_phrase(shape, ndim).text);
}
