#ifndef FUSEDOPS_OPS_SLICES_SOFTMAX_H
#define FUSEDOPS_OPS_SLICES_SOFTMAX_H

#include "ops/slices/slices.h"

// `reduced` marks one dim. With `log`, this is log_softmax.
bool fo_softmax(const fo_scores* scores, uint64_t reduced, bool log, const fo_tensor* result,
                fo_host* host, fo_error* error);

// gradient = the gradient of the scores, times factor. `mask` may be null.
bool fo_softmax_backward(const fo_tensor* result, const fo_tensor* mask, uint64_t reduced, bool log,
                         const fo_tensor* upstream, fo_multiplier factor, const fo_tensor* gradient,
                         fo_host* host, fo_error* error);

#endif
