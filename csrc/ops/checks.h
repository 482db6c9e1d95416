// Checks on tensors that every operator needs before anything is written.
#ifndef FUSEDOPS_OPS_CHECKS_H
#define FUSEDOPS_OPS_CHECKS_H

#include "core/error.h"
#include "core/tensor.h"

typedef enum { FO_FLOATS, FO_BOOLS, FO_INDICES } fo_contents;

// The tensor has memory that a kernel on `first`'s device can use.
bool fo_check_operand(const fo_tensor* tensor, const fo_tensor* first, fo_contents wanted,
                      fo_error* error);

bool fo_check_writable(const fo_tensor* tensor, fo_error* error);

// With `in_place`, the two may also be the very same view.
bool fo_check_apart(const fo_tensor* written, const fo_tensor* read, bool in_place,
                    fo_error* error);

bool fo_check_shape(const fo_tensor* tensor, const int64_t* shape, int ndim, fo_error* error);

// Each index is a class, or equals *ignored if that is given. The tensor must be on the CPU.
bool fo_check_indices(const fo_tensor* indices, int64_t classes, const int64_t* ignored,
                      fo_error* error);

#endif
