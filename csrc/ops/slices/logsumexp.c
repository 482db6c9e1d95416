#include "ops/slices/logsumexp.h"

bool fo_logsumexp(const fo_scores* scores, uint64_t reduced, const fo_tensor* result,
                  const fo_tensor* stats, fo_host* host, fo_error* error) {
  fo_slice_call call = fo_call_on(FO_LOGSUMEXP, scores, reduced);
  call.operands[FO_PER_SLICE] = result;
  call.operands[FO_STATS] = stats;
  return fo_run_slice_call(&call, host, error);
}

bool fo_logsumexp_backward(const fo_scores* scores, uint64_t reduced, const fo_tensor* upstream,
                           const fo_tensor* stats, fo_multiplier factor, const fo_tensor* gradient,
                           fo_host* host, fo_error* error) {
  fo_slice_call call = fo_call_on(FO_SOFTMAX, scores, reduced);
  call.factor = factor.number;
  call.operands[FO_FACTOR] = factor.tensor;
  call.operands[FO_PER_SLICE] = upstream;
  call.operands[FO_STATS] = stats;
  call.operands[FO_OUTPUT] = gradient;
  return fo_run_slice_call(&call, host, error);
}
