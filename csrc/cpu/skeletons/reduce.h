// The skeleton of an operator that writes a value for each slice: see strips.h.
#ifndef FUSEDOPS_CPU_SKELETONS_REDUCE_H
#define FUSEDOPS_CPU_SKELETONS_REDUCE_H

#include "cpu/skeletons/units.h"

// The operator's: writes the results from each slice's largest element and its state's sum.
INLINE void finish(slice_lanes at, vec max, vec sum);

static void reduce_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    if (item.first_strip > 0) continue;
    lane_sums sums[FO_UNIT_VECTORS];
    find_sums(run, index, &item, sums);
    for (int v = 0; v < item.vectors; ++v) {
      finish((slice_lanes){run, &item, v}, sums[v].max, sums[v].sum + sums[v].lost);
    }
  }
}

bool KERNEL(OPERATOR)(const fo_slice_job* job) { return run_items(job, reduce_items); }

#endif
