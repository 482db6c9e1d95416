// fo_parallel_for, for code that uses vectors.
#ifndef FUSEDOPS_CPU_VECTOR_THREADS_H
#define FUSEDOPS_CPU_VECTOR_THREADS_H

#include "cpu/parallel.h"
#include "cpu/vector/functions.h"

typedef struct {
  fo_range_body* body;
  void* context;
} range_call;

// GCC omits vzeroupper after some calls that pass vectors, and SSE code then runs up to 20 times
// slower on that thread.
static void run_range(int64_t begin, int64_t end, void* context) {
  const range_call* call = context;
  call->body(begin, end, call->context);
  leave_vectors();
}

static void in_parallel(int64_t count, int64_t elements, fo_range_body* body, void* context) {
  range_call call = {body, context};
  fo_parallel_for(count, elements, run_range, &call);
}

#endif
