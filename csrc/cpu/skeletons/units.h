// The slice operators. A unit's slices are summed, finished together a lane each, and then mapped.
// With few units, each is cut into pieces along the axis, and the sums wait in memory in between.
#ifndef FUSEDOPS_CPU_SKELETONS_UNITS_H
#define FUSEDOPS_CPU_SKELETONS_UNITS_H

#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/skeletons/strips.h"
#include "cpu/vector/threads.h"

typedef struct {
  slice_walk slices;
  int64_t stats_gap;
  int width;       // slices in a unit
  int64_t strips;  // of a slice, over all its segments
  int64_t pieces;
  slice_sums* partials;  // by unit, piece and vector, if there are several pieces
  int64_t held;          // vectors of a slice, if units are held between the passes; else 0
  atomic_bool has_failed;
} slice_run;

typedef struct {
  position start;
  int slices, vectors;
  int64_t first_strip, end_strip;
} slice_item;

INLINE slice_item find_item(const slice_run* run, int64_t index) {
  slice_item item = {.end_strip = run->strips};
  if (run->pieces > 1) {
    const int64_t each = fo_ceil_div(run->strips, run->pieces);
    item.first_strip = index % run->pieces * each;
    item.end_strip = fo_min(item.first_strip + each, run->strips);
    index /= run->pieces;
  }
  item.slices = find_unit(&run->slices.walk, run->width, index, &item.start);
  item.vectors = (item.slices + LANES - 1) / LANES;
  return item;
}

INLINE int lanes_of(const slice_item* item, int vector) {
  return (int)fo_min(item->slices - vector * LANES, LANES);
}

// Of the slice that is `slice` places along the item's line, or of those from there on.
INLINE strip strip_of(const walk* w, const slice_item* item, int slice, int64_t index) {
  const fo_layout* layout = &w->operands->layout;
  position start = stepped(item->start, w->line, slice);
  if (layout->segments > 1) {
    start = sought(start, layout->reduced + 1, layout->reduced_count - 1, index / w->strips);
    index %= w->strips;
  }
  return find_strip(w, start, index, (int)fo_min(item->slices - slice, LANES));
}

// A column is what one run of strips covers: a slice, or across a vector of them.
INLINE strip strip_in(const walk* w, const slice_item* item, int column, int64_t index) {
  return strip_of(w, item, w->across ? column * LANES : column, index);
}

// A strip's place among those of a unit that is held.
INLINE slice_strip held_strip(const slice_run* run, vec* held, int column, int64_t index) {
  vec* values = held + run->held * column * (1 + TRAITS.from_result) + index * STRIP;
  return (slice_strip){values, TRAITS.from_result ? values + run->held : NULL};
}

INLINE void absorb_strip(const slice_run* run, const slice_item* item, int column, int64_t index,
                         vec* held, slice_sums* state) {
  const strip s = strip_in(&run->slices.walk, item, column, index);
  vec values[STRIP];
  vec upstream[STRIP];
  const slice_strip x =
      held ? held_strip(run, held, column, index) : (slice_strip){values, upstream};
  load_slice_strip(&run->slices, &s, x);
  JOIN(absorb, STATE)(x, s.block.vectors, index == item->first_strip, state);
}

// Also leaves what it loads in `held`, unless that is null.
static void sum_item(const slice_run* run, const slice_item* item, vec* held, slice_sums* sums) {
  const slice_sums empty = JOIN(empty, SUMS)();
  for (int v = 0; v < item->vectors; ++v) sums[v] = empty;
  if (run->slices.walk.across) {
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      for (int v = 0; v < item->vectors; ++v) absorb_strip(run, item, v, index, held, &sums[v]);
    }
    return;
  }
  slice_sums own[LANES];
  for (int slice = 0; slice < item->slices; ++slice) {
    own[slice] = empty;
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      absorb_strip(run, item, slice, index, held, &own[slice]);
    }
  }
  *sums = JOIN(unite, STATE)(own, item->slices);
}

static slice_sums* partials_of(const slice_run* run, int64_t index) {
  return run->partials + index * fo_ceil_div(run->width, LANES);
}

static void sum_pieces(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    sum_item(run, &item, NULL, partials_of(run, index));
  }
}

static slice_sums merged_pieces(const slice_run* run, int64_t index, int vector) {
  const int64_t first = index - index % run->pieces;
  slice_sums merged = partials_of(run, first)[vector];
  for (int64_t piece = 1; piece < run->pieces; ++piece) {
    // Plain sums have no maximum, and are merged by the same rule.
    JOIN(merge, SUMS)(&merged, partials_of(run, first + piece)[vector]);
  }
  return merged;
}

// For each vector of the slices of item `index`, over their whole length.
INLINE void find_sums(const slice_run* run, int64_t index, const slice_item* item,
                      slice_sums* sums) {
  if (!run->partials) sum_item(run, item, NULL, sums);
  for (int v = 0; run->partials && v < item->vectors; ++v) sums[v] = merged_pieces(run, index, v);
}

// Neighbouring slices, a lane each.
typedef struct {
  const slice_run* run;
  const slice_item* item;
  int vector;
} slice_lanes;

INLINE bool has_stats(const slice_run* run) {
  return TRAITS.has_stats && has(&run->slices, FO_STATS);
}

// An operand with a value for each slice. Field 1 is the stats' sum.
INLINE char* per_slice(slice_lanes at, int operand, int field) {
  const fo_operands* operands = at.run->slices.walk.operands;
  return address(operands, &at.item->start, operand) + field * at.run->stats_gap +
         (int64_t)at.vector * LANES * at.run->slices.walk.line->stride[operand];
}

INLINE vec read_per_slice(slice_lanes at, int operand, int field) {
  const fo_operands* operands = at.run->slices.walk.operands;
  return read_vector(per_slice(at, operand, field), at.run->slices.walk.line->stride[operand],
                     (int)operands->dtype[operand], lanes_of(at.item, at.vector));
}

INLINE void write_per_slice(slice_lanes at, int operand, int field, vec x) {
  const fo_operands* operands = at.run->slices.walk.operands;
  write_vector(per_slice(at, operand, field), at.run->slices.walk.line->stride[operand],
               (int)operands->dtype[operand], lanes_of(at.item, at.vector), x);
}

INLINE int width_for(int64_t elements, int64_t length, int narrowest) {
  return (int)fo_clamp(elements / length / narrowest * narrowest, narrowest,
                       (int64_t)FO_UNIT_VECTORS * LANES);
}

// Sets the width of the units, and whether they are held. They may be if they have no more than
// `most_held` elements.
INLINE void shape_units(slice_run* run, int64_t length, int64_t most_held) {
  const walk* w = &run->slices.walk;
  const int64_t total = length * w->operands->layout.slices;
  if (!w->across) {
    run->width = width_along(w, length);
  } else if (lies_across(w->operands)) {
    const int64_t wanted = fo_clamp(total / FO_ENOUGH_ITEMS, FO_HELD_ELEMENTS, FO_LARGE_JOBS_UNIT);
    run->width = width_for(wanted, length, FO_NARROWEST_UNIT);
  } else {
    run->width = width_for(FO_TRANSPOSED_ELEMENTS, length, LANES);
  }
  const int64_t elements = length * (w->across ? run->width : fo_min(run->width, w->line->size));
  if (run->strips > 0 && elements <= most_held &&
      (elements / FO_PARALLEL_GRAIN < 2 || count_units(w, run->width) >= FO_FEWEST_HELD_UNITS)) {
    run->held = w->across ? length : fo_ceil_div(length, LANES);
  } else if (w->across && lies_across(w->operands)) {
    // Wide, but not so wide that a small job spends its time on merging pieces.
    run->width = width_for(total / FO_FEWEST_HELD_UNITS, length, FO_NARROWEST_UNIT);
  }
}

// Cuts the job into items, sums their pieces if it has any, and calls `finish` on ranges of items.
// Returns false if it has no memory to work in.
INLINE bool run_items(const fo_slice_job* job, int64_t most_held, fo_range_body* finish) {
  const fo_layout* layout = &job->operands.layout;
  const int64_t length = fo_max(layout->reduced[0].size * layout->segments, 1);
  slice_run run = {.slices = {.scale = (real)job->scale, .factor = (real)job->factor},
                   .stats_gap = job->stats_gap,
                   .pieces = 1};
  walk* w = &run.slices.walk;
  start_walk(w, &job->operands);
  run.strips = w->strips * layout->segments;
  shape_units(&run, length, fo_reads_stats(job) ? 0 : most_held);
  const int64_t units = count_units(w, run.width);
  const int64_t elements = fo_min(run.width, w->line->size) * length;
  if (!run.held && units < FO_ENOUGH_ITEMS && elements / FO_PARALLEL_GRAIN >= 2) {
    run.pieces = fo_min(fo_min(fo_ceil_div(FO_ENOUGH_ITEMS, units), elements / FO_PARALLEL_GRAIN),
                        run.strips);
  }
  const int64_t items = units * run.pieces;
  if (run.pieces > 1 && !fo_reads_stats(job)) {
    run.partials =
        aligned_alloc(sizeof(vec), items * fo_ceil_div(run.width, LANES) * sizeof(slice_sums));
    if (!run.partials) return false;
    in_parallel(items, elements / run.pieces, sum_pieces, &run);
  }
  in_parallel(items, elements / run.pieces, finish, &run);
  free(run.partials);
  return !atomic_load(&run.has_failed);
}

#endif
