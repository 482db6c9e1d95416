// How a sum over a broadcast shape is laid over a GPU. Each part of a plan is a kernel's argument.
#ifndef FUSEDOPS_PLAN_SUMS_PLAN_H
#define FUSEDOPS_PLAN_SUMS_PLAN_H

#include "core/sums/job.h"
#include "plan/plan.h"

// What the kernels are compiled for.
#define FO_SUM_DIMS 28
#define FO_LINE_PACK(wide) ((wide) ? 4 : 8)
#define FO_LINE_BLOCKS(wide) ((wide) ? 2 : 3)  // that a multiprocessor is sure to hold
#define FO_JOIN_DEPTH 8                        // splits that a thread has in flight
#define FO_PRODUCT_BATCH_DIMS 4
#define FO_PRODUCT_BLOCKS 2
// A thread's part of a log-product: results, or in backward entries of the right factor.
#define FO_PRODUCT_ROWS 4
#define FO_PRODUCT_COLUMNS 2
#define FO_HELD_DEPTH 2
#define FO_HELD_COLUMNS 16

typedef struct {
  int64_t size;
  int64_t advance;  // the elements that a step moves along the line
  int64_t stride[FO_SUM_OPERANDS];
} fo_sum_dim;

typedef struct {
  int64_t blocks;
  int threads, shared_bytes;
} fo_sum_grid;

// The launch that adds up what the blocks of another left in the workspace, split after split.
typedef struct {
  fo_sum_grid grid;  // no blocks if there is nothing to join
  char* result;
  fo_dtype dtype;
  int splits;
  int run_bits;  // log2 of a block's results. Its other threads share the splits.
  int dim_count;
  int64_t count, offset;  // of the results, and of the first split in the workspace
  double factor;
  struct {
    int64_t size, stride;
  } dims[FO_SUM_DIMS];
} fo_join_plan;

typedef enum { FO_SPACED_PACK, FO_WHOLE_PACK, FO_ONE_ELEMENT } fo_line_form;

typedef struct {
  char* data;
  int64_t element_step, round_step;
  int64_t ahead;  // bytes to what a thread prefetches, or 0
  int skew;       // and more for each lane before its own
  fo_dtype dtype;
  fo_line_form form;
} fo_line_operand;

// The line is the dim along memory. A team of lanes takes a piece of it, a pack each, and goes
// through the summed dims in rounds. A block's teams take `slots` totals, in `shares` parts each.
typedef struct {
  fo_sum_grid grid;
  int lanes;                 // a power of two, or whole warps
  uint32_t lane_reciprocal;  // as a patch's
  int share_bits, slot_bits;
  bool slots_first;    // neighbouring teams differ in their slots
  bool sums_line;      // it is one of the summed dims
  bool within_slice;   // it has one maximum and norm
  bool holds_slices;   // a team has all of a slice, and finds its norm by itself
  bool is_plain;       // see cuda/ops/sums/plain_lines.cu
  bool is_log;         // the terms are log_softmax's
  int spacing;         // between a pack's elements
  int ahead;           // rounds to prefetch
  int splits, groups;  // blocks are numbered by split, and then by group of slots
  int64_t length, items;
  int64_t rounds, rounds_a_segment, rounds_a_split;
  int64_t round_advance;  // along the line
  int64_t split_bytes;    // in the workspace, which stands in for the total if there are splits
  double scale, factor;
  fo_line_operand operand[FO_SUM_OPERANDS];
  int axis, dim_count;  // the kept dims come first, then the axis of the rounds, then the segments
  fo_sum_dim lane, dims[FO_SUM_DIMS];
} fo_line_plan;

// A rectangle that a block's threads move between shared memory and an operand, along the operand.
typedef struct {
  bool transposed;  // the fast index is its first
  int fast, slow;
  int step;             // of the slow index, when every thread has had an element
  uint32_t reciprocal;  // 2^16 / fast, rounded up
  int fast_pitch, slow_pitch;
  int fast_stride[FO_SUM_OPERANDS], slow_stride[FO_SUM_OPERANDS];
  int64_t step_bytes[FO_SUM_OPERANDS];
} fo_patch;

// The left factor, FO_INPUT, has rows by depth. The right one, FO_SUM_BIAS, has depth by columns.
typedef struct {
  fo_sum_grid grid;
  char* data[FO_SUM_OPERANDS];
  fo_dtype dtype[FO_SUM_OPERANDS];
  float scale;
  int row_lanes, column_lanes, depth_lanes;
  int tile_rows, tile_columns, tile_depth;
  int row_tiles, column_tiles, depth_tiles;
  int depth_pitch, column_pitch;  // in shared memory
  fo_patch left, right;

  // Backward. The workspace stands in for both gradients.
  fo_patch slices, left_sums;
  int right_pitch;
  int row_splits, column_splits;
  int64_t rows_a_split;
  int64_t left_split_bytes, right_split_bytes, right_offset;

  int batch_count;
  fo_sum_dim rows, columns, depth, batch[FO_PRODUCT_BATCH_DIMS];
} fo_log_product_plan;

struct fo_sum_plan {
  union {
    fo_line_plan lines;
    fo_log_product_plan product;
  };
  fo_join_plan joins[2];
  size_t workspace_bytes;
  bool early_launch;
};

// Of the request, it heeds lanes, threads and splits, and groups for the shares. With an access, no
// team holds a slice and no plan is plain.
bool fo_plan_lines(const fo_sum_job* job, const fo_limits* limits, const fo_plan_request* request,
                   fo_sum_plan* plan, fo_error* error);

// False if the job is no product, or other kernels do it sooner, or the request has a strategy. It
// heeds splits for the rows, and groups for the columns, or in forward for a thread's rows.
bool fo_plan_log_product(const fo_sum_job* job, const fo_limits* limits,
                         const fo_plan_request* request, fo_sum_plan* plan);

#endif
