// Sizes the team of threads and blocks that shares a unit, for the rows and columns strategies.
#include "core/integers.h"
#include "core/plan_parts.h"

enum {
  CACHE_LINE = 128,
  RESERVED_SHARED = 1024,  // that the driver takes from a multiprocessor for each block
  // Tiles that a thread should have. More spread its set-up; fewer keep the blocks short.
  TILES_TO_REDUCE = 4,
  TILES_TO_MAP = 1,
  // A block that holds more than this leaves too few neighbours to load while it computes.
  RESIDENT_BYTES = 64 << 10,
  // With less for each thread than this, waiting for the whole grid costs more than it spreads.
  TILES_WORTH_A_GRID = 4,
};

typedef struct {
  const fo_planner* planner;
  fo_plan* plan;
  int64_t steps;  // packs along one segment
  int64_t segments;
  int real_bytes, tile_bytes;
  bool two_passes;
} sizing;

static int64_t tiles_a_thread(const sizing* s, int64_t team) {
  return fo_ceil_div(s->steps * s->segments, team * s->plan->depth);
}

static int64_t unit_blocks(const fo_plan* plan) {
  return fo_ceil_div(plan->units, plan->threads / plan->lanes);
}

static int64_t resident_blocks(const sizing* s) {
  return (int64_t)s->planner->limits->multiprocessors *
         FO_RESIDENT_BLOCKS(s->plan->access, s->two_passes);
}

static int64_t comfortable_tiles(const sizing* s) {
  return fo_max(RESIDENT_BYTES / (s->plan->threads * s->tile_bytes), 1);
}

static void choose_lanes(const sizing* s) {
  fo_plan* plan = s->plan;
  const fo_job* job = s->planner->job;
  int64_t fewest = 1;
  int64_t most = plan->threads;
  if (plan->strategy == FO_ROWS) {
    // Enough lanes that one load of the team covers whole sectors.
    fewest = fo_min(fo_ceil_pow2(s->steps), plan->weave == 1 ? 4 : FO_WARP);
  } else {
    // Enough units side by side that one load of a warp covers whole cache lines.
    const int64_t side_by_side = plan->weave == 1 ? CACHE_LINE / FO_VECTOR_BYTES : FO_WARP;
    most = plan->threads / fo_min(fo_ceil_pow2(plan->units_per_line), side_by_side);
    if (plan->units_per_line < side_by_side / 2) fewest = fo_floor_pow2(s->steps / plan->depth);
  }
  const int64_t tiles = fo_reads_stats(job) ? TILES_TO_MAP
                        : s->two_passes     ? (plan->strategy == FO_ROWS ? 1 : comfortable_tiles(s))
                        : plan->strategy == FO_ROWS ? TILES_TO_REDUCE
                                                    : 16 * TILES_TO_REDUCE;
  int64_t lanes = fo_clamp(fo_ceil_pow2(fo_ceil_div(tiles_a_thread(s, 1), tiles)), fewest, most);
  if (fo_reads_stats(job) && plan->strategy == FO_COLUMNS) lanes = fo_clamp(1, fewest, most);
  const int64_t full_chip = resident_blocks(s) * FO_MAX_THREADS;
  while (lanes < most && plan->units * lanes < full_chip && tiles_a_thread(s, lanes) > 1) {
    lanes *= 2;
  }
  lanes = fo_floor_pow2(fo_requested_or(s->planner->request->lanes, lanes));
  // Each peeled element needs a lane of its own.
  plan->lanes = (int)fo_clamp(lanes, fo_max(plan->peel, 1), plan->threads);
}

static void set_splits(const sizing* s, fo_join join, int64_t splits) {
  const fo_limits* limits = s->planner->limits;
  if (join == FO_CLUSTER) splits = fo_min(splits, limits->max_cluster);
  if (join == FO_GRID) {
    splits = limits->grid_sync ? fo_min(splits, resident_blocks(s) / unit_blocks(s->plan)) : 1;
  }
  s->plan->splits = (int)fo_clamp(splits, 1, INT32_MAX / FO_MAX_THREADS);
  s->plan->join = splits > 1 ? join : FO_UNJOINED;
}

static void choose_splits(const sizing* s) {
  const fo_plan* plan = s->plan;
  const fo_limits* limits = s->planner->limits;
  const fo_plan_request* request = s->planner->request;
  const int64_t tiles = tiles_a_thread(s, plan->lanes);
  if (fo_reads_stats(s->planner->job)) {
    const int64_t each = plan->strategy == FO_ROWS ? TILES_TO_MAP : 4 * TILES_TO_MAP;
    set_splits(s, FO_UNJOINED, fo_requested_or(request->splits, fo_ceil_div(tiles, each)));
    return;
  }
  if (request->splits > 0) {
    set_splits(s, request->join == FO_GRID ? FO_GRID : FO_CLUSTER, request->splits);
    return;
  }
  const int64_t to_fill = fo_min(resident_blocks(s) / unit_blocks(plan), tiles);
  int64_t to_hold = 1;
  if (s->two_passes) {
    to_hold = fo_ceil_div(tiles, comfortable_tiles(s));
    // Rows accept crowded blocks, at twice the comfortable size, rather than a second read.
    const int crowding = plan->strategy == FO_ROWS ? 2 : 1;
    if (to_hold > (int64_t)crowding * limits->max_cluster) to_hold = 0;
  }
  const bool cluster_suffices =
      to_hold > 0 && (to_fill <= limits->max_cluster ||
                      tiles <= (int64_t)TILES_WORTH_A_GRID * limits->max_cluster);
  if (cluster_suffices || !limits->grid_sync) {
    set_splits(s, FO_CLUSTER, fo_max(to_fill, to_hold));
  } else {
    set_splits(s, FO_GRID, to_fill);
  }
}

// Shares the team's threads between a slice's segments and the packs of each.
static void choose_axis_lanes(const sizing* s) {
  fo_plan* plan = s->plan;
  const int64_t team = (int64_t)plan->lanes * plan->splits;
  plan->axis_lanes = team;
  if (s->segments > 1) {
    const int64_t for_one_tile = fo_ceil_pow2(fo_ceil_div(s->steps, plan->depth));
    const int64_t left_over = fo_ceil_pow2(fo_ceil_div(team, s->segments));
    const int64_t wanted = fo_max(fo_min(for_one_tile, plan->lanes), left_over);
    plan->axis_lanes = fo_clamp(wanted, fo_max(plan->peel, 1), fo_floor_pow2(team));
  }
  if (plan->weave == 0) plan->weave = plan->axis_lanes;
  if (plan->peel > 0) {
    // With lanes to spare, peel up to a cache line, so that no warp's load straddles an extra one.
    const int64_t line = CACHE_LINE / FO_VECTOR_BYTES * (int64_t)plan->width;
    plan->peel = (int)fo_min(fo_floor_pow2(plan->axis_lanes), line);
  }
}

static void size_memory(const sizing* s) {
  fo_plan* plan = s->plan;
  const fo_limits* limits = s->planner->limits;
  const int unit_bytes = (plan->strategy == FO_ROWS ? 1 : plan->width) * s->real_bytes;
  const int partial_bytes = plan->threads / plan->lanes * 2 * unit_bytes;
  const bool spans_warps = plan->lanes > (plan->strategy == FO_ROWS ? FO_WARP : 1);
  int64_t scratch =
      spans_warps && !fo_reads_stats(s->planner->job) ? plan->threads * unit_bytes : 0;
  if (plan->join == FO_CLUSTER) scratch = fo_max(scratch, partial_bytes);
  plan->scratch_bytes = (int)fo_ceil_div(scratch, CACHE_LINE) * CACHE_LINE;
  if (plan->join == FO_GRID) plan->workspace_bytes = (size_t)plan->blocks * (size_t)partial_bytes;

  const int layer_bytes = plan->threads * s->tile_bytes;
  if (s->two_passes) {
    const int64_t wanted = tiles_a_thread(s, plan->axis_lanes) - 1;
    int64_t room = limits->shared_per_block;
    if (plan->join == FO_GRID || wanted >= 2 * comfortable_tiles(s)) {
      // A grid that waits must be resident all at once, and a stream needs its blocks too.
      room = limits->shared_per_multiprocessor / FO_RESIDENT_BLOCKS(plan->access, true) -
             RESERVED_SHARED;
    }
    const int64_t cached = fo_requested_or(s->planner->request->resident_tiles, wanted + 1) - 1;
    plan->cached_tiles = (int)fo_max(fo_min(cached, (room - plan->scratch_bytes) / layer_bytes), 0);
  }
  plan->shared_bytes = plan->scratch_bytes + plan->cached_tiles * layer_bytes;
}

void fo_plan_teams(const fo_planner* planner, fo_plan* plan) {
  const fo_job* job = planner->job;
  const int64_t length = job->layout.reduced[0].size;
  const int real_bytes = plan->access == FO_WIDE ? 8 : 4;
  const int held_bytes =
      plan->access >= FO_GENERAL ? real_bytes : fo_itemsize(job->dtype[FO_INPUT]);
  const sizing s = {
      .planner = planner,
      .plan = plan,
      .steps = fo_max(plan->strategy == FO_ROWS ? fo_ceil_div(length, plan->width) : length, 1),
      .segments = job->layout.segments,
      .real_bytes = real_bytes,
      .tile_bytes = fo_input_count(job) * plan->depth * plan->width * held_bytes,
      .two_passes = job->kernel != FO_LOGSUMEXP && !fo_reads_stats(job),
  };
  choose_lanes(&s);
  choose_splits(&s);
  plan->blocks = unit_blocks(plan) * plan->splits;
  choose_axis_lanes(&s);
  size_memory(&s);
}
