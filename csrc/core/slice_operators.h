// The slice operators, each with its traits: see core/descriptor.h. An operator has a file of its
// name in csrc/cpu/ops/slices and in cuda/ops/slices.
#ifndef FUSEDOPS_CORE_SLICE_OPERATORS_H
#define FUSEDOPS_CORE_SLICE_OPERATORS_H

#include "core/descriptor.h"

// Traits are named in the order of the struct below, as C++ asks.
#define FO_SLICE_OPERATORS(X)                                                 \
  X(logsumexp, .has_stats = true)                                             \
  X(logsumexp_backward, .maps = true, .is_gradient = true, .has_stats = true) \
  X(weighted_logsumexp, .has_stats = true, .weighs = true)                    \
  X(softmax, .maps = true)                                                    \
  X(softmax_backward, .maps = true, .is_gradient = true, .from_result = true) \
  X(log_softmax, .maps = true, .masks_to_minus_infinity = true)               \
  X(log_softmax_backward, .maps = true, .is_gradient = true, .from_result = true)

typedef enum { FO_NO_SLICE_OPERATOR, FO_SLICE_OPERATORS(FO_LIST_ID) } fo_slice_id;

// An operator reads the scores, input * scale + bias, where the mask keeps them.
typedef struct {
  fo_slice_id id;
  // It writes a value for each element, over one dim. If not, one for each slice, over any dims.
  bool maps;
  // It takes an upstream gradient, one for each slice, and multiplies its result by a factor.
  bool is_gradient;
  // It reads the forward result in place of the scores, and an upstream gradient for each element.
  bool from_result;
  // It may be given room for each slice's maximum and sum. One that maps reads them, sums nothing,
  // and then takes any dims.
  bool has_stats;
  // What it writes for a masked element, in place of 0.
  bool masks_to_minus_infinity;
  // It reads the input and a weight for each element in place of the scores, and may be given room
  // for each slice's sign.
  bool weighs;
} fo_slice_operator;

#define FO_DESCRIBE_SLICE_OPERATOR(...) FO_DESCRIBE(fo_slice_operator, __VA_ARGS__)
FO_SLICE_OPERATORS(FO_DESCRIBE_SLICE_OPERATOR)

#endif
