// Plans and runs the passes.
#include "ops/tokens/tokens.h"

#include "ops/checks.h"
#include "ops/tokens/job.h"
#include "plan/tokens.h"
#include "plan/tuning.h"

static bool plan_job(const void* job, const fo_limits* limits, const fo_plan_request* request,
                     fo_plan* plan, fo_error* error) {
  return fo_plan_tokens(job, limits, request, plan, error);
}

static bool run_job(const fo_backend* backend, const void* job, const fo_plan* plan,
                    const fo_launch* launch, fo_error* error) {
  return backend->run_tokens(job, plan, launch, error);
}

bool fo_describe_tokens(const fo_token_pass* pass, const fo_token_call* given, fo_token_job* job,
                        fo_error* error) {
  return fo_build_token_job(pass, given, false, job, error);
}

bool fo_remakes_stats(const fo_token_call* call, const fo_host* host) {
  const fo_token_options* options = &call->options;
  const fo_tensor* logits = call->logits;
  const bool is_plain = !call->mask && !call->token_weight && !call->scale &&
                        options->softcap == 0 && options->z_loss == 0 &&
                        !(call->class_weight && options->smoothing != 0);
  return (logits->device.kind != FO_CPU || host->overrides->cpu_stand_in) && is_plain &&
         fo_is_loss(options->form) && call->index->dtype == FO_I64 &&
         options->classes * fo_itemsize(logits->dtype) <= FO_LONGEST_SHORT_TOKEN;
}

static bool run(const fo_token_pass* pass, const fo_token_call* given, fo_host* host,
                fo_error* error) {
  const fo_token_options* options = &given->options;
  const fo_device device = given->logits->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  fo_token_job job;
  if (!backend || !fo_build_token_job(pass, given, true, &job, error)) return false;
  if (backend == &fo_cpu_backend && pass->makes_results) {
    const int64_t* ignored = fo_ignores(options) ? &options->ignore_index : NULL;
    if (!fo_check_indices(given->index, options->classes, ignored, error)) return false;
  }
  return fo_plan_and_run(&(fo_steps){plan_job, run_job}, &job, backend, device.index, host, error);
}

#define DEFINE_PASS(name, ...)                                                \
  bool fo_##name(const fo_token_call* call, fo_host* host, fo_error* error) { \
    return run(&fo_##name##_op, call, host, error);                           \
  }
FO_TOKEN_PASSES(DEFINE_PASS)
