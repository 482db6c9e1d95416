#include "ops/slices/softmax.h"

bool fo_softmax(const fo_scores* scores, uint64_t reduced, bool log, const fo_tensor* result,
                fo_host* host, fo_error* error) {
  fo_slice_call call = fo_call_on(FO_SOFTMAX, scores, reduced);
  call.log = log;
  call.operands[FO_OUTPUT] = result;
  return fo_run_slice_call(&call, host, error);
}

bool fo_softmax_backward(const fo_tensor* result, const fo_tensor* mask, uint64_t reduced, bool log,
                         const fo_tensor* upstream, fo_multiplier factor, const fo_tensor* gradient,
                         fo_host* host, fo_error* error) {
  const fo_scores forward = {.input = result, .scale = {NULL, 1}, .mask = mask};
  fo_slice_call call = fo_call_on(FO_SOFTMAX_BACKWARD, &forward, reduced);
  call.log = log;
  call.factor = factor.number;
  call.operands[FO_FACTOR] = factor.tensor;
  call.operands[FO_UPSTREAM] = upstream;
  call.operands[FO_OUTPUT] = gradient;
  return fo_run_slice_call(&call, host, error);
}
