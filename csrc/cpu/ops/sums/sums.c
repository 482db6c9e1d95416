// Sums the scores' gradient as it is made. A unit is a few neighbouring totals. With few units,
// each is cut into pieces, whose sums wait in memory and are added in order.
#include <stdlib.h>

#include "cpu/ops/sums/terms.h"
#include "cpu/vector/threads.h"

typedef struct {
  const fo_sum_job* job;
  walk walk;
  int width, vectors;  // a unit's totals, and the vectors that hold them
  int64_t strips;      // of a total, over all its segments
  int64_t pieces;
  lane_sums* partials;  // by unit, piece and vector, if there are several pieces
} sum_run;

static void add_strip(const sum_run* run, const strip* s, lane_sums* sums) {
  const walk* w = &run->walk;
  vec terms[STRIP];
  vec other[STRIP];
  make_terms(run->job, w, s, terms);
  if (has(w, FO_OUTPUT)) {
    const vec number = SPLAT(run->job->scale);
    if (has(w, FO_SUM_SCALE)) read_operand(w, s, FO_SUM_SCALE, other);
    for (int k = 0; k < s->vectors; ++k)
      other[k] = times(terms[k], has(w, FO_SUM_SCALE) ? other[k] : number);
    write_strip(w, s, other);
  }
  if (has(w, FO_SUM_FACTOR)) {
    read_operand(w, s, FO_SUM_FACTOR, other);
    for (int k = 0; k < s->vectors; ++k) terms[k] = times(terms[k], other[k]);
  }
  fill_strip(s, terms, 0);
  add_to_sums(sums, sum_of(terms, s->vectors));
}

// Adds strips [first, end) of `count` totals that lie across the lanes, or of one along them.
static void add_strips(const sum_run* run, position start, int count, int64_t first, int64_t end,
                       lane_sums* sums) {
  const walk* w = &run->walk;
  const fo_layout* layout = &w->operands->layout;
  for (int64_t segment = first / w->strips; segment * w->strips < end; ++segment) {
    const position at = sought(start, layout->reduced + 1, layout->reduced_count - 1, segment);
    const int64_t done = segment * w->strips;
    for (int64_t index = fo_max(first - done, 0); index < fo_min(end - done, w->strips); ++index) {
      for (int total = 0; total < count; total += LANES) {
        const position own = total > 0 ? stepped(at, &layout->kept[0], total) : at;
        const strip s = find_strip(w, own, index, (int)fo_min(count - total, LANES));
        add_strip(run, &s, &sums[total / LANES]);
      }
    }
  }
}

static void write_totals(const sum_run* run, position start, int count, const lane_sums* sums) {
  const fo_operands* operands = run->walk.operands;
  const int64_t step = operands->layout.kept[0].stride[FO_SUM_TOTAL];
  for (int total = 0; total < count; total += LANES, ++sums) {
    write_vector(address(operands, &start, FO_SUM_TOTAL) + total * step, step,
                 (int)operands->dtype[FO_SUM_TOTAL], (int)fo_min(count - total, LANES),
                 times(sums->sum + sums->lost, SPLAT(run->job->factor)));
  }
}

static void sum_pieces(int64_t begin, int64_t end, void* context) {
  const sum_run* run = context;
  const fo_layout* layout = &run->walk.operands->layout;
  for (int64_t item = begin; item < end; ++item) {
    const int64_t each = fo_ceil_div(run->strips, run->pieces);
    const int64_t first = fo_min(item % run->pieces * each, run->strips);
    const int64_t last = fo_min(first + each, run->strips);
    position start;
    const int count = find_unit(layout, run->width, item / run->pieces, &start);
    lane_sums own[FO_UNIT_VECTORS];
    lane_sums* sums = run->partials ? run->partials + item * run->vectors : own;
    memset(sums, 0, fo_ceil_div(count, LANES) * sizeof *sums);
    if (run->walk.across) add_strips(run, start, count, first, last, sums);
    for (int total = 0; !run->walk.across && total < count; ++total) {
      lane_sums along = {.sum = {0}};
      add_strips(run, stepped(start, &layout->kept[0], total), 1, first, last, &along);
      sums->sum[total] = sum_of_lanes(along.sum + along.lost);
    }
    if (!run->partials) write_totals(run, start, count, sums);
  }
}

static void join_pieces(int64_t begin, int64_t end, void* context) {
  const sum_run* run = context;
  for (int64_t unit = begin; unit < end; ++unit) {
    position start;
    const int count = find_unit(&run->walk.operands->layout, run->width, unit, &start);
    lane_sums* sums = run->partials + unit * run->pieces * run->vectors;
    for (int64_t piece = 1; piece < run->pieces; ++piece) {
      const lane_sums* other = sums + piece * run->vectors;
      for (int v = 0; v * LANES < count; ++v) add_to_sums(&sums[v], other[v].sum + other[v].lost);
    }
    write_totals(run, start, count, sums);
  }
}

bool KERNEL(sums)(const fo_sum_job* job) {
  const fo_layout* layout = &job->operands.layout;
  const int64_t length = layout->reduced[0].size * layout->segments;
  sum_run run = {.job = job, .walk = start_walk(&job->operands), .pieces = 1};
  run.width = run.walk.across ? FO_UNIT_VECTORS * LANES
                              : (int)fo_clamp(FO_UNIT_ELEMENTS / length, 1, LANES);
  run.vectors = (int)fo_ceil_div(fo_min(run.width, layout->kept[0].size), LANES);
  run.strips = run.walk.strips * layout->segments;
  const int64_t units = count_units(layout, run.width);
  const int64_t elements = fo_min(run.width, layout->kept[0].size) * length;
  if (units < FO_ENOUGH_ITEMS) {
    const int64_t most = fo_min(fo_ceil_div(FO_ENOUGH_ITEMS, units), run.strips);
    run.pieces = fo_clamp(elements / FO_PARALLEL_GRAIN, 1, most);
  }
  if (run.pieces > 1) {
    run.partials = aligned_alloc(sizeof(vec), units * run.pieces * run.vectors * sizeof(lane_sums));
    if (!run.partials) return false;
  }
  in_parallel(units * run.pieces, elements / run.pieces, sum_pieces, &run);
  if (run.partials) in_parallel(units, run.pieces * run.width, join_pieces, &run);
  free(run.partials);
  return true;
}
