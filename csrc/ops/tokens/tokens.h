// cross_entropy and token_logprobs, pass by pass: see core/token_job.h.
#ifndef FUSEDOPS_OPS_TOKENS_TOKENS_H
#define FUSEDOPS_OPS_TOKENS_TOKENS_H

#include "ops/host.h"

// T is the tokens' shape, and K counts the indices of each, which a loss leaves out. A tensor that
// a call does not have is null.
typedef struct {
  fo_token_options options;
  const fo_tensor* logits;        // T with the classes at `dim`; to finish, (ranges, fields, *T)
  int64_t dim;                    // 0 to finish
  const fo_tensor* index;         // (*T) or (*T, K)
  const fo_tensor* class_weight;  // (options.classes)
  const fo_tensor* scale;         // (*T), or one number
  double scale_number;            // stands in for it
  const fo_tensor* token_weight;  // (*T), of a loss
  const fo_tensor* mask;          // of a loss: bools that broadcast to the logits

  // The results. A pass that makes a gradient reads their upstream gradients in their places.
  const fo_tensor* picked;   // shaped as the index, or () for a mean or a sum
  const fo_tensor* lse;      // (*T)
  const fo_tensor* entropy;  // (*T)

  // (*T), for the options' details. They need the stats, and lie as one field of these does.
  const fo_tensor* details[FO_DETAILS];

  const fo_tensor* stats;    // (fields, *T): the stats, or the partial state that a pass makes
  const fo_tensor* divisor;  // (), of a mean

  const fo_tensor* gradient;        // shaped as the logits, which it may replace
  const fo_tensor* scale_gradient;  // (*T)
} fo_token_call;

// Of a call's stats, and of its partial states.
int fo_stats_fields(const fo_token_call* call);
int64_t fo_partial_fields(const fo_token_call* call, int64_t picks);

// Whether a loss's backward should rather make the stats again than have forward save them: on a
// GPU, those of a few classes would be a good part of all that is read and written.
bool fo_remakes_stats(const fo_token_call* call, const fo_host* host);

// The results, and the stats if they are given, from logits that hold every class.
bool fo_tokens_forward(const fo_token_call* call, fo_host* host, fo_error* error);

// The partial state of the logits' range of classes, into `stats`.
bool fo_tokens_partial(const fo_token_call* call, fo_host* host, fo_error* error);

// What forward makes, from the partial states of all ranges, which stand in the logits' place.
bool fo_tokens_finish(const fo_token_call* call, fo_host* host, fo_error* error);

// The gradients, from the logits, the stats and the results' upstream gradients. Mind
// FO_MOST_UNSORTED_PICKS.
bool fo_tokens_backward(const fo_token_call* call, fo_host* host, fo_error* error);

// A loss's gradient, and its partial state if `stats` is given, from logits that hold every class.
// It takes no mask. Only the CPU's takes details, or makes the scale's gradient.
bool fo_tokens_fused(const fo_token_call* call, fo_host* host, fo_error* error);

// Checks a pass's call and lays it out, for kernels that have the logits by other means.
bool fo_describe_tokens(const fo_token_pass* pass, const fo_token_call* given, fo_token_job* job,
                        fo_error* error);

#endif
