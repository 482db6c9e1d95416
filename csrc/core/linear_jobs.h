// What a linear form asks of a back end, beside the passes over logits. No job is empty.
#ifndef FUSEDOPS_CORE_LINEAR_JOBS_H
#define FUSEDOPS_CORE_LINEAR_JOBS_H

#include <stddef.h>

#include "core/linear_matrix.h"

// result = left @ right + bias, or result += left @ right. Sums are in fp32 at least.
typedef struct {
  fo_matrix left, right;  // dense, in one dtype
  fo_matrix bias;         // one dense row in the result's dtype, or none
  fo_matrix result;       // dense rows, in that dtype or in fp32
  bool accumulates, tf32;
  char* workspace;
  size_t workspace_bytes;
} fo_product_job;

// Rows from one matrix to another, which may have another float dtype. Row i of the job is row
// `first + i` of `from` and row i of `to`, unless a column of int64 names another.
typedef struct {
  int64_t rows, first;
  fo_nested_matrix from;  // if there is none, every value is `fill`
  fo_matrix to;
  fo_matrix from_rows, to_rows;
  fo_matrix targets;  // if given, a row whose target is ignored gets `fill` too
  int64_t ignore_index;
  double fill;
  fo_matrix factor;  // one number that multiplies what is copied. In place, 1 moves no memory.
} fo_copy_job;

// total = the sum of each column, or total += that.
typedef struct {
  fo_matrix values;  // dense rows that are aligned and padded to 16 bytes
  fo_matrix total;   // one dense row: fp64 for fp64 values, and else fp32
  bool accumulates;
  // Only on a GPU. Each row is times its factor, and is not read if that is 0. A total of several
  // rows has the sums of as many even parts of the rows.
  const float* factors;
} fo_column_sum_job;

// The numbers with which a mean or a sum forms its gradients before its upstream gradient is known.
// In fp16, a gain in that one's place lifts the logits' gradient to the top of the range.
enum { FO_GAIN, FO_DIVISOR, FO_INVERSE_UNIT, FO_GAIN_NUMBERS };

typedef struct {
  fo_matrix targets, class_weight, token_weights,
      scales;  // columns; all but the first may be absent
  int64_t ignore_index;
  bool averages, lifts;
  double scale, z_loss;  // their sizes
  fo_matrix numbers;     // a dense row of FO_GAIN_NUMBERS, in fp32 or fp64
  fo_matrix unit;        // alike: the factor that is left to apply, for an upstream gradient of 1
} fo_gain_job;

#endif
