// How a job is laid over a GPU. A plan is a pure function of the job and the device's limits.
#ifndef FUSEDOPS_PLAN_PLAN_H
#define FUSEDOPS_PLAN_PLAN_H

#include "core/backend.h"
#include "plan/paneling.h"
#include "plan/staged/staging.h"

struct fo_limits {
  int multiprocessors;  // 0 for a CPU
  int shared_per_multiprocessor, shared_per_block;
  int max_cluster;     // 1 before Hopper
  bool has_workspace;  // the caller can allocate some
  bool early_launch;   // a kernel can start while the one before it drains (Hopper)
  bool runs_head;      // it takes the code of sm_90a
  int bytes_a_cycle;   // that memory can move for each multiprocessor: 12 on an H100, 18 on an H200
};

typedef enum {
  FO_SERIAL = 1,  // the CPU: slice after slice
  FO_REGISTERS,   // a short axis across lines: a thread holds whole slices
  FO_PACKED,      // short slices back to back: copied flat through shared memory
  FO_STAGED,      // any alignment, dtypes and options, through shared memory: plan/staged/staging.h
  FO_SHORT_ROWS,  // part of a warp holds an aligned row in one tile a thread
  FO_ROWS,        // a team of threads reads one slice along memory
  FO_COLUMNS,     // a team of threads reads a few neighbouring slices across memory
  FO_PANELS,      // a block reads many of them as aligned vectors: plan/paneling.h
} fo_strategy;

#define FO_HAS_TEAMS(strategy) ((strategy) == FO_ROWS || (strategy) == FO_COLUMNS)

// A thread moves a pack of `width` elements at once, and a tile of `depth` packs between waits.
typedef enum {
  FO_VECTOR = 1,  // one dtype, no options: 16-byte packs
  FO_SCALED,      // the same along rows, with a positive number as scale and a dense mask
  FO_BIASED,      // and with a dense bias of that dtype
  FO_SCALAR,      // one dtype, no options, any strides
  FO_SINGLE,      // the same with packs of one: the least delay for a tiny job
  FO_GENERAL,     // any dtypes, strides and options, in fp32
  FO_WIDE,        // the same in fp64, with room for many dims
} fo_access;

#define FO_SCALES_VECTORS(access) ((access) == FO_SCALED || (access) == FO_BIASED)
#define FO_MOVES_VECTORS(access) ((access) == FO_VECTOR || FO_SCALES_VECTORS(access))
#define FO_IS_GENERAL(access) ((access) == FO_GENERAL || (access) == FO_WIDE)

// How the blocks that share a slice learn of each other's sums: in a cluster through shared memory,
// and in a grid through workspace and a second launch.
typedef enum { FO_UNJOINED = 1, FO_CLUSTER, FO_GRID } fo_join;

// How one operand's pack lies in memory.
typedef enum { FO_STRIDED, FO_CONTIGUOUS, FO_REPEATED } fo_pack_form;

// What the kernels are compiled for.
#define FO_WARP 32
#define FO_VECTOR_BYTES 16
#define FO_VECTOR_DEPTH 4
#define FO_SCALAR_WIDTH 4
#define FO_SCALAR_DEPTH(itemsize, inputs) ((itemsize) * (inputs) == 2 ? 8 : 4)
#define FO_GENERAL_DEPTH(wide) ((wide) ? 2 : 4)
#define FO_REGISTER_AXIS 8
#define FO_LONG_REGISTER_AXIS 16  // for one input, unless vectors are held for a second pass
#define FO_SHIFTED_VECTOR_AXIS 4  // beyond it, options come with single elements
#define FO_SHIFT_BYTES 8
#define FO_PANEL_BLOCKS 2  // a third would leave too few registers
#define FO_FEW_DIMS 6
#define FO_MANY_DIMS(operands) (400 / (1 + (operands)))  // as many as a kernel's arguments hold
#define FO_MAX_THREADS 256
#define FO_PORTABLE_CLUSTER 8
#define FO_LARGEST_CLUSTER 16
// Blocks that a multiprocessor is sure to hold, at 64, 80 or 128 registers a thread. `held` counts
// the inputs that stay in registers for a second pass.
#define FO_RESIDENT_BLOCKS(access, held)                            \
  ((access) == FO_WIDE || ((access) == FO_SCALED && (held) == 2) || \
           ((access) == FO_BIASED && (held) == 1)                   \
       ? 2                                                          \
   : (access) == FO_VECTOR && (held) == 0 ? 4                       \
                                          : 3)

// The packed strategy's job is a dense run of groups, each `inner` interleaved slices.
typedef struct {
  int groups;  // of a block
  fo_divisor inner;
  int shifts_offset;
  bool transposes;  // only the output is packed, and the input has a run for each place of the axis
  fo_runs runs;
} fo_packing;

// A unit is what one team reduces: a slice in rows, `width` neighbouring slices in columns.
// A line is the run of slices along kept[0].
struct fo_plan {
  fo_strategy strategy;
  fo_access access;
  fo_join join;
  int width, depth;
  int threads;  // in a block
  int lanes;    // threads of a team in one block: a power of two
  int splits;   // blocks that share a unit
  int64_t blocks;
  int64_t axis_lanes;  // of a team's lanes * splits threads, those that share a segment
  int64_t units, units_per_line;
  int64_t spacing;   // between a pack's elements, along the axis (rows) or the line
  int peel;          // rows: single elements are taken up to a multiple of this many
  int reserve;       // and this many more at the end, beside an operand that is out of step
  int cached_tiles;  // that a thread keeps in shared memory between its two passes
  bool shifts;       // its slices share a scale, a bias and a mask: see tiles/shifts.cuh
  int scratch_bytes, shared_bytes;
  size_t workspace_bytes;
  bool early_launch;
  fo_pack_form form[FO_MAX_OPERANDS];

  // The rest are for passes over logits.
  bool across;  // neighbouring tokens are nearer in memory than neighbouring classes
  // For a mean or a sum, each block of tokens leaves a total in the workspace for a second launch.
  int64_t totals;
  size_t totals_offset;

  fo_packing packing;
  fo_paneling paneling;
  fo_staging staging;
};

// Choices that tests and tuning take out of the planner's hands. 0 leaves a choice to it, and a
// choice that can't serve the job is ignored.
typedef struct {
  int strategy, access, join, threads, lanes, splits, groups;
  int thread_bytes;    // that it holds in shared memory, if packed, staged or in panels
  int resident_tiles;  // cached ones, plus the one in registers
} fo_plan_request;

bool fo_plan_slices(const fo_slice_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error);

#endif
