// The state of a running log-sum-exp, and the one rule that merges two: for C and CUDA alike.
//
// A state (max, sum) stands for sum * exp(max). Its max is clamped to the finite range, so that
// x - max is never inf - inf. Special values then need no branch: -inf adds 0 to the sum, +inf
// makes it +inf and NaN makes it NaN. The empty state is (lowest finite value, 0).
#ifndef FUSEDOPS_CORE_MAX_SUM_H
#define FUSEDOPS_CORE_MAX_SUM_H

// The sum of a state, restated against a maximum `top` that is at least its own.
#define FO_SUM_AGAINST(exp_of, state, top) ((state).sum * exp_of((state).max - (top)))

#endif
