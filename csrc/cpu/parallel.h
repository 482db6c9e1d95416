// The one way to threads. A kernel cuts its work by the job's shape alone, so that its results
// have the same bits on any number of them.
#ifndef FUSEDOPS_CPU_PARALLEL_H
#define FUSEDOPS_CPU_PARALLEL_H

#include <stdint.h>

typedef void fo_range_body(int64_t begin, int64_t end, void* context);

// Calls `body` on ranges that make up [0, count). An item costs about `elements`.
void fo_parallel_for(int64_t count, int64_t elements, fo_range_body* body, void* context);

#endif
