// The panels strategy's part of a plan. A panel is a run of neighbouring slices across the axis.
// A block's lanes take its rows in turn, each thread one aligned vector of a row. Lanes are so many
// that a thread's rows all start alike within a vector, so its vectors hold the same slices.
#ifndef FUSEDOPS_PLAN_PANELING_H
#define FUSEDOPS_PLAN_PANELING_H

#include <stddef.h>

#include "plan/runs.h"

// The rows that a thread has in flight while it streams them.
#define FO_PANEL_DEPTH(inputs) (8 / (inputs))
// A thread's states, with a vector between threads against bank conflicts.
#define FO_PANEL_STATES_BYTES(width, state_bytes) ((width) * (state_bytes) + 16)

typedef struct {
  fo_divisor packs;  // of a row: the threads of a lane
  int lanes;
  fo_divisor by_lanes;
  int columns;
  const char* ends[2];  // of the inputs
  // A panel writes the vectors that start in it, so it also needs maps for this many next slices.
  int halo;
  int64_t rows;  // of a block: a multiple of the lanes, and few enough for `by_lanes`
  // So many neighbouring panels start each of their splits together, and so meet in L2.
  int abreast;
  // If not 0, a grid's second launch only merges, and a third maps this many rows a block.
  int mapped_rows;
  size_t merged_offset;  // in the workspace
  // A thread holds all its rows in shared memory, or else streams them through `slots`.
  bool holds;
  bool holds_shifts;  // of all its rows, in a table: see tiles/shifts.cuh
  bool keeps_rows;    // or else the states take their place
  int slots, slot_bytes;
  // Results are gathered from there, to be written along the axis by 1 << writer_bits threads.
  bool transposes;
  int writer_bits;
  int merger_bits;  // log2 of the threads that merge one slice's lanes
  int slots_offset, states_offset, offers_offset, shifts_offset, maps_offset;
} fo_paneling;

#endif
