// One validated sum over a broadcast shape, of terms that are never stored together.
#ifndef FUSEDOPS_CORE_SUMS_JOB_H
#define FUSEDOPS_CORE_SUMS_JOB_H

#include "core/backend.h"

// FO_INPUT is a slice operator's input, or a softmax's result. FO_OUTPUT, if it is there, gets each
// term times the scale: the gradient of an input that is not broadcast.
enum {
  FO_SUM_UPSTREAM = FO_SECOND_INPUT,
  FO_SUM_MAX,   // of each slice
  FO_SUM_NORM,  // each slice's sum: of exponentials, or for a softmax of its upstream gradient
  FO_SUM_SCALE,
  FO_SUM_BIAS,
  FO_SUM_MASK,
  FO_SUM_FACTOR,  // multiplies each term that is not 0 on its way into the total
  FO_SUM_TOTAL,
  FO_SUM_OPERANDS,
};

typedef enum {
  // The terms are the scores' gradient. The layout's reduced dims are the ones summed over.
  FO_LOGSUMEXP_TERMS,
  FO_SOFTMAX_TERMS,
  FO_LOG_SOFTMAX_TERMS,
  FO_UPSTREAM_TERMS,  // that operand as it is, as for a softmax's norms

  // Input and bias are each broadcast over a dim of the other's, like the factors of a matrix
  // product. The layout's reduced dims are the slices'. Only a GPU gets these.
  FO_LOG_PRODUCT,            // logsumexp to the total, and the maxima and norms if there is room
  FO_LOG_PRODUCT_GRADIENTS,  // the input's to the output and the bias's to the total, if wanted
} fo_sum_kind;

struct fo_sum_job {
  fo_sum_kind kind;
  double scale, factor;  // numbers that stand in for the operands of those names
  fo_operands operands;
};

#endif
