// Validates, lays out, plans and runs any of core/slice_operators.h, by its traits.
#ifndef FUSEDOPS_OPS_SLICES_SLICES_H
#define FUSEDOPS_OPS_SLICES_SLICES_H

#include "ops/host.h"

// A multiplier: the tensor if there is one, else the number.
typedef struct {
  const fo_tensor* tensor;
  double number;
} fo_multiplier;

// A tensor that the operator's traits leave out, or that a call does not have, is null.
typedef struct {
  // The scores: input * scale + bias where mask is true, all broadcast together.
  const fo_tensor* input;
  fo_multiplier scale;
  const fo_tensor* bias;
  const fo_tensor* mask;
  uint64_t reduced;  // bit d marks dim d of the broadcast shape

  // A tensor with a value for each slice has that shape with the reduced dims dropped or set to 1.
  const fo_tensor* stats;  // (2, ...) over such a shape: maxima, then sums
  const fo_tensor* upstream;
  fo_multiplier factor;
  const fo_tensor* result;

  const fo_tensor* weights;  // broadcast with the input
  const fo_tensor* signs;    // one for each slice
} fo_slice_call;

bool fo_run_slice_operator(const fo_slice_operator* op, const fo_slice_call* call, fo_host* host,
                           fo_error* error);

#endif
