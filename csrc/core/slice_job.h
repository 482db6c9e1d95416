// One validated call of a slice operator: all that a back end needs to know about the data.
#ifndef FUSEDOPS_CORE_SLICE_JOB_H
#define FUSEDOPS_CORE_SLICE_JOB_H

#include "core/layout.h"
#include "core/slice_operators.h"

// After FO_INPUT and FO_OUTPUT.
enum {
  FO_UPSTREAM = FO_SECOND_INPUT,  // an upstream gradient for each element
  FO_PER_SLICE,                   // a result or an upstream gradient for each slice
  FO_STATS,                       // each slice's maximum; its sum lies stats_gap bytes further on
  FO_SCALE,
  FO_BIAS,
  FO_MASK,
  FO_FACTOR,  // multiplies a gradient on its way out: the chain rule through input * scale
  FO_SLICE_OPERANDS,
};

// An operator that weighs has no bias and no factor. Its weights broadcast as a bias does, so on a
// GPU they take the same plans and tiles.
enum { FO_WEIGHTS = FO_BIAS, FO_SIGNS = FO_FACTOR };

typedef struct {
  fo_slice_operator op;
  double scale, factor;  // numbers that stand in for the operands of those names
  int64_t stats_gap;
  fo_operands operands;
} fo_slice_job;

static inline bool fo_reads_stats(const fo_slice_job* job) {
  return job->op.maps && fo_has(&job->operands, FO_STATS);
}

#endif
