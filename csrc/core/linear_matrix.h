// Two dims of a tensor: all that the steps of a linear form work on.
#ifndef FUSEDOPS_CORE_LINEAR_MATRIX_H
#define FUSEDOPS_CORE_LINEAR_MATRIX_H

#include "core/integers.h"
#include "core/tensor.h"

// All zero for one that a call does not have.
typedef struct {
  const fo_tensor* owner;  // in whose memory it lies
  char* data;
  fo_dtype dtype;
  int64_t rows, columns;
  int64_t row_step, column_step;  // in bytes
} fo_matrix;

// One whose rows are several dims that don't coalesce. Its row_step is that of the outermost.
typedef struct {
  fo_matrix matrix;
  int inner_dims;
  struct {
    int64_t size, step;
  } inner[FO_MAX_DIMS];  // from the innermost outwards
} fo_nested_matrix;

static inline fo_matrix fo_transposed(fo_matrix m) {
  const fo_matrix result = {m.owner, m.data, m.dtype, m.columns, m.rows, m.column_step, m.row_step};
  return result;
}

static inline fo_matrix fo_rows_of(fo_matrix m, int64_t first, int64_t count) {
  if (m.data) m.data += first * m.row_step;
  m.rows = count;
  return m;
}

static inline fo_matrix fo_columns_of(fo_matrix m, int64_t first, int64_t count) {
  return fo_transposed(fo_rows_of(fo_transposed(m), first, count));
}

static inline bool fo_has_dense_rows(fo_matrix m) {
  const int itemsize = fo_itemsize(m.dtype);
  return (m.columns == 1 || m.column_step == itemsize) &&
         (m.rows == 1 || m.row_step >= m.columns * itemsize);
}

// Whether cuBLAS can take it as it lies.
static inline bool fo_is_dense(fo_matrix m) {
  return fo_has_dense_rows(m) || fo_has_dense_rows(fo_transposed(m));
}

// Elements from one dense row to the next.
static inline int64_t fo_pitch(fo_matrix m) {
  return fo_max(m.row_step / fo_itemsize(m.dtype), m.columns);
}

#endif
