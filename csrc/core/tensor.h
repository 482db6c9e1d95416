// A borrowed view of a caller's array.
#ifndef FUSEDOPS_CORE_TENSOR_H
#define FUSEDOPS_CORE_TENSOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define FO_MAX_DIMS 64

typedef enum { FO_F16, FO_BF16, FO_F32, FO_F64, FO_BOOL, FO_I32, FO_I64, FO_OTHER_DTYPE } fo_dtype;

typedef enum { FO_CPU, FO_CUDA, FO_OTHER_DEVICE } fo_device_kind;

typedef struct {
  fo_device_kind kind;
  int index;
} fo_device;

typedef struct {
  const char* name;  // of the argument, for messages
  char* data;
  fo_dtype dtype;
  fo_device device;
  bool read_only;
  int ndim;
  int64_t shape[FO_MAX_DIMS];
  int64_t strides[FO_MAX_DIMS];  // in bytes; zero and negative are allowed
} fo_tensor;

#define FO_IS_16_BITS(dtype) ((dtype) == FO_F16 || (dtype) == FO_BF16)

static inline int fo_itemsize(fo_dtype dtype) {
  if (dtype == FO_F64 || dtype == FO_I64) return 8;
  return dtype == FO_F32 || dtype == FO_I32 ? 4 : FO_IS_16_BITS(dtype) ? 2 : 1;
}

static inline bool fo_is_float(fo_dtype dtype) {
  return FO_IS_16_BITS(dtype) || dtype == FO_F32 || dtype == FO_F64;
}

// From the host's memory, at any alignment.
static inline int64_t fo_load_index(const char* from, fo_dtype dtype) {
  int32_t narrow;
  int64_t index;
  if (dtype == FO_I32) {
    memcpy(&narrow, from, sizeof narrow);
    return narrow;
  }
  memcpy(&index, from, sizeof index);
  return index;
}

static inline bool fo_is_empty(const fo_tensor* tensor) {
  for (int d = 0; d < tensor->ndim; ++d) {
    if (tensor->shape[d] == 0) return true;
  }
  return false;
}

#endif
