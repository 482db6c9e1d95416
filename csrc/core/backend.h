// The table through which the operators reach a kind of device.
#ifndef FUSEDOPS_CORE_BACKEND_H
#define FUSEDOPS_CORE_BACKEND_H

#include "core/error.h"
#include "core/linear_jobs.h"
#include "core/merge_job.h"
#include "core/slice_job.h"
#include "core/token_job.h"

// The table only hands these on: see csrc/plan.
typedef struct fo_limits fo_limits;
typedef struct fo_plan fo_plan;
typedef struct fo_merge_plan fo_merge_plan;
typedef struct fo_sum_plan fo_sum_plan;
typedef struct fo_sum_job fo_sum_job;    // core/sums/job.h
typedef struct fo_soft_job fo_soft_job;  // core/soft/job.h
typedef struct fo_head fo_head;          // core/head/job.h

typedef struct {
  int device;
  void* stream;
  void* workspace;  // plan->workspace_bytes of it, uninitialised
} fo_launch;

// The fused head's launches: ops/linear/fused.c puts them in order.
typedef bool fo_head_step(const fo_head* head, const fo_launch* launch, fo_error* error);
typedef struct {
  fo_head_step *list_tokens, *open_rows, *make_exponentials, *close_rows, *repeat_exponentials;
  fo_head_step *take_later_indices, *smooth_exponentials, *make_pulls, *finish_rows,
      *add_to_weight_sum;
  fo_head_step *name_rows, *make_logits, *deliver_pulls;  // for soft targets
} fo_head_steps;

typedef struct {
  bool (*get_limits)(int device, fo_limits* limits, fo_error* error);
  bool (*run_slices)(const fo_slice_job* job, const fo_plan* plan, const fo_launch* launch,
                     fo_error* error);
  bool (*run_merge)(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                    fo_error* error);
  bool (*run_tokens)(const fo_token_job* job, const fo_plan* plan, const fo_launch* launch,
                     fo_error* error);
  bool (*run_copy)(const fo_copy_job* job, const fo_launch* launch, fo_error* error);
  bool (*run_column_sums)(const fo_column_sum_job* job, const fo_launch* launch, fo_error* error);
  bool (*run_gain)(const fo_gain_job* job, const fo_launch* launch, fo_error* error);
  // Null on the CPU, where the caller's framework multiplies.
  bool (*run_product)(const fo_product_job* job, const fo_launch* launch, fo_error* error);
  const fo_head_steps* head;  // null if there is none
  bool (*run_sums)(const fo_sum_job* job, const fo_sum_plan* plan, const fo_launch* launch,
                   fo_error* error);
  bool (*run_soft)(const fo_soft_job* job, const fo_plan* plan, const fo_launch* launch,
                   fo_error* error);
} fo_backend;

extern const fo_backend fo_cpu_backend;
extern const fo_backend fo_cuda_backend;  // defined only in a build with CUDA

// What a back end answers to an id that is in no family's list.
static inline bool fo_no_such_operator(int id, fo_error* error) {
  return fo_fail(error, FO_ERROR_ARGUMENT, "operator is %d: expected a registered one", id);
}

// The CPU back end's instruction sets that this processor has, best first. Null past the last.
const char* fo_cpu_instruction_set(int rank);

// For tests: makes every later call use the one of that rank, which must exist.
void fo_cpu_choose(int rank);

#endif
