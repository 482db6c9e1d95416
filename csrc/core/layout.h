// The shape that a job's operands share, in as few dims as their strides allow.
#ifndef FUSEDOPS_CORE_LAYOUT_H
#define FUSEDOPS_CORE_LAYOUT_H

#include "core/tensor.h"

// A slice is the set of elements that reduce to one value.
typedef enum {
  FO_INPUT,      // what is reduced; in softmax's backward, its forward result
  FO_OUTPUT,     // written, one value an element
  FO_PER_SLICE,  // logsumexp's result, or its upstream gradient
  FO_UPSTREAM,   // softmax's upstream gradient
  FO_STATS,      // each slice's maximum; its sum lies fo_job.stats_gap bytes further on
  FO_SCALE,
  FO_BIAS,
  FO_MASK,
  FO_FACTOR,  // multiplies a gradient on its way out: the chain rule through input * scale
  FO_OPERANDS,
} fo_operand;

typedef struct {
  int64_t size;
  int64_t stride[FO_OPERANDS];  // in bytes; 0 for an operand that is broadcast or absent
} fo_dim;

// Both lists run from the innermost dim outwards and hold at least one dim.
// Kernels walk along reduced[0], the axis. The other reduced dims number a slice's segments.
typedef struct {
  int kept_count, reduced_count;
  int64_t slices, segments;
  fo_dim kept[FO_MAX_DIMS], reduced[FO_MAX_DIMS];
} fo_layout;

// Bit d of `reduced` marks dims[d].
void fo_build_layout(fo_layout* layout, const fo_dim* dims, int ndim, uint64_t reduced);

// Makes each segment a slice of its own, for a job that needs no sum across them.
void fo_separate_segments(fo_layout* layout);

// Whether a step along `a` moves less far through memory than a step along `b`.
bool fo_is_inside(const fo_dim* a, const fo_dim* b);

#endif
