#ifndef FUSEDOPS_OPS_SLICES_LOGSUMEXP_H
#define FUSEDOPS_OPS_SLICES_LOGSUMEXP_H

#include "ops/slices/slices.h"

// `stats` may be null. It keeps each slice's maximum and sum apart, for the backward pass.
bool fo_logsumexp(const fo_scores* scores, uint64_t reduced, const fo_tensor* result,
                  const fo_tensor* stats, fo_host* host, fo_error* error);

// gradient = upstream * softmax(scores) * factor, in the broadcast shape.
// Without `stats` they are recomputed, which takes a single reduced dim.
bool fo_logsumexp_backward(const fo_scores* scores, uint64_t reduced, const fo_tensor* upstream,
                           const fo_tensor* stats, fo_multiplier factor, const fo_tensor* gradient,
                           fo_host* host, fo_error* error);

#endif
