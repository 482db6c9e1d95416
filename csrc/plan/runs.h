// Runs of memory that a block copies as aligned vectors, whatever their own alignment. Each keeps
// its address modulo 16, so in shared memory they are still a strided array.
#ifndef FUSEDOPS_PLAN_RUNS_H
#define FUSEDOPS_PLAN_RUNS_H

#include "core/integers.h"

// For dividing a number below 2^31 / count by a product: see device/runs.cuh.
typedef struct {
  int count;
  uint32_t inverse;
} fo_divisor;

static inline fo_divisor fo_divisor_of(int64_t count) {
  const fo_divisor divisor = {(int)count, (uint32_t)fo_ceil_div((int64_t)1 << 31, count)};
  return divisor;
}

typedef struct {
  const char* end;     // of the operand
  int64_t stride;      // bytes between them in global memory
  int pitch;           // and in shared memory
  fo_divisor vectors;  // the most that one of them touches
} fo_runs;

#endif
