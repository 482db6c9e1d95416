// The shape that a job's operands share, in as few dims as their strides allow.
#ifndef FUSEDOPS_CORE_LAYOUT_H
#define FUSEDOPS_CORE_LAYOUT_H

#include <stddef.h>

#include "core/tensor.h"

// Each family numbers its own operands, and starts with its streams: those that it reads or writes
// a value of for each element. Only an operator of two inputs has the third.
enum { FO_INPUT, FO_OUTPUT, FO_SECOND_INPUT };

// Room on the host for any family's. Loops and kernels' arguments go by the family's own count.
#define FO_MAX_OPERANDS 12

// What a layout must know of a family's operands.
typedef struct {
  int operands;
  // The first of these that moves along two dims says which of them is the inner one.
  int decider_count;
  uint8_t deciders[FO_MAX_OPERANDS];
} fo_family;

typedef struct {
  int64_t size;
  int64_t stride[FO_MAX_OPERANDS];  // in bytes; 0 for an operand that is broadcast or absent
} fo_dim;

// A slice is the set of elements that reduce to one value.
// Both lists run from the innermost dim outwards and hold at least one dim.
// Kernels walk along reduced[0], the axis. The other reduced dims number a slice's segments.
typedef struct {
  fo_family family;
  int kept_count, reduced_count;
  int64_t slices, segments;
  fo_dim kept[FO_MAX_DIMS], reduced[FO_MAX_DIMS];
} fo_layout;

// The arrays of a job, over one layout.
typedef struct {
  bool wide;                    // the arithmetic is in fp64
  char* data[FO_MAX_OPERANDS];  // null when absent
  fo_dtype dtype[FO_MAX_OPERANDS];
  fo_layout layout;
} fo_operands;

static inline bool fo_has(const fo_operands* operands, int operand) {
  return operands->data[operand] != NULL;
}

// Bit d of `reduced` marks dims[d].
void fo_build_layout(fo_layout* layout, const fo_family* family, const fo_dim* dims, int ndim,
                     uint64_t reduced);

// Makes each segment a slice of its own, for a job that needs no sum across them.
void fo_separate_segments(fo_layout* layout);

// Whether neighbouring slices are nearer in memory than a slice's neighbouring elements.
bool fo_lies_across(const fo_layout* layout);

#endif
