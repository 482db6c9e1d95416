// The CUDA back end's table.
#include "runtime/launch.cuh"

#ifndef __CUDA_ARCH__
static bool run_slices(const fo_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  switch (job->kernel) {
    case FO_LOGSUMEXP:
      return fo_cuda_logsumexp(job, plan, launch, error);
    case FO_SOFTMAX:
      return (job->log ? fo_cuda_log_softmax : fo_cuda_softmax)(job, plan, launch, error);
    default:
      return fo_cuda_softmax_backward(job, plan, launch, error);
  }
}

static bool run_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  const fo_token_pass pass = job->options.pass;
  const auto start = plan->teams.strategy == FO_PACKED ? fo_cuda_tokens_staged
                     : pass == FO_TOKENS_GRADIENT      ? fo_cuda_token_gradient
                     : pass == FO_TOKENS_FUSED         ? fo_cuda_tokens_fused
                                                       : fo_cuda_tokens;
  return (plan->teams.blocks == 0 || start(job, plan, launch, error)) &&
         (!job->extras.total || fo_cuda_token_total(job, plan, launch, error));
}

const fo_backend fo_cuda_backend = {fo_cuda_get_limits, run_slices,     fo_cuda_merge,
                                    run_tokens,         fo_cuda_copy,   fo_cuda_column_sums,
                                    fo_cuda_gain,       fo_cuda_product};
#endif
