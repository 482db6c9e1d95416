// The entries of the CPU back end's table.
#ifndef FUSEDOPS_CPU_KERNELS_H
#define FUSEDOPS_CPU_KERNELS_H

#include "core/backend.h"

bool fo_cpu_run_slices(const fo_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error);

bool fo_cpu_run_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                      fo_error* error);

bool fo_cpu_run_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* launch,
                       fo_error* error);

#endif
