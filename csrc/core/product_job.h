// The rest of a linear loss on a GPU: its matrix products, and the last step of its gradients.
#ifndef FUSEDOPS_CORE_PRODUCT_JOB_H
#define FUSEDOPS_CORE_PRODUCT_JOB_H

#include <stddef.h>

#include "core/tensor.h"

// Row after row, or with `transposed` column after column, `pitch` elements apart.
typedef struct {
  char* data;
  int64_t pitch;
  bool transposed;
} fo_matrix;

// result = left @ right + bias, or result += left @ right. Sums are in fp32 at least.
typedef struct {
  int64_t rows, columns, depth;
  fo_matrix left, right, result;  // the result is never transposed
  const char* bias;               // dense, one for each column, in the result's dtype; or null
  fo_dtype dtype, result_dtype;
  bool accumulates, tf32;
  char* workspace;
  size_t workspace_bytes;
} fo_product_job;

// values *= *factor, which is fp64 for fp64 values and else fp32. A factor of 1 moves no memory.
typedef struct {
  char* values;  // dense, and aligned to 16 bytes
  int64_t count;
  fo_dtype dtype;
  const char* factor;
} fo_rescale_job;

#endif
