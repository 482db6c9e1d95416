// linear_cross_entropy and linear_token_logprobs: the passes over logits that are made a chunk of
// tokens at a time.
#ifndef FUSEDOPS_OPS_LINEAR_LINEAR_H
#define FUSEDOPS_OPS_LINEAR_LINEAR_H

#include "ops/tokens/tokens.h"
#include "plan/chunks.h"

// What the loop leaves to its caller. One that returns false has already reported why.
typedef struct fo_linear_callbacks {
  // Asked before each chunk.
  bool (*may_continue)(const struct fo_linear_callbacks* self);
  // For a back end with no product of its own. Its temporaries may take job->workspace_bytes.
  bool (*multiply)(const struct fo_linear_callbacks* self, const fo_product_job* job);
  // Each rank's `own` rows into `all`, one rank after another.
  bool (*gather)(const struct fo_linear_callbacks* self, fo_matrix own, fo_matrix all);
  // Over the ranks, in place.
  bool (*sum)(const struct fo_linear_callbacks* self, fo_matrix values);
  // Told of each product, for tests. May be null.
  bool (*watch)(const struct fo_linear_callbacks* self, const fo_product_job* job);
} fo_linear_callbacks;

// T is the tokens' shape. A tensor that a call does not have, or a gradient not wanted, is null.
typedef struct {
  bool is_backward;
  const fo_tensor* input;   // (*T, hidden)
  const fo_tensor* weight;  // (classes, hidden)
  const fo_tensor* bias;    // (classes)
  const fo_tensor* rows;    // int64: the tokens to take, numbered flat and in order; null for all
  fo_dtype dtype;           // of the products
  bool tf32;
  bool unrounded;         // 16-bit products give fp32 logits
  bool is_wide;           // the loss's arithmetic is fp64, whatever the dtypes here
  bool takes_any_weight;  // `multiply` does: and any bias, whatever their dtypes and strides
  int64_t limit;          // in bytes, for what grows with a chunk

  // With no logits and no gradients. Backward has the upstream gradients in the results' places.
  fo_token_call tokens;

  // Contiguous. Forward forms them for a mean or a sum, and writes to `unit` the factor
  // that they still need.
  const fo_tensor *of_input, *of_weight, *of_bias, *of_scale;
  const fo_tensor* unit;  // ()

  // Only on the fused head, for results of each token. Forward may then form `of_input` too, each
  // token's row for an upstream gradient of 1. Or it may leave in `kept` what its first chunk would
  // else make again, for one backward to use and spoil.
  const fo_tensor* kept;  // fo_linear_needs.kept_bytes of them

  // For a vocabulary that is sharded. Whatever else differs between the ranks, they all call
  // `gather` and `sum` alike.
  int64_t ranks;                // 0 if it is not
  int64_t block_tokens;         // whose states a mean or a sum exchanges at once
  const fo_tensor* block_ends;  // with `rows`: fo_blocks.ends, on the CPU

  const fo_linear_callbacks* callbacks;
} fo_linear_call;

typedef struct {
  int64_t bytes;
  // A call with less is refused, unless it is sharded. Then forward takes part in the collectives
  // with NaN, and its caller must report it; backward takes what one token needs.
  int64_t least_limit;
  bool is_fused;
  int64_t kept_bytes;  // 0 unless the call can work ahead, on the fused head
} fo_linear_needs;

bool fo_linear_workspace(const fo_linear_call* call, fo_linear_needs* needs, fo_host* host,
                         fo_error* error);

// Its `is_fused` ahead of a loss on that many tokens, from a call's weight, dtype and limit alone.
bool fo_has_fused_head(const fo_linear_call* call, int64_t tokens, bool* is_fused, fo_host* host,
                       fo_error* error);

// `workspace` has one dim, of as many bytes as the same call needs.
bool fo_linear_run(const fo_linear_call* call, const fo_tensor* workspace, fo_host* host,
                   fo_error* error);

// result = gradient * factor, for a gradient that forward formed. They are contiguous, and may be
// the same. `factor` has no dims.
bool fo_linear_rescale(const fo_tensor* gradient, const fo_tensor* factor, const fo_tensor* result,
                       fo_host* host, fo_error* error);

#endif
