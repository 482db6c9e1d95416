#ifndef FUSEDOPS_OPS_MERGE_MERGE_ATTENTION_H
#define FUSEDOPS_OPS_MERGE_MERGE_ATTENTION_H

#include "ops/host.h"

// `count` tensors of values (..., head), and as many of LSEs (...). If `dim` is not negative, the
// count is 1 and the states are stacked along that dim. Gradients may lack either array.
typedef struct {
  const fo_tensor* values;
  const fo_tensor* lses;
  int count;
  int dim;
} fo_attention_states;

// The result's values and its LSE may each be exactly one of the parts'.
bool fo_merge_attention(const fo_attention_states* parts, double base,
                        const fo_attention_states* result, fo_host* host, fo_error* error);

// The gradients come as the parts do. Those of the LSEs are fp32 or fp64, and serve as scratch.
bool fo_merge_attention_backward(const fo_attention_states* parts, double base,
                                 const fo_attention_states* upstream,
                                 const fo_attention_states* gradients, fo_host* host,
                                 fo_error* error);

#endif
