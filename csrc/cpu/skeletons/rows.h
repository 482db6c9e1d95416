// A walk across an axis of a few elements, as with ranks. A column's strip would be too short to
// pay for finding and moving it, so a unit is moved by rows: a strip along the line for each
// element.
#ifndef FUSEDOPS_CPU_SKELETONS_ROWS_H
#define FUSEDOPS_CPU_SKELETONS_ROWS_H

#include "cpu/skeletons/units.h"

_Static_assert((int)FO_UNIT_VECTORS <= (int)STRIP, "a unit's row must fit in a strip");

typedef struct {
  slice_walk along;  // the line
  int count;
  vec values[FO_MOST_ROWS][STRIP];
  vec upstream[FO_MOST_ROWS][STRIP];
} unit_rows;

// Calls an INLINE function with the count of rows as its last argument: a constant for the fewest.
#define WITH_COUNT(rows, function, ...)            \
  ((rows)->count == 2   ? function(__VA_ARGS__, 2) \
   : (rows)->count == 3 ? function(__VA_ARGS__, 3) \
   : (rows)->count == 4 ? function(__VA_ARGS__, 4) \
                        : function(__VA_ARGS__, (rows)->count))

static bool goes_by_rows(const slice_run* run) {
  const walk* w = &run->slices.walk;
  return w->across && run->strips == 1 && w->operands->layout.reduced[0].size <= FO_MOST_ROWS &&
         w->line->size >= (int64_t)FO_FEWEST_ROW_VECTORS * LANES && lies_across(w->operands);
}

static void open_rows(const slice_run* run, unit_rows* rows) {
  rows->along = run->slices;
  rows->count = (int)run->slices.walk.operands->layout.reduced[0].size;
  for (int i = 0; i < OPERANDS; ++i) {
    block_steps* steps = &rows->along.walk.steps[i];
    steps->vector_step = steps->lane_step * LANES;
    steps->ahead = steps->lane_step * run->width;
  }
}

INLINE strip strip_of_row(const unit_rows* rows, const slice_item* item, int row) {
  return (strip){stepped(item->start, rows->along.walk.operands->layout.reduced, row),
                 block_along(item->slices)};
}

static void load_rows(unit_rows* rows, const slice_item* item) {
  for (int row = 0; row < rows->count; ++row) {
    const strip s = strip_of_row(rows, item, row);
    load_slice_strip(&rows->along, &s, (slice_strip){rows->values[row], rows->upstream[row]});
  }
}

INLINE void take_column(const unit_rows* rows, int column, int count, slice_strip x) {
  ASSUME(count > 0 && count <= FO_MOST_ROWS);
  for (int row = 0; row < count; ++row) {
    x.values[row] = rows->values[row][column];
    if (HAS_SECOND_VALUE) x.upstream[row] = rows->upstream[row][column];
  }
}

#endif
