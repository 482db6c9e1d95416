// The skeleton of an operator that writes a value for each element: see strips.h and map_steps.h.
#ifndef FUSEDOPS_CPU_SKELETONS_MAP_H
#define FUSEDOPS_CPU_SKELETONS_MAP_H

#include "cpu/skeletons/native_rows.h"
#include "cpu/skeletons/rows.h"

enum { VECTORS_ON_THE_STACK = (16 << 10) / sizeof(vec) };

// In the order of memory.
#define FOR_EACH_STRIP(w, item, column, index)                                        \
  for (int outer = 0; outer < ((w)->across ? 1 : (item)->slices); ++outer)            \
    for (int64_t index = (item)->first_strip; (index) < (item)->end_strip; ++(index)) \
      for (int(column) = outer; (column) < outer + (item)->vectors; ++(column))

INLINE lane_sums take_terms_along(const slice_run* run, vec* held, int slices) {
  vec maxima[LANES];
  vec ones[LANES];
  vec rests[LANES];
  for (int i = 0; i < slices; ++i)
    maxima[i] = largest_of(held_strip(run, held, i, 0).values, (int)run->held, SPLAT(-INFINITY));
  const vec max = largest_of_each(maxima, slices);
  for (int i = 0; i < slices; ++i) {
    const term_sums own = take_terms(held_strip(run, held, i, 0).values, run->held, SPLAT(max[i]));
    ones[i] = own.ones;
    rests[i] = own.rest;
  }
  return state_of_terms(max, (term_sums){sum_of_each(ones, slices), sum_of_each(rests, slices)});
}

static void hold_terms(const slice_run* run, const slice_item* item, vec* held, lane_sums* sums) {
  const walk* w = &run->slices.walk;
  FOR_EACH_STRIP(w, item, column, index) {
    const strip s = strip_in(w, item, column, index);
    load_slice_strip(&run->slices, &s, held_strip(run, held, column, index));
  }
  if (!w->across) {
    *sums = take_terms_along(run, held, item->slices);
    return;
  }
  for (int v = 0; v < item->vectors; ++v)
    sums[v] = take_terms_across(held_strip(run, held, v, 0).values, run->held);
}

static void map_item(const slice_run* run, const slice_item* item, vec* held,
                     const lane_map* maps) {
  const walk* w = &run->slices.walk;
  FOR_EACH_STRIP(w, item, column, index) {
    const strip s = strip_in(w, item, column, index);
    const lane_map map =
        w->across ? maps[column] : (lane_map){SPLAT(maps->max[column]), SPLAT(maps->norm[column])};
    vec values[STRIP];
    vec upstream[STRIP];
    const slice_strip x =
        held ? held_strip(run, held, column, index) : (slice_strip){values, upstream};
    if (!held) load_slice_strip(&run->slices, &s, x);
    if (!held && HOLDS_TERMS) exponentials(x.values, s.block.vectors, map.max, x.values);
    store_mapped(&run->slices, &s, map, x);
  }
}

INLINE void map_columns(const slice_run* run, const slice_item* item, unit_rows* rows, int count) {
  for (int v = 0; v < item->vectors; ++v) {
    vec values[FO_MOST_ROWS];
    vec upstream[FO_MOST_ROWS];
    const slice_strip x = {values, upstream};
    lane_sums sums = {.sum = {0}};
    take_column(rows, v, count, x);
    if (HOLDS_TERMS) {
      sums = take_terms_across(values, count);
    } else {
      JOIN(absorb, STATE)(x, count, true, &sums);
    }
    const lane_map map = make_map((slice_lanes){run, item, v}, sums.max, sums.sum);
    for (int row = 0; row < count; ++row) rows->values[row][v] = mapped(map, x, row);
  }
}

NEVER_INLINE void map_by_rows(const slice_run* run, int64_t begin, int64_t end) {
  unit_rows rows;
  open_rows(run, &rows);
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    load_rows(&rows, &item);
    WITH_COUNT(&rows, map_columns, run, &item, &rows);
    for (int row = 0; row < rows.count; ++row) {
      const strip s = strip_of_row(&rows, &item, row);
      store_slice_strip(&rows.along, &s, rows.values[row]);
    }
  }
}

static void map_range(const slice_run* run, int64_t begin, int64_t end, vec* held) {
  lane_map maps[FO_UNIT_VECTORS];
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    // The pieces of a unit share its maps.
    if (index == begin || item.first_strip == 0) {
      lane_sums sums[FO_UNIT_VECTORS];
      if (held) {
        (HOLDS_TERMS ? hold_terms : sum_item)(run, &item, held, sums);
      } else if (!has_stats(run)) {
        find_sums(run, index, &item, sums);
      }
      for (int v = 0; v < item.vectors; ++v) {
        const lane_sums own = has_stats(run) ? (lane_sums){.sum = {0}} : sums[v];
        maps[v] = make_map((slice_lanes){run, &item, v}, own.max, own.sum + own.lost);
      }
    }
    map_item(run, &item, held, maps);
  }
}

NEVER_INLINE void map_by_columns(slice_run* run, int64_t begin, int64_t end) {
  const walk* w = &run->slices.walk;
  const int64_t slices = fo_min(run->width, w->line->size);
  const int64_t vectors =
      run->held * (1 + TRAITS.from_result) * (w->across ? fo_ceil_div(slices, LANES) : slices);
  vec few[VECTORS_ON_THE_STACK];
  vec* held =
      vectors > VECTORS_ON_THE_STACK ? aligned_alloc(sizeof(vec), vectors * sizeof(vec)) : few;
  if (!held) {
    atomic_store(&run->has_failed, true);
    return;
  }
  map_range(run, begin, end, run->held ? held : NULL);
  if (held != few) free(held);
}

static void map_items(int64_t begin, int64_t end, void* context) {
  slice_run* run = context;
  if (has_native_rows(run)) {
    map_native_rows(run, begin, end);
  } else if (run->held && goes_by_rows(run)) {
    map_by_rows(run, begin, end);
  } else {
    map_by_columns(run, begin, end);
  }
}

bool KERNEL(OPERATOR)(const fo_slice_job* job) {
  return run_items(job, HOLDS_TERMS ? FO_MOST_HELD_TERMS : FO_HELD_ELEMENTS, map_items);
}

#endif
