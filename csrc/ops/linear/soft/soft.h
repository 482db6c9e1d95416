// linear_divergence, and linear_cross_entropy against probabilities.
#ifndef FUSEDOPS_OPS_LINEAR_SOFT_SOFT_H
#define FUSEDOPS_OPS_LINEAR_SOFT_SOFT_H

#include "ops/linear/linear.h"
#include "ops/soft/soft.h"

typedef struct {
  // Its index is an int32 for each token: 0, which is its ignore_index, for one that is masked out.
  // Its tensors of the tokens' shape are evenly spaced, and it has no stats and no ranks.
  fo_linear_call student;
  fo_soft_options options;
  bool is_masked;

  const fo_tensor *teacher_input, *teacher_weight, *teacher_bias;
  fo_dtype teacher_dtype;  // of its product

  // With no teacher: (*T, classes). The gradient is contiguous, and only backward makes it.
  const fo_tensor *probabilities, *of_probabilities;
} fo_soft_linear_call;

// As fo_linear_workspace and fo_linear_run.
bool fo_soft_linear_workspace(const fo_soft_linear_call* call, fo_linear_needs* needs,
                              fo_host* host, fo_error* error);
bool fo_soft_linear_run(const fo_soft_linear_call* call, const fo_tensor* workspace, fo_host* host,
                        fo_error* error);

#endif
