#include "ops/checks.h"

#include <float.h>
#include <math.h>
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

static bool holds(fo_dtype dtype, fo_contents contents) {
  if (contents == FO_INDICES) return dtype == FO_I32 || dtype == FO_I64;
  return contents == FO_BOOLS ? dtype == FO_BOOL : fo_is_float(dtype);
}

bool fo_check_operand(const fo_tensor* tensor, const fo_tensor* first, fo_contents wanted,
                      fo_error* error) {
  static const char* const names[] = {[FO_FLOATS] = "float16, bfloat16, float32 or float64",
                                      [FO_BOOLS] = "bool",
                                      [FO_INDICES] = "int64 or int32"};
  if (tensor->device.kind != first->device.kind || tensor->device.index != first->device.index) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s is on %s: expected %s, the device of %s",
                   tensor->name, device_phrase(tensor->device).text,
                   device_phrase(first->device).text, first->name);
  }
  if (!holds(tensor->dtype, wanted)) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "%s has an unsupported dtype: expected %s",
                   tensor->name, names[wanted]);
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

bool fo_check_stats_dtype(const fo_tensor* tensor, bool wide, fo_error* error) {
  return tensor->dtype == (wide ? FO_F64 : FO_F32) ||
         fo_fail(error, FO_ERROR_ARGUMENT, "%s has the wrong dtype: expected float%d", tensor->name,
                 wide ? 64 : 32);
}

bool fo_check_like_stats(const fo_tensor* tensor, const fo_tensor* stats, bool holds_classes,
                         fo_error* error) {
  if (!fo_require(stats != NULL, "stats beside details and the scale's gradient", error) ||
      !fo_check_operand(tensor, stats, holds_classes ? FO_INDICES : FO_FLOATS, error) ||
      !(holds_classes ? fo_require(tensor->dtype == FO_I64, "int64 for classes", error)
                      : fo_check_stats_dtype(tensor, stats->dtype == FO_F64, error)) ||
      !fo_check_shape(tensor, stats->shape + 1, stats->ndim - 1, error)) {
    return false;
  }
  const int64_t ratio = fo_itemsize(tensor->dtype) / fo_itemsize(stats->dtype);
  bool is_alike = true;
  for (int d = 0; !fo_is_empty(tensor) && d < tensor->ndim; ++d)
    is_alike &= tensor->shape[d] == 1 || tensor->strides[d] == stats->strides[d + 1] * ratio;
  return fo_require(is_alike, "details and the scale's gradient laid out as the stats", error);
}

static bool check_fits_fp32(const char* name, double number, double least, fo_error* error) {
  return number == 0 || (fabs(number) >= least && fabs(number) <= FLT_MAX) ||
         fo_fail(error, FO_ERROR_VALUE,
                 "%s is %g: expected a size from %g to %g, or float64 logits", name, number, least,
                 FLT_MAX);
}

bool fo_check_factor(const char* name, double number, bool wide, fo_error* error) {
  return wide || check_fits_fp32(name, number, 0, error);
}

bool fo_check_invertible(const char* name, double number, bool wide, fo_error* error) {
  if (!wide) return check_fits_fp32(name, number, FLT_MIN, error);
  return number == 0 || number >= DBL_MIN ||
         fo_fail(error, FO_ERROR_VALUE, "%s is %g: expected %g or more", name, number, DBL_MIN);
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

bool fo_check_indices(const fo_tensor* indices, int64_t classes, const int64_t* ignored,
                      fo_error* error) {
  if (fo_is_empty(indices)) return true;
  int64_t position[FO_MAX_DIMS] = {0};
  const char* at = indices->data;
  const int64_t padding = ignored ? *ignored : 0;
  for (const int last = indices->ndim - 1;;) {
    // Past the good ones of the innermost dim, in a loop that keeps its count in a register.
    if (last >= 0) {
      int64_t i = position[last];
      for (; i + 1 < indices->shape[last]; ++i, at += indices->strides[last]) {
        const int64_t index = fo_load_index(at, indices->dtype);
        // Padding counts as class 0, without a branch: it may be scattered.
        if ((uint64_t)(index & -(int64_t)(index != padding)) >= (uint64_t)classes) break;
      }
      position[last] = i;
    }
    const int64_t index = fo_load_index(at, indices->dtype);
    if ((index < 0 || index >= classes) && !(ignored && index == *ignored)) {
      return fo_fail(error, FO_ERROR_INDEX,
                     "%s[%s] is %lld, which is out of bounds: expected 0 to %lld%s", indices->name,
                     shape_phrase(position, indices->ndim).text, (long long)index,
                     (long long)classes - 1, ignored ? ", or ignore_index" : "");
    }
    int d = indices->ndim - 1;
    for (; d >= 0 && position[d] + 1 == indices->shape[d]; --d) {
      at -= position[d] * indices->strides[d];
      position[d] = 0;
    }
    if (d < 0) return true;
    ++position[d];
    at += indices->strides[d];
  }
}
