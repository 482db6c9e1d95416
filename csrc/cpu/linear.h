// The job of a linear form that needs no vectors. The others are in ops/linear/linear.c.
#ifndef FUSEDOPS_CPU_LINEAR_H
#define FUSEDOPS_CPU_LINEAR_H

#include "core/backend.h"

bool fo_cpu_gain(const fo_gain_job* job, const fo_launch* launch, fo_error* error);

#endif
