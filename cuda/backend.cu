// The CUDA back end's table.
#include "runtime/launch.cuh"

#ifndef __CUDA_ARCH__
#define START(name, ...) \
  case FO_ID_##name:     \
    return fo_cuda_##name(job, plan, launch, error);
#define CASE(name, ...) case FO_ID_##name:

static bool run_slices(const fo_slice_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  switch (job->op.id) {
    FO_SLICE_OPERATORS(START)
    default:
      return fo_no_such_operator(job->op.id, error);
  }
}

static bool run_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                      fo_error* error) {
  switch (job->op.id) {
    FO_MERGE_OPERATORS(CASE)
    return fo_cuda_merge(job, plan, launch, error);
    default:
      return fo_no_such_operator(job->op.id, error);
  }
}

static bool start_pass(const fo_token_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  // These strategies have kernels for several passes.
  if (plan->strategy == FO_STAGED) return fo_cuda_tokens_staged(job, plan, launch, error);
  if (plan->strategy == FO_PANELS) return fo_cuda_tokens_panels(job, plan, launch, error);
  if (plan->strategy == FO_PACKED) return fo_cuda_tokens_few_classes(job, plan, launch, error);
  switch (job->pass.id) {
    FO_TOKEN_PASSES(START)
    default:
      return fo_no_such_operator(job->pass.id, error);
  }
}

static bool run_tokens(const fo_token_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  return (plan->blocks == 0 || start_pass(job, plan, launch, error)) &&
         (!job->extras.total || fo_cuda_tokens_total(job, plan, launch, error));
}

#ifdef FO_HOPPER
#define HEAD &fo_cuda_head
#else
#define HEAD nullptr
#endif

const fo_backend fo_cuda_backend = {
    fo_cuda_get_limits, run_slices,      run_merge, run_tokens,   fo_cuda_copy, fo_cuda_column_sums,
    fo_cuda_gain,       fo_cuda_product, HEAD,      fo_cuda_sums, fo_cuda_soft};
#endif
