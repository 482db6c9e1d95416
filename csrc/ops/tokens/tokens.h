// cross_entropy and token_logprobs, pass by pass: see core/token_job.h.
#ifndef FUSEDOPS_OPS_TOKENS_TOKENS_H
#define FUSEDOPS_OPS_TOKENS_TOKENS_H

#include "ops/host.h"

// With T for the tokens' shape, and K for the indices of each, which a loss leaves out:
//   FO_LOGITS, FO_GRADIENT        T with the classes at `dim`; to finish, (ranges, fields, *T)
//   FO_INDEX, FO_PICKED           (*T) or (*T, K); FO_PICKED is () for a mean or a sum
//   FO_SCALE, FO_LSE, FO_ENTROPY  (*T)
//   FO_STATS                      (fields, *T): the stats, or the partial state that a pass makes
//   FO_CLASS_WEIGHT               (options.classes)
typedef struct {
  fo_token_options options;
  int64_t dim;  // of the classes, in the logits and their gradient
  double scale;
  const fo_tensor* operands[FO_OPERANDS];
  const fo_tensor* divisor;         // ()
  const fo_tensor* scale_gradient;  // (*T)
} fo_token_call;

bool fo_run_token_call(const fo_token_call* call, fo_host* host, fo_error* error);

#endif
