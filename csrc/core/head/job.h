// A linear form on the fused head: a bf16 product whose epilogue does the loss's work.
//
// No logit is stored. With a shift for each token, known beforehand, the first product leaves
// E = exp(score - shift) in bf16, and its sums. The logits' gradient is then E times a factor for
// each token, but for the target's entry, so both gradient products take E as it is.
#ifndef FUSEDOPS_CORE_HEAD_JOB_H
#define FUSEDOPS_CORE_HEAD_JOB_H

#include "core/backend.h"
#include "core/head/tiles.h"
#include "core/linear_matrix.h"
#include "core/token_job.h"

// What the first product's epilogue knows of a row.
typedef struct {
  float shift, scale;
  int32_t target;  // the class that E and the sums leave out, or -1
  int32_t token;
} fo_head_row;

// With `is_whole`, E is exp(d) * (flat + slope * d) - share * class weight, for d = score - shift.
typedef struct {
  float flat, slope, share;
} fo_head_map;

// A tile's largest score of one row, and its sum: against the row's shift, or if that is far too
// low against that score. Where nothing needs the largest, the shift stands in for it.
typedef struct {
  float best, sum;
} fo_head_sum;

// What else a tile may leave of each row. The first two leave the target out, as the sum does.
enum {
  FO_TILE_MOMENT,
  FO_TILE_SQUARES,
  FO_TILE_BEST_CLASS,      // counted from the tile's first
  FO_TILE_TOTAL,           // of the scores
  FO_TILE_WEIGHTED_TOTAL,  // the same by class weights, for smoothing under a cap
  FO_TILE_SCALE_TERM,      // E times the logit, which leaves the target out too
  FO_TILE_FIELDS,
};

// What a row needs no product for.
typedef struct {
  float target;      // its logit
  float total;       // of the logits by class weights, for smoothing
  float scale_term;  // of the indices after the first
} fo_head_logits;

typedef struct {
  int64_t counted;      // of the range's tokens, those that are not ignored
  uint64_t overflowed;  // the chunk's bands whose E must be made again
  fo_span span;         // of the chunk
  int splits;           // of its pulls
  int32_t read_rows;    // of E, by the weight's gradient: the chunk's, up to a whole step
  // For smoothing: the sum of the class weights, and of these times the bias.
  float mass, bias_mass;
} fo_head_status;

// One chunk of a range of tokens. There is one range, unless ranks must agree on where chunks end.
// A row is one of the chunk's counted tokens. What is not wanted is null.
typedef struct {
  int classes, hidden;
  int most_bands;
  int first_token, end_token;  // of the range
  bool is_last_range;
  int64_t index;      // of the chunk, in its range
  fo_matrix targets;  // a column with each token's first index
  int64_t ignore_index;
  bool ignores;
  bool is_shard;
  bool has_scales;  // one for each token, in the place of `scale`
  // E is the scores' whole gradient and needs no factor. That takes the stats, and serves what a
  // factor can't say: the entropy's gradient, several indices, and smoothing under a cap.
  bool is_whole;
  float scale;
  float softcap, inverse_softcap;  // 0 for none
  fo_matrix weight;
  const float* bias;  // reaching to the end of the last tile

  fo_head_status* status;
  int32_t* progress;  // of each worker on the pulls: see cuda/gemm/hopper/pace.cuh
  int32_t* order;     // the range's counted tokens, and from its far end backwards the others
  fo_head_row* rows;
  fo_head_map* maps;
  fo_head_logits* logits;
  fo_matrix states;               // the rows' hidden states in bf16
  fo_matrix exponentials;         // E, in slabs
  fo_head_sum* sums;              // (tiles of classes, rows), unless the stats are known
  float* fields[FO_TILE_FIELDS];  // each the same
  fo_matrix pulls;                // E times the weight in fp32, once for each part of the classes

  // In the states' place, these times their factors if the weight gets a gradient. If the bias
  // does, the factors follow as two columns whose sum they are, so one product makes both.
  fo_matrix weighted;
  fo_matrix of_input, weight_sum;
  uint8_t* exponents;  // of a running sum: see cuda/ops/linear/hopper/running_sum.cuh
  float* bias_sum;

  // Smoothing gives each class a share of a row's gradient. With no cap, that is a product of two
  // vectors, for which there are the last three.
  const float* class_weights;  // reaching to the end of the last band of classes
  const float* weight_mass;    // the weight's rows, summed by their class weights
  float* shares;               // each row's, over its factor
  const float* states_mass;    // the rows of `weighted`, summed by their shares

  // Against soft targets, a few bands of fp32 logits are stored at a time, and E is made from them.
  fo_matrix stored_logits;
  int first_band;         // of those, in the chunk. `states` starts there.
  fo_matrix stored_sums;  // as fo_soft_extras has them, if the logits are the scores
  float rate;             // one over the temperature
} fo_head_job;

// How the chunks' parts of a bf16 weight's gradient are added up.
typedef enum { FO_SUM_IN_BF16, FO_SUM_RUNNING, FO_SUM_IN_FP32 } fo_head_summing;

typedef struct {
  int64_t range_tokens;
  bool holds_blocks;                           // each range is whole blocks, and one chunk
  int64_t chunks;                              // of a range, if every token is counted
  int most_bands, pull_bands;                  // that a chunk has, and that its pulls have room for
  int workers;                                 // pairs of blocks
  int pull_width, weight_width;                // of the gradient products' tiles
  int logits_group, pull_group, weight_group;  // see fo_tiling
  int most_splits, split_overhead;             // see fo_best_splits
  fo_head_summing summing;
  int pull_lead;  // the steps that a worker may be ahead of the slowest, or 0 for any
} fo_head_plan;

// All that a step takes. Only those between the products need the last two.
struct fo_head {
  fo_head_job job;
  fo_head_plan plan;
  fo_nested_matrix input;
  fo_token_job tokens;  // over one dim of tokens, with logits that have no memory
};

// A score may be this far above its row's shift. The hidden states are later divided by the row's
// sum, and must stay within bf16's range.
enum { FO_FARTHEST_ABOVE_SHIFT = 30 };

// Under this cap no entry of E underflows, so each still tells its score.
enum { FO_LARGEST_SMOOTHED_CAP = 43 };

FO_ANYWHERE fo_tiling fo_pull_tiling(const fo_head_plan* plan, int bands, int classes, int hidden) {
  const fo_tiling whole = {bands,
                           fo_tiles_over(hidden, plan->pull_width),
                           fo_tiles_over(classes, FO_STEP),
                           1,
                           plan->pull_group,
                           0};
  return whole;
}

// E times the weight has few tiles and a long sum.
FO_ANYWHERE int fo_pull_splits(const fo_head_plan* plan, const fo_tiling* whole) {
  const int fitting = whole->bands > 0 ? plan->pull_bands / whole->bands : 1;
  return fo_best_splits(whole, plan->workers,
                        fitting < plan->most_splits ? fitting : plan->most_splits,
                        plan->split_overhead);
}

#endif
