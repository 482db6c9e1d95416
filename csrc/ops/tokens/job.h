// From a pass's call to its job.
#ifndef FUSEDOPS_OPS_TOKENS_JOB_H
#define FUSEDOPS_OPS_TOKENS_JOB_H

#include "ops/tokens/tokens.h"

// Checks all of the call but its indices' values. A job that is not to run may lack its gradient.
bool fo_build_token_job(const fo_token_pass* pass, const fo_token_call* given, bool is_run,
                        fo_token_job* job, fo_error* error);

#endif
