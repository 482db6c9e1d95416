// The slice operators' work that goes to core/sums/job.h: the gradients of broadcast operands, and
// logsumexp where it has the form of a matrix product.
#ifndef FUSEDOPS_OPS_SLICES_SUMS_H
#define FUSEDOPS_OPS_SLICES_SUMS_H

#include "core/sums/job.h"
#include "ops/slices/slices.h"

// As fo_slice_call, where the names are the same.
typedef struct {
  fo_sum_kind kind;
  const fo_tensor* source;  // logsumexp's input, or a softmax's result
  const fo_tensor* input;   // a softmax needs it only for the scale's gradient
  fo_multiplier scale;
  const fo_tensor *bias, *mask;
  uint64_t reduced;
  const fo_tensor* stats;  // for a softmax, room for one number a slice
  const fo_tensor* upstream;
  // Null if not wanted. Each has the broadcast shape, but for size 1 in the dims to sum over.
  const fo_tensor *to_input, *to_scale, *to_bias;
} fo_sums_call;

// With no scores at all, it writes nothing.
bool fo_sum_gradients(const fo_sums_call* call, fo_host* host, fo_error* error);

typedef enum { FO_PASSED_OVER, FO_RAN, FO_WENT_WRONG } fo_attempt;

// For a job of logsumexp with a bias, and no other tensor beside its input.
fo_attempt fo_try_log_product(const fo_slice_job* slices, const fo_backend* backend, int device,
                              fo_host* host, fo_error* error);

#endif
