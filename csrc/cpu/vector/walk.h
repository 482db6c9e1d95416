// The way through a job's operands, strip by strip. OPERANDS is the family's count of them.
#ifndef FUSEDOPS_CPU_VECTOR_WALK_H
#define FUSEDOPS_CPU_VECTOR_WALK_H

#include "core/integers.h"
#include "core/layout.h"
#include "cpu/vector/blocks.h"
#include "plan/tuning.h"

// A strip's vectors follow each other along one slice, or `across` several: then each lane is a
// slice, and each vector a step along the axis.
typedef struct {
  const fo_operands* operands;
  bool across;
  const fo_dim* line;  // that a unit's slices lie along: kept[0], or kept[1] if that is too short
  block_steps steps[OPERANDS];
  int64_t strip_length, strips;  // along the axis
} walk;

typedef struct {
  int64_t offset[OPERANDS];
} position;

typedef struct {
  position start;
  block block;
} strip;

// Where input and output lie in different ways, a walk across transposes one of them.
static bool lies_across(const fo_operands* operands) {
  const int itemsize = fo_itemsize(operands->dtype[FO_INPUT]);
  const fo_layout* layout = &operands->layout;
  return fo_lies_across(layout) || (layout->kept[0].stride[FO_INPUT] == itemsize &&
                                    layout->reduced[0].stride[FO_INPUT] > itemsize);
}

// Of the operands with a value for each element, which a walk across short rows would transpose.
static int count_streams(const fo_operands* operands) {
  const fo_layout* layout = &operands->layout;
  int streams = 0;
  for (int i = 0; i < OPERANDS; ++i) {
    streams +=
        fo_has(operands, i) && layout->reduced[0].stride[i] != 0 && layout->kept[0].stride[i] != 0;
  }
  return streams;
}

static void choose_direction(walk* w) {
  const fo_layout* layout = &w->operands->layout;
  const int64_t length = layout->reduced[0].size;
  const bool is_short = length * fo_max(count_streams(w->operands), 1) <
                        fo_min(FO_SHORTEST_AXIS_ALONG, (int64_t)FO_FEWEST_AXIS_VECTORS * LANES);
  const int64_t fewest_lanes = LANES / 4 + 1;
  w->line = layout->kept;
  // A few elements on part of a vector don't pay for a unit's own steps.
  const bool wastes_lanes =
      w->line->size < LANES && (!lies_across(w->operands) || w->line->size < fewest_lanes ||
                                w->line->size * length < FO_FEWEST_UNIT_ELEMENTS);
  if (is_short && wastes_lanes && layout->kept_count > 1 && layout->kept[1].size >= LANES)
    ++w->line;
  w->across = w->line->size >= fewest_lanes &&
              (lies_across(w->operands) || (is_short && w->line->size >= fo_min(length, LANES)));
}

static int64_t bytes_ahead(const walk* w, int operand) {
  if (!w->across) return FO_PREFETCH_ALONG;
  const block_steps* steps = &w->steps[operand];
  const fo_layout* layout = &w->operands->layout;
  const bool is_dense = steps->lane_step == steps->itemsize;
  if (layout->reduced[0].size > (is_dense ? FO_MOST_ROWS_AHEAD : FO_SHORTEST_AXIS_ALONG))
    return FO_PREFETCH_NEAR;
  if (!is_dense) return steps->lane_step * 2 * LANES;
  const bool has_next_line = w->line + 1 < layout->kept + layout->kept_count;
  if (has_next_line && w->line->size * steps->itemsize < FO_PREFETCH_ALONG / 2)
    return w->line[1].stride[operand];
  return FO_PREFETCH_ACROSS;
}

static void start_walk(walk* w, const fo_operands* operands) {
  const fo_dim* axis = &operands->layout.reduced[0];
  w->operands = operands;
  choose_direction(w);
  w->strip_length = w->across ? STRIP : STRIP * LANES;
  w->strips =
      w->across ? fo_ceil_div(axis->size, STRIP) : fo_ceil_div(axis->size, (int64_t)STRIP * LANES);
  for (int i = 0; i < OPERANDS; ++i) {
    if (!fo_has(operands, i)) continue;
    w->steps[i] = (block_steps){.lane_step = (w->across ? w->line : axis)->stride[i],
                                .vector_step = axis->stride[i] * (w->across ? 1 : LANES),
                                .dtype = (int)operands->dtype[i],
                                .itemsize = fo_itemsize(operands->dtype[i])};
    w->steps[i].ahead = bytes_ahead(w, i);
  }
}

INLINE position stepped(position from, const fo_dim* dim, int64_t count) {
  // Unrolled, so that the offsets that a caller never uses are never worked out.
#pragma GCC unroll 16
  for (int i = 0; i < OPERANDS; ++i) from.offset[i] += count * dim->stride[i];
  return from;
}

INLINE position sought(position from, const fo_dim* dims, int count, int64_t index) {
  for (int d = 0; d < count; ++d) {
    const int64_t outer = d + 1 < count ? index / dims[d].size : 0;
    from = stepped(from, &dims[d], index - outer * dims[d].size);
    index = outer;
  }
  return from;
}

// A unit is up to `width` neighbouring slices of one line. Returns how many this one has.
INLINE int find_unit(const walk* w, int width, int64_t unit, position* start) {
  const fo_layout* layout = &w->operands->layout;
  const int outer = (int)(w->line - layout->kept) + 1;
  position at = {{0}};
  if (outer > 1) {
    at = stepped(at, layout->kept, unit % layout->kept->size);
    unit /= layout->kept->size;
  }
  if (outer < layout->kept_count) {
    const int64_t units = fo_ceil_div(w->line->size, width);
    at = sought(at, layout->kept + outer, layout->kept_count - outer, unit / units);
    unit %= units;
  }
  *start = stepped(at, w->line, unit * width);
  return (int)fo_min(w->line->size - unit * width, width);
}

static int64_t count_units(const walk* w, int width) {
  const int64_t length = w->line->size;
  return length == 0 ? 0 : w->operands->layout.slices / length * fo_ceil_div(length, width);
}

// Of a walk along. Short slices are finished together, and those that share memory go together.
OUTLINE int width_along(const walk* w, int64_t length) {
  return lies_across(w->operands) ? LANES : (int)fo_clamp(FO_UNIT_ELEMENTS / length, 1, LANES);
}

// `slices` counts the lanes of a walk across.
INLINE strip find_strip(const walk* w, position segment, int64_t index, int slices) {
  const fo_dim* axis = &w->operands->layout.reduced[0];
  const int length = (int)fo_min(axis->size - index * w->strip_length, w->strip_length);
  ASSUME(length > 0 && length <= (w->across ? STRIP : STRIP * LANES));
  if (index > 0) segment = stepped(segment, axis, index * w->strip_length);
  if (w->across) return (strip){segment, {length, slices, slices}};
  return (strip){segment, block_along(length)};
}

INLINE char* address(const fo_operands* operands, const position* at, int operand) {
  return operands->data[operand] + at->offset[operand];
}

INLINE void read_strip(const walk* w, const strip* s, int operand, vec* values) {
  read_block(address(w->operands, &s->start, operand), &w->steps[operand], s->block, values);
}

INLINE void write_strip(const walk* w, const strip* s, const vec* values) {
  write_block(address(w->operands, &s->start, FO_OUTPUT), &w->steps[FO_OUTPUT], s->block, values);
}

// Sets the lanes past the end of a slice.
INLINE void fill_strip(const strip* s, vec* values, real fill) {
  const block b = s->block;
  if (b.last_lanes < b.lanes)
    values[b.vectors - 1] = filled(values[b.vectors - 1], b.last_lanes, fill);
}

#endif
