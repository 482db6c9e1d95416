// A tile is a few rows of a piece of the line, which is the dim along memory. Its sums stay in L1.
#ifndef FUSEDOPS_CPU_OPS_SUMS_TILES_H
#define FUSEDOPS_CPU_OPS_SUMS_TILES_H

#include "core/integers.h"
#include "cpu/ops/sums/terms.h"
#include "plan/sums/dims.h"
#include "plan/sums/tuning.h"
#include "plan/tuning.h"

enum { TILE_VECTORS = FO_LONGEST_HELD_SLICE(FO_REAL_BYTES == 8) / LANES };

typedef struct {
  const fo_sum_job* job;
  fo_sum_dim line, rows;
  bool sums_line, sums_rows, holds_slices;
  bool goes_down;         // a strip has a vector of each row, since the line is short
  int vectors, height;    // of a whole tile
  int row_pitch, totals;  // of the vectors of its sums
  block_steps steps[FO_SUM_OPERANDS];
} tiling;

typedef struct {
  char* at[FO_SUM_OPERANDS];
  int length, height;
} tile;

// Takes the line and the rows from the list.
static tiling choose_tiling(const fo_sum_job* job, fo_dim_list* list) {
  tiling t = {.job = job, .holds_slices = fo_can_hold_slices(job, list)};
  int at = fo_choose_line(list, t.holds_slices);
  t.sums_line = at >= 0 && list->summed[at];
  t.line = fo_take_dim(list, at);
  at = fo_choose_line(list, false);
  t.sums_rows = at >= 0 && list->summed[at];
  t.rows = fo_take_dim(list, at);
  t.vectors = (int)fo_clamp(fo_ceil_div(t.line.size, LANES), 1, TILE_VECTORS);
  t.height = (int)fo_clamp(fo_min(TILE_VECTORS / t.vectors, t.rows.size), 1, STRIP);
  t.goes_down = t.vectors < t.height && t.vectors < FO_FEWEST_VECTORS_ALONG;
  const int row_totals = t.sums_line ? 1 : t.vectors;
  t.row_pitch = t.sums_rows ? 0 : row_totals;
  t.totals = row_totals * (t.sums_rows ? 1 : t.height);
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    t.steps[i] =
        (block_steps){.lane_step = t.line.stride[i],
                      .vector_step = t.goes_down ? t.rows.stride[i] : t.line.stride[i] * LANES,
                      .ahead = FO_PREFETCH_ALONG,
                      .dtype = (int)job->operands.dtype[i],
                      .itemsize = fo_itemsize(job->operands.dtype[i])};
  }
  return t;
}

// The one that starts at a row and at a vector of the line.
INLINE void find_term_strip(const tiling* t, const tile* own, int row, int vector, term_strip* s) {
  const int left = own->length - vector * LANES;
  s->job = t->job, s->steps = t->steps;
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    s->at[i] = pointer((intptr_t)own->at[i] + row * t->rows.stride[i] +
                       (int64_t)vector * LANES * t->line.stride[i]);
  }
  const int lanes = (int)fo_min(left, LANES);
  s->block = t->goes_down ? (block){own->height, lanes, lanes} : block_along(left);
}

INLINE void add_terms(const vec* terms, int count, vec* restrict sums, int pitch) {
  if (pitch == 0) {
    *sums += sum_of(terms, count);
    return;
  }
  for (int64_t k = 0; k < count; ++k) sums[k * pitch] += terms[k];
}

// The strips of one row, or of all the rows if they go down.
static void add_rows(const tiling* t, const tile* own, int row, vec* sums) {
  const int vectors_apart = t->goes_down ? 1 : STRIP;
  term_strip s;
  vec terms[STRIP];
  vec norms[STRIP];
  source found = {NULL, t->goes_down ? (int64_t)sizeof(vec) : 0};
  if (t->holds_slices) {
    const int slices = t->goes_down ? own->height : 1;
    for (int k = 0; k < slices; ++k) norms[k] = SPLAT(0);
    for (int vector = 0; vector * LANES < own->length; vector += vectors_apart) {
      find_term_strip(t, own, row, vector, &s);
      upstream_terms(&s, terms);
      drop_absent(&s, terms);
      add_terms(terms, s.block.vectors, norms, t->goes_down);
    }
    for (int k = 0; k < slices; ++k) norms[k] = SPLAT(sum_of_lanes(norms[k]));
    found.first = (const char*)norms;
  }
  for (int vector = 0; vector * LANES < own->length; vector += vectors_apart) {
    find_term_strip(t, own, row, vector, &s);
    make_terms(&s, found, terms);
    add_terms(terms, s.block.vectors, sums + (t->sums_line ? 0 : vector),
              t->goes_down ? t->row_pitch : !t->sums_line);
  }
}

static void add_tile(const tiling* t, const tile* own, vec* sums) {
  for (int64_t row = 0; row < (t->goes_down ? 1 : own->height); ++row)
    add_rows(t, own, (int)row, sums + row * t->row_pitch);
}

static void write_totals(const tiling* t, const tile* own, const vec* sums) {
  block_steps steps = t->steps[FO_SUM_TOTAL];
  steps.vector_step = steps.lane_step * LANES;
  const vec factor = SPLAT(t->job->factor);
  for (int row = 0; row < (t->sums_rows ? 1 : own->height); ++row, sums += t->row_pitch) {
    char* to = own->at[FO_SUM_TOTAL] + row * t->rows.stride[FO_SUM_TOTAL];
    if (t->sums_line)
      write_vector(to, 0, steps.dtype, 1, times(SPLAT(sum_of_lanes(*sums)), factor));
    for (int first = 0; !t->sums_line && first < own->length; first += STRIP * LANES) {
      const block b = block_along(own->length - first);
      vec totals[STRIP];
      EACH_VECTOR(k, b.vectors) totals[k] = times(sums[first / LANES + k], factor);
      write_block(to + first * steps.lane_step, &steps, b, totals);
    }
  }
}

#endif
