// One validated call of a slice operator: all that a back end needs to know about the data.
#ifndef FUSEDOPS_CORE_SLICE_JOB_H
#define FUSEDOPS_CORE_SLICE_JOB_H

#include <stddef.h>

#include "core/layout.h"

// With z = input * scale + bias, over the entries that the mask keeps:
typedef enum {
  // per_slice = log(sum(exp(z))), and the stats if present.
  FO_LOGSUMEXP,
  // output = softmax(z) or its log. Times per_slice, it is logsumexp's gradient.
  // Stats, if present, spare it the reduction.
  FO_SOFTMAX,
  // output = the gradient of z, from the forward result and its upstream gradient.
  FO_SOFTMAX_BACKWARD,
} fo_kernel;

typedef struct {
  fo_kernel kernel;
  bool log;              // log_softmax in place of softmax
  bool wide;             // z is a double, because some operand is
  double scale, factor;  // numbers that stand in for the operands of those names
  int64_t stats_gap;
  char* data[FO_OPERANDS];  // null when absent
  fo_dtype dtype[FO_OPERANDS];
  fo_layout layout;
} fo_job;

static inline bool fo_has(const fo_job* job, fo_operand operand) {
  return job->data[operand] != NULL;
}

static inline bool fo_reads_stats(const fo_job* job) {
  return job->kernel == FO_SOFTMAX && fo_has(job, FO_STATS);
}

#endif
