// The steps that the slice operators share: validate, lay out, plan and run.
#ifndef FUSEDOPS_OPS_SLICES_SLICES_H
#define FUSEDOPS_OPS_SLICES_SLICES_H

#include "ops/host.h"

// A multiplier: the tensor if there is one, else the number.
typedef struct {
  const fo_tensor* tensor;
  double number;
} fo_multiplier;

// input * scale + bias where mask is true, all broadcast together. Bias and mask may be null.
typedef struct {
  const fo_tensor* input;
  fo_multiplier scale;
  const fo_tensor* bias;
  const fo_tensor* mask;
} fo_scores;

// FO_PER_SLICE has the broadcast shape with the reduced dims dropped or set to 1.
// FO_STATS is (2, ...) over that shape: maxima, then sums.
typedef struct {
  fo_kernel kernel;
  bool log;
  uint64_t reduced;  // bit d marks dim d of the broadcast shape
  double scale, factor;
  const fo_tensor* operands[FO_OPERANDS];
} fo_slice_call;

static inline fo_slice_call fo_call_on(fo_kernel kernel, const fo_scores* scores,
                                       uint64_t reduced) {
  return (fo_slice_call){
      .kernel = kernel,
      .reduced = reduced,
      .scale = scores->scale.number,
      .factor = 1,
      .operands = {[FO_INPUT] = scores->input,
                   [FO_SCALE] = scores->scale.tensor,
                   [FO_BIAS] = scores->bias,
                   [FO_MASK] = scores->mask},
  };
}

bool fo_run_slice_call(const fo_slice_call* call, fo_host* host, fo_error* error);

#endif
