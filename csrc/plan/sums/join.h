// Partial sums in the workspace, and the launch that joins them.
#ifndef FUSEDOPS_PLAN_SUMS_JOIN_H
#define FUSEDOPS_PLAN_SUMS_JOIN_H

#include "plan/sums/plan.h"

void fo_start_join(fo_join_plan* join, char* result, fo_dtype dtype, double factor);

// Adds a dim of the result, from the innermost outwards. Returns its stride in the workspace.
int64_t fo_add_joined_dim(fo_join_plan* join, int64_t size, int64_t stride, int itemsize);

// Takes room at the end of the plan's workspace.
void fo_finish_join(fo_sum_plan* plan, fo_join_plan* join, int splits, int itemsize,
                    const fo_limits* limits);

#endif
