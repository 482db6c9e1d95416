// The staged strategy's part of a plan. A block takes a box of the job: a stretch of the axis, of
// the line, and of the next kept dim, whose steps are called groups. It copies each operand's part
// of the box into shared memory as aligned vectors, whatever its own alignment, and computes there.
#ifndef FUSEDOPS_PLAN_STAGED_STAGING_H
#define FUSEDOPS_PLAN_STAGED_STAGING_H

#include "core/layout.h"
#include "plan/runs.h"

enum { FO_BOX_AXIS, FO_BOX_LINE, FO_BOX_GROUPS, FO_BOX_DIMS };

// The slices that a thread takes together. They are evenly spaced along the line or the groups.
#define FO_STAGED_SLICES 4

// Blocks of the most threads that a multiprocessor's registers are sure to hold.
#define FO_STAGED_BLOCKS 4

// One operand's part of a box. It is one run of memory, or a row of runs along one of the box's
// dims. All of this is in bytes, and a step is 0 where the operand is broadcast.
typedef struct {
  int offset;
  int buffer_step;  // from there to every other chunk's copy
  int itemsize;
  int step[FO_BOX_DIMS];
  int run_step[FO_BOX_DIMS];  // the same for the dims within a run, and 0 for the other
  int slice_step;             // between a thread's slices
  int runs_dim;               // FO_BOX_DIMS if there is one run
  fo_runs runs;
  int64_t box_stride[FO_BOX_DIMS];
} fo_region;

// A block goes through its share of the axis a chunk at a time. If there is only one, it may go
// through its slices in several rounds. It writes a chunk's results a piece at a time.
typedef struct {
  int extent[FO_BOX_DIMS];
  int last_extent[FO_BOX_DIMS];
  uint32_t boxes[FO_BOX_DIMS];
  uint32_t chunks, chunks_a_block;  // over all of a slice's segments
  bool has_more_dims;               // than a box has
  uint32_t outers;                  // the steps of all the other kept dims
  int piece;
  int rounds;
  int slots;  // the threads of one lane
  fo_divisor lanes;
  bool lanes_are_neighbours;
  fo_divisor neighbours;  // whichever of the two those are
  fo_divisor line_slots;  // those that share a group
  int spaced_dim, spacing;
  // For a kernel whose threads take one slice at a time: the box's columns, and whether each slice
  // is whole aligned vectors.
  fo_divisor columns;
  bool has_vector_rows;
  int merger_bits;  // log2 of the threads that merge one slice's lanes
  int totals_offset, offer_offset;
  int fetched_count;
  uint8_t fetched[FO_MAX_OPERANDS];
  fo_region region[FO_MAX_OPERANDS];
} fo_staging;

#endif
