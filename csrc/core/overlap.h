// Whether strided views share memory. Where the search is too long, both answer yes.
#ifndef FUSEDOPS_CORE_OVERLAP_H
#define FUSEDOPS_CORE_OVERLAP_H

#include "core/tensor.h"

// Interleaved views of one buffer, such as its even and its odd elements, do not overlap.
bool fo_tensors_overlap(const fo_tensor* a, const fo_tensor* b);

bool fo_overlaps_itself(const fo_tensor* tensor);

// The same elements in the same order.
bool fo_same_view(const fo_tensor* a, const fo_tensor* b);

#endif
