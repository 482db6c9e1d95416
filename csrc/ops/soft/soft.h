// Cross entropy against probabilities, and the divergences from a teacher, on logits.
#ifndef FUSEDOPS_OPS_SOFT_SOFT_H
#define FUSEDOPS_OPS_SOFT_SOFT_H

#include "core/soft/job.h"
#include "ops/host.h"

// T is the logits' shape without `dim`. A tensor that a call does not have is null.
typedef struct {
  fo_soft_options options;
  const fo_tensor* logits;
  int64_t dim;
  const fo_tensor* target;        // as the logits
  const fo_tensor* class_weight;  // (classes)
  const fo_tensor* class_mask;    // broadcasts to the logits
  // T, or one number for all tokens.
  const fo_tensor *scale, *token_weight, *token_mask, *class_count;

  // Forward's results. The loss is T, or has no dims.
  const fo_tensor *loss, *count;
  const fo_tensor* details[FO_DETAILS];  // T
  const fo_tensor* stats;                // (fields, *T), which only a call that `measures` writes
  bool measures;

  // With an upstream gradient, which is T or one number, the call differentiates. It can't then
  // also write each token's loss.
  const fo_tensor *upstream, *divisor;
  const fo_tensor *gradient, *target_gradient;  // the first may be the logits themselves
  const fo_tensor* scale_gradient;              // T

  // For the linear forms: as in fo_soft_extras. In slabs, the gradient's strides are a slab's.
  double* carried;
  const int32_t* end;
  int64_t first, slab_step;
  const char* tile_sums[2];
  int tiles;
} fo_soft_call;

// Refuses the numbers that the arithmetic can't hold.
bool fo_check_soft_options(const fo_soft_options* options, bool wide, fo_error* error);

bool fo_soft_run(const fo_soft_call* call, fo_host* host, fo_error* error);

#endif
