// How a job against soft targets is laid over a GPU.
#ifndef FUSEDOPS_PLAN_SOFT_H
#define FUSEDOPS_PLAN_SOFT_H

#include "core/soft/job.h"
#include "plan/plan.h"

// Whether its kernel takes each class once, with sums that follow a running maximum.
static inline bool fo_measures_in_one_pass(const fo_soft_job* job, const fo_plan* plan) {
  return !job->extras.differentiates && !job->extras.describes && !fo_mixes(&job->options) &&
         (plan->access == FO_VECTOR || plan->access == FO_GENERAL);
}

// FO_VECTOR has the usual options, and FO_SCALED any. With both, the plan's `width` is that of a
// run of neighbouring classes: a pack, or half of one.
bool fo_plan_soft(const fo_soft_job* job, const fo_limits* limits, const fo_plan_request* request,
                  fo_plan* plan, fo_error* error);

#endif
