// Checks on tensors that every operator needs before anything is written.
#ifndef FUSEDOPS_OPS_CHECKS_H
#define FUSEDOPS_OPS_CHECKS_H

#include "core/error.h"
#include "core/layout.h"

typedef enum { FO_FLOATS, FO_BOOLS, FO_INDICES } fo_contents;

// For what only a faulty front end would get wrong.
static inline bool fo_require(bool holds, const char* what, fo_error* error) {
  if (!holds) fo_fail(error, FO_ERROR_ARGUMENT, "this call is malformed: expected %s", what);
  return holds;
}

// The arithmetic can hold the number, and for the second its reciprocal too. 0 passes both.
bool fo_check_factor(const char* name, double number, bool wide, fo_error* error);
bool fo_check_invertible(const char* name, double number, bool wide, fo_error* error);

// The tensor has memory that a kernel on `first`'s device can use.
bool fo_check_operand(const fo_tensor* tensor, const fo_tensor* first, fo_contents wanted,
                      fo_error* error);

// Checks a tensor in that way, and enters it among a job's operands. A null one is absent.
static inline bool fo_take_operand(fo_operands* operands, int operand, const fo_tensor* tensor,
                                   const fo_tensor* first, fo_contents wanted, fo_error* error) {
  operands->data[operand] = tensor ? tensor->data : NULL;
  operands->dtype[operand] = tensor ? tensor->dtype : FO_F32;
  operands->wide |= operands->dtype[operand] == FO_F64;
  return !tensor || fo_check_operand(tensor, first, wanted, error);
}

// The tensor has the arithmetic's own dtype.
bool fo_check_stats_dtype(const fo_tensor* tensor, bool wide, fo_error* error);

// It lies as one field of the stats does, in their dtype or in int64. Kernels find its elements by
// the stats' addresses, so it needs no operand of its own.
bool fo_check_like_stats(const fo_tensor* tensor, const fo_tensor* stats, bool holds_classes,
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
