#include "cpu/kernels.h"

static bool get_limits(int device, fo_limits* limits, fo_error* error) {
  (void)device, (void)error;
  *limits = (fo_limits){.multiprocessors = 0};
  return true;
}

const fo_backend fo_cpu_backend = {.get_limits = get_limits,
                                   .run_slices = fo_cpu_run_slices,
                                   .run_merge = fo_cpu_run_merge,
                                   .run_tokens = fo_cpu_run_tokens};
