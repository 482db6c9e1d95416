#include "ops/slices/frame.h"

#include "core/integers.h"
#include "ops/checks.h"

static bool broadcast_into(fo_frame* frame, const fo_tensor* tensor, int operand, fo_error* error) {
  for (int d = 0; d < tensor->ndim; ++d) {
    fo_dim* dim = &frame->dims[frame->ndim - tensor->ndim + d];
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

static bool check_count(const fo_frame* frame, fo_error* error) {
  int64_t count = 1;
  for (int d = 0; d < frame->ndim; ++d) {
    if (__builtin_mul_overflow(count, fo_max(frame->dims[d].size, 1), &count) || count >> 56 != 0) {
      return fo_fail(error, FO_ERROR_ARGUMENT,
                     "input broadcasts to 2^56 elements or more: expected fewer");
    }
  }
  return true;
}

bool fo_build_frame(const fo_tensor* const* tensors, uint32_t shaping, fo_frame* frame,
                    fo_error* error) {
  frame->ndim = 0;
  for (int operand = 0; shaping >> operand != 0; ++operand) {
    if (shaping >> operand & 1 && tensors[operand])
      frame->ndim = (int)fo_max(frame->ndim, tensors[operand]->ndim);
  }
  for (int d = 0; d < frame->ndim; ++d) frame->dims[d] = (fo_dim){.size = 1};
  for (int operand = 0; shaping >> operand != 0; ++operand) {
    if (!(shaping >> operand & 1) || !tensors[operand]) continue;
    if (!broadcast_into(frame, tensors[operand], operand, error)) return false;
  }
  return check_count(frame, error);
}

bool fo_place_exact(fo_frame* frame, const fo_tensor* tensor, int operand, uint64_t reduced,
                    bool paired, fo_error* error) {
  const int leading = paired;
  const bool keeps_dims = tensor->ndim - leading == frame->ndim;
  int64_t shape[FO_MAX_DIMS + 1];
  shape[0] = 2;
  int ndim = leading;
  for (int d = 0; d < frame->ndim; ++d) {
    if (reduced >> d & 1) {
      if (keeps_dims) shape[ndim++] = 1;
      continue;
    }
    if (ndim < tensor->ndim) frame->dims[d].stride[operand] = tensor->strides[ndim];
    shape[ndim++] = frame->dims[d].size;
  }
  return fo_check_shape(tensor, shape, ndim, error);
}
