// The table through which the operators reach a kind of device.
#ifndef FUSEDOPS_CORE_BACKEND_H
#define FUSEDOPS_CORE_BACKEND_H

#include "core/linear_jobs.h"
#include "plan/merge.h"
#include "plan/plan.h"
#include "plan/tokens.h"

typedef struct {
  int device;
  void* stream;
  void* workspace;  // plan->workspace_bytes of it, uninitialised
} fo_launch;

typedef struct {
  bool (*get_limits)(int device, fo_limits* limits, fo_error* error);
  bool (*run_slices)(const fo_job* job, const fo_plan* plan, const fo_launch* launch,
                     fo_error* error);
  bool (*run_merge)(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                    fo_error* error);
  bool (*run_tokens)(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* launch,
                     fo_error* error);
  bool (*run_copy)(const fo_copy_job* job, const fo_launch* launch, fo_error* error);
  bool (*run_column_sums)(const fo_column_sum_job* job, const fo_launch* launch, fo_error* error);
  bool (*run_gain)(const fo_gain_job* job, const fo_launch* launch, fo_error* error);
  // Null on the CPU, where the caller's framework multiplies.
  bool (*run_product)(const fo_product_job* job, const fo_launch* launch, fo_error* error);
} fo_backend;

extern const fo_backend fo_cpu_backend;
extern const fo_backend fo_cuda_backend;  // defined only in a build with CUDA

#endif
