// Sizes the team of threads and blocks that shares a unit, for the rows and columns strategies.
#include "core/integers.h"
#include "plan/planner.h"

enum {
  CACHE_LINE = 128,
  RESERVED_SHARED = 1024,  // that the driver takes from a multiprocessor for each block
  // A thread's set-up costs about as much as one tile, so it should have two or more.
  FEWEST_TILES = 2,
  // Beyond these, a thread's work is shared out: to more warps in rows, or more lanes in columns.
  ROW_TILES_TO_REDUCE = 8,
  COLUMN_TILES_TO_REDUCE = 64,
  COLUMN_BYTES_TO_HOLD = 256,
  // A block's share of a row, of which one tile a thread is in registers. Two such blocks just fit
  // a multiprocessor on Hopper. Half of it in twice the blocks takes 5 to 12% longer.
  ROW_BYTES_TO_HOLD = 128 << 10,
  // With less for each thread than this, a grid's second launch costs more than it spreads.
  TILES_WORTH_A_GRID = 8,
  // A long column's team is at most this tall, so that its block reads wide runs.
  GRID_COLUMN_LANES = 8,
  // The most partial states that a lane of a grid's first block should merge, one after another.
  PARTIALS_A_LANE = 16,
  // Columns too tall for one block pay for each state that they merge, so threads hold more.
  TALL_COLUMN_BYTES = 576,
  TALLEST_COLUMN_BYTES = 832,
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

static int blocks_a_multiprocessor(const sizing* s) {
  const int held = s->two_passes ? fo_input_count(s->planner->job) : 0;
  return FO_RESIDENT_BLOCKS(s->plan->access, held);
}

static int64_t resident_blocks(const sizing* s) {
  return (int64_t)s->planner->limits->multiprocessors * blocks_a_multiprocessor(s);
}

// The most tiles that a thread should keep between its passes.
static int64_t tiles_to_hold(const sizing* s) {
  const bool rows = s->plan->strategy == FO_ROWS;
  return (rows ? ROW_BYTES_TO_HOLD / FO_MAX_THREADS : COLUMN_BYTES_TO_HOLD) / s->tile_bytes;
}

// The cluster that holds a thread's `tiles` between the passes, or 0.
static int64_t blocks_to_hold(const sizing* s, int64_t tiles) {
  const int64_t most = s->planner->limits->max_cluster;
  const int64_t fewest = fo_ceil_div(tiles * s->tile_bytes * FO_MAX_THREADS, ROW_BYTES_TO_HOLD);
  // Just past the largest cluster, it still pays to leave an eighth to L2.
  if (fewest * 8 > most * 9) return 0;
  const int64_t blocks = fo_ceil_div(tiles, tiles_to_hold(s));
  return fo_min(blocks <= 8 ? blocks : most, most);
}

// Widens the teams of a job too small to fill the chip.
static int64_t lanes_to_fill(const sizing* s, int64_t lanes, int64_t most) {
  const int64_t full_chip = resident_blocks(s) * FO_MAX_THREADS;
  while (lanes < most && s->plan->units * lanes < full_chip && tiles_a_thread(s, lanes) > 1) {
    lanes *= 2;
  }
  return lanes;
}

// Whether a last, thin wave of long blocks would leave much of the chip idle.
static bool ends_thinly(const sizing* s, int64_t threads, int64_t tiles) {
  const int64_t wave = resident_blocks(s) * FO_MAX_THREADS;
  return !s->two_passes && tiles >= 2 * (int64_t)ROW_TILES_TO_REDUCE && threads > wave &&
         threads * 6 < fo_ceil_div(threads, wave) * wave * 5;
}

static int64_t row_lanes(const sizing* s) {
  const fo_plan* plan = s->plan;
  const int64_t tiles = tiles_a_thread(s, 1);
  // Runs of less than 64 bytes a team and access leave L2 too many requests.
  const int64_t fewest = fo_min(fo_ceil_pow2(s->steps), plan->access >= FO_SCALAR ? 8 : 4);
  // A general tile is half as long, and each operand adds to the set-up.
  const int64_t each = plan->access < FO_GENERAL ? FEWEST_TILES
                       : s->two_passes           ? 2 * FEWEST_TILES
                                                 : 4 * FEWEST_TILES;
  int64_t lanes = fo_max(fo_floor_pow2(tiles / each), fewest);
  if (s->planner->job->kernel == FO_LOGSUMEXP && lanes > FO_WARP) {
    lanes = fo_max(fo_floor_pow2(tiles / ROW_TILES_TO_REDUCE), FO_WARP);
  }
  return lanes_to_fill(s, fo_min(lanes, plan->threads), plan->threads);
}

static int64_t column_lanes(const sizing* s) {
  const fo_plan* plan = s->plan;
  // Enough units side by side that one load of a warp covers whole cache lines.
  const int64_t side_by_side = plan->weave == 1 ? CACHE_LINE / FO_VECTOR_BYTES : FO_WARP;
  const int64_t most = plan->threads / fo_min(fo_ceil_pow2(plan->units_per_line), side_by_side);
  // Where a line is too short for that, lanes make up the width.
  const bool narrow = plan->units_per_line < side_by_side / 2;
  const int64_t fewest = narrow ? fo_min(fo_floor_pow2(s->steps / plan->depth), most) : 1;
  if (fo_reads_stats(s->planner->job)) return lanes_to_fill(s, fewest, most);

  // Single elements keep a multiprocessor waiting, so a last, thin wave of long blocks costs more.
  const int64_t to_reduce = COLUMN_TILES_TO_REDUCE / (plan->weave == 1 ? 1 : 4);
  const int64_t each = s->two_passes ? tiles_to_hold(s) : to_reduce;
  int64_t lanes = fo_clamp(fo_ceil_pow2(fo_ceil_div(tiles_a_thread(s, 1), each)), fewest, most);
  lanes = lanes_to_fill(s, lanes, most);
  while (lanes < most && ends_thinly(s, plan->units * lanes, tiles_a_thread(s, lanes))) lanes *= 2;
  const int64_t blocks_at_most = fo_ceil_div(plan->units * most, plan->threads);
  const int64_t tiles = tiles_a_thread(s, most);
  const bool is_long =
      s->two_passes ? blocks_to_hold(s, tiles) == 0 : tiles > COLUMN_TILES_TO_REDUCE;
  if (is_long && blocks_at_most < 4 * resident_blocks(s) && s->planner->limits->has_workspace) {
    // Few long columns go to one grid. With at least four splits each, it is nearly full.
    const int64_t for_four_splits = resident_blocks(s) * plan->threads / (4 * plan->units);
    const int64_t wide_enough = plan->threads / fo_ceil_pow2(plan->units_per_line);
    lanes = fo_clamp(fo_floor_pow2(fo_min(for_four_splits, GRID_COLUMN_LANES)), wide_enough, most);
    const int64_t partials = resident_blocks(s) * plan->threads / plan->units;
    while (lanes < most && partials > lanes * lanes * PARTIALS_A_LANE) lanes *= 2;
  }
  return lanes;
}

static void choose_lanes(const sizing* s) {
  fo_plan* plan = s->plan;
  const int64_t lanes = fo_requested_or(s->planner->request->lanes,
                                        plan->strategy == FO_ROWS ? row_lanes(s) : column_lanes(s));
  // Each peeled element needs a lane of its own.
  plan->lanes = (int)fo_clamp(fo_floor_pow2(lanes), fo_max(plan->peel, 1), plan->threads);
}

static void set_splits(const sizing* s, fo_join join, int64_t splits) {
  const fo_limits* limits = s->planner->limits;
  if (join == FO_CLUSTER) splits = fo_min(splits, limits->max_cluster);
  if (join == FO_GRID) {
    splits = limits->has_workspace ? fo_min(splits, resident_blocks(s) / unit_blocks(s->plan)) : 1;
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
    const int64_t each = plan->strategy == FO_ROWS ? FEWEST_TILES : 2 * FEWEST_TILES;
    set_splits(s, FO_UNJOINED, fo_requested_or(request->splits, tiles / each));
    return;
  }
  if (request->splits > 0) {
    set_splits(s, request->join == FO_GRID ? FO_GRID : FO_CLUSTER, request->splits);
    return;
  }
  const int64_t to_hold = s->two_passes ? blocks_to_hold(s, tiles) : 1;
  const int64_t blocks = unit_blocks(plan);
  const int64_t to_fill = fo_min(resident_blocks(s) / blocks, tiles);
  // Clusters pack badly: a wave of them that should just fit runs as two. So they fill only half.
  const int64_t cluster_fill = fo_floor_pow2(fo_clamp(
      to_fill, 1, fo_min((int64_t)limits->multiprocessors * 2 / blocks, limits->max_cluster)));
  int64_t cluster = fo_max(cluster_fill, to_hold);
  while (cluster < FO_PORTABLE_CLUSTER &&
         ends_thinly(s, blocks * cluster * plan->threads, tiles / cluster)) {
    cluster *= 2;
  }
  const bool grid_pays =
      to_hold == 0 || (to_fill > cluster && tiles >= TILES_WORTH_A_GRID * cluster);
  if (grid_pays && limits->has_workspace) {
    set_splits(s, FO_GRID, to_fill);
  } else {
    set_splits(s, FO_CLUSTER, cluster);
  }
}

static bool try_tall_columns(const sizing* s, int lanes, int64_t most_splits) {
  const int64_t bytes = tiles_a_thread(s, lanes) * s->tile_bytes;
  int64_t splits = fo_ceil_div(bytes, TALL_COLUMN_BYTES);
  splits = splits > FO_PORTABLE_CLUSTER ? most_splits : splits;
  const int64_t blocks = fo_ceil_div(s->plan->units * lanes, FO_SMALL_BLOCK) * splits;
  if (splits > s->planner->limits->max_cluster || bytes > splits * TALLEST_COLUMN_BYTES ||
      blocks < 2 * resident_blocks(s)) {
    return false;
  }
  s->plan->threads = FO_SMALL_BLOCK;
  s->plan->lanes = lanes;
  set_splits(s, FO_CLUSTER, splits);
  return true;
}

// Many columns that a cluster holds. The usual choice takes up to 3.5 times as long in 16 bits,
// where a thread has eight states, and so does any cluster beyond the portable size.
static bool choose_tall_columns(const sizing* s) {
  const fo_plan* plan = s->plan;
  const fo_plan_request* request = s->planner->request;
  if (plan->strategy != FO_COLUMNS || plan->access != FO_VECTOR || !s->two_passes ||
      plan->units_per_line < CACHE_LINE / FO_VECTOR_BYTES ||
      tiles_a_thread(s, FO_WARP) <= tiles_to_hold(s) || request->threads || request->lanes ||
      request->splits) {
    return false;
  }
  const int64_t largest = FO_LARGEST_CLUSTER;
  if (try_tall_columns(s, FO_WARP / 2, FO_PORTABLE_CLUSTER)) return true;
  if (fo_itemsize(s->planner->job->dtype[FO_INPUT]) > 2)
    return try_tall_columns(s, FO_WARP / 2, largest);
  return try_tall_columns(s, FO_WARP, FO_PORTABLE_CLUSTER) || try_tall_columns(s, FO_WARP, largest);
}

// Shrinks the blocks of a team that has no use for a large one.
static void choose_threads(const sizing* s) {
  fo_plan* plan = s->plan;
  const int fewest = plan->strategy == FO_ROWS ? plan->lanes : plan->lanes * FO_WARP;
  if (s->planner->request->threads == 0 && plan->splits == 1 && fewest <= FO_SMALL_BLOCK) {
    plan->threads = FO_SMALL_BLOCK;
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
  const int partial_bytes = plan->threads / plan->lanes * s->planner->state_values * unit_bytes;
  const bool spans_warps = plan->lanes > (plan->strategy == FO_ROWS ? FO_WARP : 1);
  const bool shares_sums = spans_warps && !fo_reads_stats(s->planner->job);
  int64_t scratch = shares_sums || s->planner->needs_scratch ? plan->threads * unit_bytes : 0;
  if (plan->join == FO_CLUSTER) scratch = fo_max(scratch, partial_bytes);
  plan->scratch_bytes = (int)fo_ceil_div(scratch, CACHE_LINE) * CACHE_LINE;
  if (plan->join == FO_GRID) plan->workspace_bytes = (size_t)plan->blocks * (size_t)partial_bytes;

  const int layer_bytes = plan->threads * s->tile_bytes;
  if (s->two_passes && plan->join != FO_GRID) {
    const int64_t wanted = tiles_a_thread(s, plan->axis_lanes) - 1;
    const bool streams = wanted * layer_bytes > 2 * (int64_t)ROW_BYTES_TO_HOLD;
    // Two blocks, so that one loads while the other stores.
    const int64_t room =
        fo_min(limits->shared_per_multiprocessor / 2 - RESERVED_SHARED, limits->shared_per_block);
    const int64_t cached =
        fo_requested_or(s->planner->request->resident_tiles, streams ? 1 : wanted + 1) - 1;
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
  const int64_t packs = plan->peel > 0 ? length / plan->width : fo_ceil_div(length, plan->width);
  const sizing s = {
      .planner = planner,
      .plan = plan,
      .steps = fo_max(plan->strategy == FO_ROWS ? packs : length, 1),
      .segments = job->layout.segments,
      .real_bytes = real_bytes,
      .tile_bytes = fo_input_count(job) * plan->depth * plan->width * held_bytes,
      .two_passes = job->kernel != FO_LOGSUMEXP && !fo_reads_stats(job),
  };
  if (!choose_tall_columns(&s)) {
    choose_lanes(&s);
    choose_splits(&s);
    choose_threads(&s);
  }
  plan->blocks = unit_blocks(plan) * plan->splits;
  choose_axis_lanes(&s);
  size_memory(&s);
}
