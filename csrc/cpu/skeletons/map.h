// The skeleton of an operator that writes a value for each element: see strips.h.
#ifndef FUSEDOPS_CPU_SKELETONS_MAP_H
#define FUSEDOPS_CPU_SKELETONS_MAP_H

#include "cpu/skeletons/units.h"

// What an operator keeps of a slice between the passes.
typedef struct {
  vec max, norm;
} lane_map;

// The operator's. The first takes each slice's largest element and its state's sum, which are 0 if
// the job has stats. The second gives an element's result.
INLINE lane_map make_map(slice_lanes at, vec max, vec sum);
INLINE vec map_value(lane_map map, vec value, vec upstream);

static void map_item(const slice_walk* w, const slice_item* item, const lane_map* maps) {
  const bool across = w->walk.across;
  for (int slice = 0; slice < (across ? 1 : item->slices); ++slice) {
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      for (int v = 0; v < item->vectors; ++v) {
        const strip s = strip_of(&w->walk, item, slice + v * LANES, index);
        const lane_map map =
            across ? maps[v] : (lane_map){SPLAT(maps->max[slice]), SPLAT(maps->norm[slice])};
        slice_strip x;
        load_slice_strip(w, &s, &x);
        for (int k = 0; k < s.vectors; ++k) {
          x.values[k] = map_value(map, x.values[k], TRAITS.from_result ? x.upstream[k] : SPLAT(0));
        }
        store_slice_strip(w, &s, &x);
      }
    }
  }
}

static void map_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    lane_sums sums[FO_UNIT_VECTORS];
    lane_map maps[FO_UNIT_VECTORS];
    if (!has_stats(run)) find_sums(run, index, &item, sums);
    for (int v = 0; v < item.vectors; ++v) {
      const lane_sums own = has_stats(run) ? (lane_sums){.sum = {0}} : sums[v];
      maps[v] = make_map((slice_lanes){run, &item, v}, own.max, own.sum + own.lost);
    }
    map_item(&run->slices, &item, maps);
  }
}

#ifdef MAPS_SHORT_SLICES
// The operator's, if it defines that name: both passes in place, on slices that fit one strip.
INLINE void map_short_slices(vec* values, int vectors, bool across);

static void map_short_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  const slice_walk* w = &run->slices;
  if (run->strips > 1) {
    map_items(begin, end, context);
    return;
  }
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    for (int slice = 0; slice < item.slices; slice += w->walk.across ? LANES : 1) {
      const strip s = strip_of(&w->walk, &item, slice, 0);
      slice_strip x;
      load_slice_strip(w, &s, &x);
      map_short_slices(x.values, s.vectors, w->walk.across);
      store_slice_strip(w, &s, &x);
    }
  }
}

bool KERNEL(OPERATOR)(const fo_slice_job* job) { return run_items(job, map_short_items); }
#else
bool KERNEL(OPERATOR)(const fo_slice_job* job) { return run_items(job, map_items); }
#endif

#endif
