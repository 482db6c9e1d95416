// A linear form on the fused head: a bf16 product whose epilogue does the loss's work.
//
// No logit is stored. With a shift for each token, known beforehand, the first product leaves
// E = exp(score - shift) in bf16, and its sums. The logits' gradient is then E times a factor for
// each token, but for the target's entry, so both gradient products take E as it is.
#ifndef FUSEDOPS_CORE_HEAD_JOB_H
#define FUSEDOPS_CORE_HEAD_JOB_H

#include "core/head/tiles.h"
#include "core/linear_matrix.h"
#include "core/token_job.h"

// What the first product's epilogue knows of a row.
typedef struct {
  float shift;
  float flat, slope;  // with `slopes`, E is times flat + slope * (score - shift)
  int32_t target;     // the class that E and the sums leave out, or -1
} fo_head_row;

// A tile's sum of one row, against the row's shift, or if that is far too low against its maximum.
typedef struct {
  float max, sum;
} fo_head_sum;

// A row's logits that need no product: its target's, and for smoothing their sum by class weights.
typedef struct {
  float target, total;
} fo_head_logits;

typedef struct {
  int64_t counted;      // tokens that are not ignored
  uint64_t overflowed;  // the chunk's bands whose E must be made again
  float mass,
      bias_mass;  // for smoothing: the sum of the class weights, and of these times the bias
} fo_head_status;

// One chunk of it. A row is one of the chunk's counted tokens. What is not wanted is null.
typedef struct {
  int classes, hidden;
  int most_bands;
  int64_t index;  // of the chunk
  float scale, softcap;
  bool slopes;  // the entropy has an upstream gradient
  fo_matrix weight;
  const float* bias;  // reaching to the end of the last tile

  fo_head_status* status;
  int32_t* order;  // the counted tokens, and from the far end backwards the others
  fo_head_row* rows;
  fo_head_logits* logits;
  float* factors;          // if the weight or the bias gets a gradient
  fo_matrix states;        // the rows' hidden states in bf16, and later these times their factors
  fo_matrix exponentials;  // E
  fo_head_sum* sums;       // (tiles of classes, rows), unless the stats are known
  float* moments;          // the same, for the entropy
  fo_matrix pulls;         // E times the weight in fp32, once for each part of the classes

  fo_matrix of_input, weight_sum;
  float* bias_sum;

  // Smoothing gives each class a share of a row's gradient, which is a product of two vectors.
  const float* class_weights;  // reaching to the end of the last band of classes
  const float* weight_mass;    // the weight's rows, summed by their class weights
  float* shares;               // each row's, over its factor
  const float* states_mass;    // the rows' hidden states, summed by their shares
} fo_head_job;

typedef struct {
  int64_t chunks;                              // if every token is counted
  int most_bands, pull_bands;                  // that a chunk has, and that its pulls have room for
  int workers;                                 // pairs of blocks
  int pull_width, weight_width;                // of the gradient products' tiles
  int logits_group, pull_group, weight_group;  // see fo_tiling
  int most_splits, split_overhead;             // see fo_best_splits
  bool sums_in_fp32;                           // the weight's gradient
  bool borrows;  // E lies in that gradient, which is idle until its sum is rounded into it
} fo_head_plan;

// All that a step takes. Only those between the products need the last two.
typedef struct {
  fo_head_job job;
  fo_head_plan plan;
  fo_nested_matrix input;
  fo_token_job tokens;  // over one dim of tokens, with logits that have no memory
} fo_head;

FO_ANYWHERE fo_span fo_head_span(const fo_head_job* job) {
  return fo_chunk_span(job->status->counted, job->most_bands, job->index);
}

// E times the weight has few tiles and a long sum.
FO_ANYWHERE fo_tiling fo_pull_tiling(const fo_head_plan* plan, int bands, int classes, int hidden) {
  fo_tiling t = {bands,
                 fo_tiles_over(hidden, plan->pull_width),
                 fo_tiles_over(classes, FO_STEP),
                 1,
                 plan->pull_group,
                 0};
  const int fitting = bands > 0 ? plan->pull_bands / bands : 1;
  t.splits =
      fo_best_splits(&t, plan->workers, fitting < plan->most_splits ? fitting : plan->most_splits,
                     plan->split_overhead);
  return t;
}

#endif
