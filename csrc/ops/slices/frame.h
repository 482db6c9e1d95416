// The shape that a call's operands broadcast to, and each one's strides over it.
#ifndef FUSEDOPS_OPS_SLICES_FRAME_H
#define FUSEDOPS_OPS_SLICES_FRAME_H

#include "core/error.h"
#include "core/layout.h"

typedef struct {
  int ndim;
  fo_dim dims[FO_MAX_DIMS];
} fo_frame;

// Of the operands whose bits are set in `shaping`. Null ones are absent.
bool fo_build_frame(const fo_tensor* const* tensors, uint32_t shaping, fo_frame* frame,
                    fo_error* error);

// Places an operand that must have the frame's shape exactly, less the `reduced` dims. Stats come
// `paired`, along a first dim of their own.
bool fo_place_exact(fo_frame* frame, const fo_tensor* tensor, int operand, uint64_t reduced,
                    bool paired, fo_error* error);

#endif
