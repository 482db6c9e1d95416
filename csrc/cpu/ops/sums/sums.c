// Sums the scores' gradient as it is made. A unit is the tiles that have the same totals, a round
// each. With few units, each is cut into pieces, whose sums wait in memory and are added in order.
#include <stdlib.h>

#include "cpu/ops/sums/tiles.h"
#include "cpu/vector/threads.h"

// A long sum is made of plain sums of this many rounds, or of rows if strips go along them.
enum { SHORT_SUM = 16 };

typedef struct {
  tiling tiling;
  fo_dim_list list;  // the pieces of the line, then those of the rows, then the other dims
  int64_t rounds, pieces;
  vec* partials;  // by unit, piece and total, if there are several pieces
} sum_run;

static tile find_tile(const sum_run* run, int64_t unit, int64_t round) {
  const tiling* t = &run->tiling;
  int64_t offsets[FO_SUM_OPERANDS] = {0};
  int64_t left[2] = {t->line.size, t->rows.size};
  for (int d = 0; d < run->list.count; ++d) {
    const fo_sum_dim* dim = &run->list.dims[d];
    int64_t* number = run->list.summed[d] ? &round : &unit;
    if (dim->size == 1 || *number == 0) continue;
    const int64_t outer = *number < dim->size ? 0 : *number / dim->size;
    const int64_t index = *number - outer * dim->size;
    *number = outer;
    for (int i = 0; i < FO_SUM_OPERANDS; ++i) offsets[i] += index * dim->stride[i];
    if (d < 2) left[d] -= index * dim->advance;
  }
  tile found = {.length = (int)fo_min(left[0], (int64_t)t->vectors * LANES),
                .height = (int)fo_min(left[1], t->height)};
  for (int i = 0; i < FO_SUM_OPERANDS; ++i)
    found.at[i] = pointer((intptr_t)t->job->operands.data[i] + offsets[i]);
  return found;
}

// Adds `parts` to `sums`, and leaves in `parts` what rounding has lost of them.
static void add_parts(vec* sums, vec* parts, int count) {
  for (int k = 0; k < count; ++k) {
    const vec sum = sums[k] + parts[k];
    const vec taken = sum - sums[k];
    const vec lost = (sums[k] - (sum - taken)) + (parts[k] - taken);
    sums[k] = sum;
    parts[k] = CHOOSE(magnitude(sum) < INFINITY, lost, SPLAT(0));
  }
}

static void add_rounds(const sum_run* run, int64_t unit, int64_t first, int64_t end, vec* sums) {
  const tiling* t = &run->tiling;
  const int64_t apart =
      t->sums_rows && !t->goes_down ? fo_ceil_div(SHORT_SUM, t->height) : SHORT_SUM;
  vec parts[TILE_VECTORS];
  const bool is_long = end - first > apart;
  memset(sums, 0, t->totals * sizeof(vec));
  if (is_long) memset(parts, 0, t->totals * sizeof(vec));
  for (int64_t round = first; round < end;) {
    for (const int64_t stop = fo_min(round + apart, end); round < stop; ++round) {
      const tile own = find_tile(run, unit, round);
      add_tile(t, &own, is_long ? parts : sums);
    }
    if (is_long) add_parts(sums, parts, t->totals);
  }
}

static void sum_pieces(int64_t begin, int64_t end, void* context) {
  const sum_run* run = context;
  const int64_t each = fo_ceil_div(run->rounds, run->pieces);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t unit = item / run->pieces;
    const int64_t first = item % run->pieces * each;
    vec own[TILE_VECTORS];
    add_rounds(run, unit, first, fo_min(first + each, run->rounds),
               run->partials ? run->partials + item * run->tiling.totals : own);
    if (run->partials) continue;
    const tile totals = find_tile(run, unit, 0);
    write_totals(&run->tiling, &totals, own);
  }
}

static void join_pieces(int64_t begin, int64_t end, void* context) {
  const sum_run* run = context;
  const int count = run->tiling.totals;
  for (int64_t unit = begin; unit < end; ++unit) {
    vec* sums = run->partials + unit * run->pieces * count;
    for (int64_t apart = 1; apart < run->pieces; apart *= 2) {
      for (int64_t piece = 0; piece + apart < run->pieces; piece += 2 * apart)
        add_terms(sums + (piece + apart) * count, count, sums + piece * count, 1);
    }
    const tile totals = find_tile(run, unit, 0);
    write_totals(&run->tiling, &totals, sums);
  }
}

bool KERNEL(sums)(const fo_sum_job* job) {
  sum_run run;
  const tiling* t = &run.tiling;
  fo_list_dims(&job->operands.layout, &run.list);
  run.tiling = choose_tiling(job, &run.list);
  fo_insert_dim(&run.list, 0, fo_pieces_of(&t->rows, t->height), t->sums_rows);
  fo_insert_dim(&run.list, 0, fo_pieces_of(&t->line, (int64_t)t->vectors * LANES), t->sums_line);
  run.rounds = fo_count_dims(&run.list, true);
  const int64_t units = fo_count_dims(&run.list, false);
  const int64_t elements = run.rounds * t->height * t->vectors * LANES;
  run.pieces = fo_clamp(elements / FO_PARALLEL_GRAIN, 1, fo_ceil_div(FO_ENOUGH_ITEMS, units));
  run.partials = NULL;
  if (run.pieces > 1) {
    run.partials = aligned_alloc(sizeof(vec), units * run.pieces * t->totals * sizeof(vec));
    if (!run.partials) return false;
  }
  in_parallel(units * run.pieces, elements / run.pieces, sum_pieces, &run);
  if (run.partials) in_parallel(units, run.pieces * t->totals * LANES, join_pieces, &run);
  free(run.partials);
  return true;
}
