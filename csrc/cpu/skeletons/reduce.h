// The skeleton of an operator that writes a value for each slice: see strips.h.
#ifndef FUSEDOPS_CPU_SKELETONS_REDUCE_H
#define FUSEDOPS_CPU_SKELETONS_REDUCE_H

#include "cpu/skeletons/rows.h"

// The operator's: writes the results from each slice's state.
INLINE void finish(slice_lanes at, slice_sums sums);

INLINE void reduce_columns(const slice_run* run, const slice_item* item, const unit_rows* rows,
                           int count) {
  for (int v = 0; v < item->vectors; ++v) {
    vec values[FO_MOST_ROWS];
    vec upstream[FO_MOST_ROWS];
    const slice_strip x = {values, upstream};
    slice_sums sums;
    take_column(rows, v, count, x);
    JOIN(absorb, STATE)(x, count, true, &sums);
    finish((slice_lanes){run, item, v}, sums);
  }
}

NEVER_INLINE void reduce_by_rows(const slice_run* run, int64_t begin, int64_t end) {
  unit_rows rows;
  open_rows(run, &rows);
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    load_rows(&rows, &item);
    WITH_COUNT(&rows, reduce_columns, run, &item, &rows);
  }
}

static void reduce_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  if (goes_by_rows(run)) {
    reduce_by_rows(run, begin, end);
    return;
  }
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    if (item.first_strip > 0) continue;
    slice_sums sums[FO_UNIT_VECTORS];
    find_sums(run, index, &item, sums);
    for (int v = 0; v < item.vectors; ++v) {
      finish((slice_lanes){run, &item, v}, sums[v]);
    }
  }
}

bool KERNEL(OPERATOR)(const fo_slice_job* job) { return run_items(job, 0, reduce_items); }

#endif
