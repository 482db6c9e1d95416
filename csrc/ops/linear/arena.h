// Hands out the workspace. A size query gives it one with no memory.
#ifndef FUSEDOPS_OPS_LINEAR_ARENA_H
#define FUSEDOPS_OPS_LINEAR_ARENA_H

#include "ops/linear/loop.h"

enum { FO_ARENA_ALIGNMENT = 256 };  // that cuBLAS wants of its workspace

typedef struct {
  const fo_tensor* memory;
  int64_t used;
} fo_arena;

static inline fo_matrix fo_reserve_pitched(fo_arena* a, int64_t rows, int64_t columns,
                                           int64_t pitch, fo_dtype dtype) {
  const int itemsize = fo_itemsize(dtype);
  char* data = a->memory->data ? a->memory->data + a->used : NULL;
  a->used += fo_ceil_div(rows * pitch * itemsize, FO_ARENA_ALIGNMENT) * FO_ARENA_ALIGNMENT;
  return (fo_matrix){a->memory, data, dtype, rows, columns, pitch * itemsize, itemsize};
}

static inline fo_matrix fo_reserve(fo_arena* a, int64_t rows, int64_t columns, fo_dtype dtype) {
  return fo_reserve_pitched(a, rows, columns, columns, dtype);
}

static inline fo_matrix fo_reserve_padded(fo_arena* a, int64_t rows, int64_t columns,
                                          fo_dtype dtype) {
  return fo_reserve_pitched(a, rows, columns, fo_padded(columns, fo_itemsize(dtype)), dtype);
}

// A row for each token, with neighbouring tokens side by side as the kernels want their stats.
static inline fo_matrix fo_reserve_fields(fo_arena* a, int64_t tokens, int64_t fields,
                                          fo_dtype dtype) {
  return fo_transposed(fo_reserve(a, fields, tokens, dtype));
}

// The gradient itself, if it can be summed in its own dtype.
static inline fo_matrix fo_sum_for(fo_arena* a, const fo_tensor* gradient, fo_dtype dtype) {
  const fo_matrix own = fo_matrix_of(gradient);
  return own.dtype == dtype ? own : fo_reserve(a, own.rows, own.columns, dtype);
}

// workspace.c. The second needs the loop's chunks, or its plan for the fused head.
fo_chunk_job fo_chunk_job_of(const fo_loop* loop);
void fo_lay_out_products(fo_arena* a, fo_loop* loop);

// fused_workspace.c: all that the fused route holds for its chunks and for the head.
void fo_lay_out_fused(fo_arena* a, fo_loop* loop);

#endif
