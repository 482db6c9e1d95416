// The way through a job's operands, strip by strip. OPERANDS is the family's count of them.
#ifndef FUSEDOPS_CPU_VECTOR_WALK_H
#define FUSEDOPS_CPU_VECTOR_WALK_H

#include "core/integers.h"
#include "core/layout.h"
#include "cpu/vector/access.h"
#include "plan/tuning.h"

// A strip's vectors follow each other along one slice, or `across` several: then each lane is a
// slice, and each vector a step along the axis.
typedef struct {
  const fo_operands* operands;
  bool across;
  int64_t lane_step[OPERANDS], vector_step[OPERANDS];
  int64_t strip_length, strips;  // along the axis
  int64_t ahead;                 // bytes to prefetch
} walk;

typedef struct {
  int64_t offset[OPERANDS];
} position;

typedef struct {
  position start;
  int vectors;
  int lanes, last_lanes;  // that exist in each vector, and in the last
} strip;

static walk start_walk(const fo_operands* operands) {
  const fo_dim* axis = &operands->layout.reduced[0];
  const fo_dim* line = &operands->layout.kept[0];
  walk w = {.operands = operands};
  w.across = line->size > 2 && (fo_lies_across(&operands->layout) ||
                                (axis->size < FO_SHORTEST_AXIS_ALONG && line->size > axis->size));
  for (int i = 0; i < OPERANDS; ++i) {
    w.lane_step[i] = (w.across ? line : axis)->stride[i];
    w.vector_step[i] = axis->stride[i] * (w.across ? 1 : LANES);
  }
  w.strip_length = w.across ? STRIP : STRIP * LANES;
  w.ahead = w.across ? FO_PREFETCH_ACROSS : FO_PREFETCH_ALONG;
  w.strips = fo_ceil_div(axis->size, w.strip_length);
  return w;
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
INLINE int find_unit(const fo_layout* layout, int width, int64_t unit, position* start) {
  const int64_t length = layout->kept[0].size;
  const int64_t line = layout->kept_count > 1 ? unit / fo_ceil_div(length, width) : 0;
  const int64_t first = (line > 0 ? unit % fo_ceil_div(length, width) : unit) * width;
  *start = sought((position){{0}}, layout->kept + 1, layout->kept_count - 1, line);
  *start = stepped(*start, &layout->kept[0], first);
  return (int)fo_min(length - first, width);
}

static int64_t count_units(const fo_layout* layout, int width) {
  const int64_t length = layout->kept[0].size;
  return length == 0 ? 0 : layout->slices / length * fo_ceil_div(length, width);
}

// `slices` counts the lanes of a walk across.
INLINE strip find_strip(const walk* w, position segment, int64_t index, int slices) {
  const fo_dim* axis = &w->operands->layout.reduced[0];
  const int length = (int)fo_min(axis->size - index * w->strip_length, w->strip_length);
  ASSUME(length > 0 && length <= (w->across ? STRIP : STRIP * LANES));
  if (index > 0) segment = stepped(segment, axis, index * w->strip_length);
  if (w->across) return (strip){segment, length, slices, slices};
  return (strip){segment, (length + LANES - 1) / LANES, LANES, (length - 1) % LANES + 1};
}

INLINE char* address(const fo_operands* operands, const position* at, int operand) {
  return operands->data[operand] + at->offset[operand];
}

INLINE int lanes_in(const strip* s, int vector) {
  return vector + 1 < s->vectors ? s->lanes : s->last_lanes;
}

// The usual case gets a loop of its own, with no choice in it.
INLINE void read_strip(const walk* w, const strip* s, int operand, vec* values) {
  const char* from = address(w->operands, &s->start, operand);
  const int64_t lane_step = w->lane_step[operand];
  const int64_t step = w->vector_step[operand];
  const int dtype = (int)w->operands->dtype[operand];
  if (is_native(lane_step, dtype) && s->last_lanes == LANES) {
    for (int k = 0; k < s->vectors; ++k) {
      values[k] = load_whole(from + k * step);
      __builtin_prefetch(pointer((intptr_t)from + k * step + w->ahead));
    }
    return;
  }
  for (int k = 0; k < s->vectors; ++k)
    values[k] = read_vector(from + k * step, lane_step, dtype, lanes_in(s, k));
}

INLINE void write_strip(const walk* w, const strip* s, const vec* values) {
  char* to = address(w->operands, &s->start, FO_OUTPUT);
  const int64_t lane_step = w->lane_step[FO_OUTPUT];
  const int64_t step = w->vector_step[FO_OUTPUT];
  const int dtype = (int)w->operands->dtype[FO_OUTPUT];
  if (is_native(lane_step, dtype) && s->last_lanes == LANES) {
    for (int k = 0; k < s->vectors; ++k) {
      memcpy(to + k * step, &values[k], sizeof(vec));
      __builtin_prefetch(pointer((intptr_t)to + k * step + w->ahead), 1);
    }
    return;
  }
  for (int k = 0; k < s->vectors; ++k)
    write_vector(to + k * step, lane_step, dtype, lanes_in(s, k), values[k]);
}

// Sets the lanes past the end of a slice.
INLINE void fill_strip(const strip* s, vec* values, real fill) {
  if (s->last_lanes < s->lanes)
    values[s->vectors - 1] = filled(values[s->vectors - 1], s->last_lanes, fill);
}

#endif
