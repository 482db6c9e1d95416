// Sizes the team of threads and blocks that shares a unit, for the rows and columns strategies.
#include "plan/planner.h"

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

// Each peeled element needs a lane of its own.
static int64_t fewest_lanes(const fo_plan* plan) { return fo_max(plan->peel + plan->reserve, 1); }

static int64_t unit_blocks(const fo_plan* plan) {
  return fo_ceil_div(plan->units, plan->threads / plan->lanes);
}

static int blocks_a_multiprocessor(const sizing* s) {
  const int held = s->two_passes ? s->planner->inputs : 0;
  return FO_RESIDENT_BLOCKS(s->plan->access, held);
}

static int64_t resident_blocks(const sizing* s) {
  return (int64_t)s->planner->limits->multiprocessors * blocks_a_multiprocessor(s);
}

// The most tiles that a thread should keep between its passes.
static int64_t tiles_to_hold(const sizing* s) {
  const bool rows = s->plan->strategy == FO_ROWS;
  return (rows ? FO_ROW_BYTES_TO_HOLD / FO_MAX_THREADS : FO_COLUMN_BYTES_TO_HOLD) / s->tile_bytes;
}

// The cluster that holds a thread's `tiles` between the passes, or 0.
static int64_t blocks_to_hold(const sizing* s, int64_t tiles) {
  const int64_t most = s->planner->limits->max_cluster;
  const int64_t fewest = fo_ceil_div(tiles * s->tile_bytes * FO_MAX_THREADS, FO_ROW_BYTES_TO_HOLD);
  if (fewest > most + most / FO_PARTS_HELD_FOR_ONE_IN_L2) return 0;
  int64_t blocks = fo_ceil_div(tiles, tiles_to_hold(s));
  // With half as much in shared memory, a third block hides the second pass's wait for a mask.
  const bool waits = s->plan->reserve > 0 && blocks_a_multiprocessor(s) > FO_CACHING_BLOCKS;
  if (waits)
    blocks =
        fo_max(blocks, fo_min(fo_ceil_div(tiles, FO_ROW_TILES_BESIDE_A_MASK), FO_PORTABLE_CLUSTER));
  return fo_min(blocks <= FO_PORTABLE_CLUSTER ? blocks : most, most);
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
  if (s->two_passes || tiles < FO_TILES_OF_A_LONG_BLOCK || threads <= wave) return false;
  const int64_t places = fo_ceil_div(threads, wave) * wave;
  return (places - threads) * FO_IDLE_PART_OF_A_THIN_WAVE > places;
}

// Whether long rows fill the chip with a small block each, but are too few for large ones to even
// out. Small blocks then beat both those and clusters.
static bool has_few_waves(const sizing* s) {
  const int64_t wave = resident_blocks(s) * FO_MAX_THREADS;
  const int64_t threads = s->plan->units * FO_SMALL_BLOCK;
  return s->plan->strategy == FO_ROWS && !s->planner->maps && FO_MOVES_VECTORS(s->plan->access) &&
         s->plan->access != FO_BIASED && threads * (1 + s->planner->has_options) >= wave &&
         threads < FO_FEW_WAVES * wave &&
         tiles_a_thread(s, FO_SMALL_BLOCK) >= FO_ROW_TILES_TO_REDUCE;
}

// The fewest lanes whose loads are long enough runs.
static int64_t lanes_for_runs(const sizing* s) {
  const fo_plan* plan = s->plan;
  const int64_t lanes = FO_MOVES_VECTORS(plan->access) ? FO_FEWEST_VECTOR_LANES
                        : plan->spacing == 1           ? FO_FEWEST_GENERAL_PACK_LANES
                                                       : FO_FEWEST_SCALAR_LANES;
  if (plan->access != FO_WIDE) return fo_min(fo_ceil_pow2(s->steps), lanes);
  const int64_t each = s->planner->maps ? FO_FEWEST_WIDE_TO_MAP : FO_FEWEST_WIDE_TO_REDUCE;
  return fo_min(fo_floor_pow2(fo_axis_length(s->planner) / each), lanes);
}

static int64_t row_lanes(const sizing* s) {
  const fo_plan* plan = s->plan;
  const int64_t tiles = tiles_a_thread(s, 1);
  const int64_t fewest = lanes_for_runs(s);
  int64_t each = s->two_passes ? FO_FEWEST_GENERAL_TILES_HELD : FO_FEWEST_GENERAL_TILES;
  const bool is_busy = plan->access == FO_BIASED && s->two_passes && tiles >= FO_SMALLEST_BLOCK &&
                       (plan->reserve > 0 || fo_input_itemsize(s->planner) == 2);
  if (!FO_IS_GENERAL(plan->access) && !is_busy) each = FO_FEWEST_TILES;
  int64_t lanes = fo_max(fo_floor_pow2(tiles / each), fewest);
  if (s->two_passes) lanes = fo_max(lanes, fo_ceil_pow2(fo_ceil_div(tiles, tiles_to_hold(s))));
  if (s->planner->maps && plan->peel > 0)
    lanes = fo_max(lanes, fo_min(tiles, FO_FEWEST_PEELING_WRITERS));
  if (!s->planner->sums && lanes < FO_WARP) {
    // A second tile would finish sectors that the first began.
    const bool splits_sectors =
        !s->planner->has_options && fo_slice_bytes(s->planner) % FO_SECTOR != 0;
    lanes = fo_max(splits_sectors && tiles < FO_WARP ? fo_ceil_pow2(tiles) : fo_floor_pow2(tiles),
                   fewest);
  }
  const bool is_lean = plan->peel == 0 && !s->planner->has_options;
  const int64_t to_reduce =
      FO_MOVES_VECTORS(plan->access) ? FO_FEWEST_LANES_TO_REDUCE * (1 + is_lean) : FO_WARP;
  if (!s->planner->maps && lanes > to_reduce) {
    each = plan->access == FO_WIDE ? FO_WIDE_ROW_TILES_TO_REDUCE : FO_ROW_TILES_TO_REDUCE;
    lanes = fo_max(fo_floor_pow2(tiles / each), to_reduce);
  }
  if (has_few_waves(s)) {
    // One wave of smaller teams beats a second that is mostly empty. The first holds an eighth
    // more than it is sure to.
    const int64_t threads = plan->units * FO_SMALL_BLOCK;
    const int64_t wave = resident_blocks(s) * FO_MAX_THREADS;
    const bool spills =
        fo_input_itemsize(s->planner) == 2 && threads * 8 > wave * 9 && threads * 3 < wave * 5;
    return fo_min(lanes, fo_min(spills ? FO_SMALLEST_BLOCK : FO_SMALL_BLOCK, plan->threads));
  }
  return lanes_to_fill(s, fo_min(lanes, plan->threads), plan->threads);
}

static int64_t column_lanes(const sizing* s) {
  const fo_plan* plan = s->plan;
  // Enough units side by side that one load of a warp covers whole cache lines.
  const int64_t side_by_side = plan->spacing == 1 ? FO_CACHE_LINE / FO_VECTOR_BYTES : FO_WARP;
  const int64_t most = plan->threads / fo_min(fo_ceil_pow2(plan->units_per_line), side_by_side);
  // Where a line is too short for that, lanes make up the width.
  const bool narrow = plan->units_per_line < side_by_side / 2;
  const int64_t for_width = fo_min(FO_WARP / fo_ceil_pow2(plan->units_per_line), most);
  const int64_t fewest = narrow ? fo_min(fo_floor_pow2(s->steps / plan->depth), for_width) : 1;
  if (!s->planner->sums) return lanes_to_fill(s, fewest, most);

  const int64_t to_reduce =
      plan->spacing == 1 ? FO_COLUMN_TILES_TO_REDUCE : FO_SPACED_COLUMN_TILES_TO_REDUCE;
  const int64_t each = s->two_passes ? tiles_to_hold(s) : to_reduce;
  int64_t lanes = fo_clamp(fo_ceil_pow2(fo_ceil_div(tiles_a_thread(s, 1), each)), fewest, most);
  lanes = lanes_to_fill(s, lanes, most);
  while (lanes < most && ends_thinly(s, plan->units * lanes, tiles_a_thread(s, lanes))) lanes *= 2;
  const int64_t blocks_at_most = fo_ceil_div(plan->units * most, plan->threads);
  const int64_t tiles = tiles_a_thread(s, most);
  const bool is_long =
      s->two_passes ? blocks_to_hold(s, tiles) == 0 : tiles > FO_COLUMN_TILES_TO_REDUCE;
  if (is_long && blocks_at_most < FO_WAVES_WITHOUT_A_GRID * resident_blocks(s) &&
      s->planner->limits->has_workspace) {
    const int64_t for_splits =
        resident_blocks(s) * plan->threads / (FO_FEWEST_GRID_SPLITS * plan->units);
    const int64_t wide_enough = plan->threads / fo_ceil_pow2(plan->units_per_line);
    lanes = fo_clamp(fo_floor_pow2(fo_min(for_splits, FO_GRID_COLUMN_LANES)), wide_enough, most);
    const int64_t partials = resident_blocks(s) * plan->threads / plan->units;
    while (lanes < most && partials > lanes * lanes * FO_PARTIALS_A_LANE) lanes *= 2;
  }
  return lanes;
}

static void choose_lanes(const sizing* s) {
  fo_plan* plan = s->plan;
  const int64_t lanes = fo_requested_or(s->planner->request->lanes,
                                        plan->strategy == FO_ROWS ? row_lanes(s) : column_lanes(s));
  plan->lanes = (int)fo_clamp(fo_floor_pow2(lanes), fewest_lanes(plan), plan->threads);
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

static void force_splits(const sizing* s, int splits) {
  set_splits(s, s->planner->request->join == FO_GRID ? FO_GRID : FO_CLUSTER, splits);
}

static void choose_splits(const sizing* s) {
  const fo_plan* plan = s->plan;
  const fo_limits* limits = s->planner->limits;
  const fo_plan_request* request = s->planner->request;
  const int64_t tiles = tiles_a_thread(s, plan->lanes);
  if (!s->planner->sums) {
    const int64_t each =
        plan->strategy == FO_ROWS ? FO_FEWEST_TILES : FO_FEWEST_COLUMN_TILES_TO_MAP;
    set_splits(s, FO_UNJOINED, fo_requested_or(request->splits, tiles / each));
    return;
  }
  if (request->splits > 0 || has_few_waves(s)) {
    force_splits(s, request->splits);
    return;
  }
  const int64_t to_hold = s->two_passes ? blocks_to_hold(s, tiles) : 1;
  const int64_t blocks = unit_blocks(plan);
  const int64_t to_fill = fo_min(resident_blocks(s) / blocks, tiles);
  const int64_t clustered = (int64_t)limits->multiprocessors *
                            (plan->access == FO_WIDE ? 1 : FO_CLUSTERED_BLOCKS_A_MULTIPROCESSOR);
  const int64_t cluster_fill =
      fo_floor_pow2(fo_clamp(to_fill, 1, fo_min(clustered / blocks, limits->max_cluster)));
  int64_t cluster = fo_max(cluster_fill, to_hold);
  while (cluster < FO_PORTABLE_CLUSTER &&
         ends_thinly(s, blocks * cluster * plan->threads, tiles / cluster)) {
    cluster *= 2;
  }
  const bool grid_pays =
      to_hold == 0 || (to_fill > cluster && tiles >= FO_TILES_WORTH_A_GRID * cluster);
  if (grid_pays && limits->has_workspace) {
    set_splits(s, FO_GRID, to_fill);
  } else {
    set_splits(s, FO_CLUSTER, cluster);
    if (plan->splits == FO_AWKWARD_CLUSTER && s->planner->avoids_awkward_clusters)
      force_splits(s, FO_AWKWARD_CLUSTER + 1);
  }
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
    plan->axis_lanes = fo_clamp(wanted, fewest_lanes(plan), fo_floor_pow2(team));
  }
  if (plan->spacing == 0) plan->spacing = plan->axis_lanes;
  if (plan->peel > 0) {
    // With lanes to spare, peel up to a cache line, so that no warp's load straddles an extra one.
    const int64_t line = FO_CACHE_LINE / FO_VECTOR_BYTES * (int64_t)plan->width;
    plan->peel = (int)fo_min(fo_floor_pow2(plan->axis_lanes), line);
  }
}

static void size_memory(const sizing* s) {
  fo_plan* plan = s->plan;
  const fo_limits* limits = s->planner->limits;
  const int unit_bytes = (plan->strategy == FO_ROWS ? 1 : plan->width) * s->real_bytes;
  const int partial_bytes = plan->threads / plan->lanes * s->planner->state_values * unit_bytes;
  const bool spans_warps = plan->lanes > (plan->strategy == FO_ROWS ? FO_WARP : 1);
  const bool shares_sums = spans_warps && s->planner->sums;
  int64_t scratch = shares_sums || s->planner->needs_scratch ? plan->threads * unit_bytes : 0;
  if (plan->join == FO_CLUSTER) scratch = fo_max(scratch, partial_bytes);
  plan->scratch_bytes = (int)fo_ceil_div(scratch, FO_CACHE_LINE) * FO_CACHE_LINE;
  if (plan->join == FO_GRID) plan->workspace_bytes = (size_t)plan->blocks * (size_t)partial_bytes;

  const int layer_bytes = plan->threads * s->tile_bytes;
  if (s->two_passes && plan->join != FO_GRID) {
    const int64_t wanted = tiles_a_thread(s, plan->axis_lanes) - 1;
    const bool streams = wanted * layer_bytes > FO_ROW_BYTES_TO_STREAM;
    const int64_t room =
        fo_min(limits->shared_per_multiprocessor / FO_CACHING_BLOCKS - FO_RESERVED_SHARED,
               limits->shared_per_block);
    const int64_t cached =
        fo_requested_or(s->planner->request->resident_tiles, streams ? 1 : wanted + 1) - 1;
    plan->cached_tiles = (int)fo_max(fo_min(cached, (room - plan->scratch_bytes) / layer_bytes), 0);
  }
  plan->shared_bytes = plan->scratch_bytes + plan->cached_tiles * layer_bytes;
}

void fo_plan_teams(const fo_planner* planner, fo_plan* plan) {
  const int64_t length = fo_axis_length(planner);
  const int real_bytes = plan->access == FO_WIDE ? 8 : 4;
  const int held_bytes = FO_IS_GENERAL(plan->access) ? real_bytes : (int)fo_input_itemsize(planner);
  const int64_t packs = plan->peel > 0 ? length / plan->width : fo_ceil_div(length, plan->width);
  const sizing s = {
      .planner = planner,
      .plan = plan,
      .steps = fo_max(plan->strategy == FO_ROWS ? packs : length, 1),
      .segments = planner->operands->layout.segments,
      .real_bytes = real_bytes,
      .tile_bytes = planner->inputs * plan->depth * plan->width * held_bytes,
      .two_passes = planner->sums && planner->maps,
  };
  choose_lanes(&s);
  choose_splits(&s);
  choose_threads(&s);
  plan->blocks = unit_blocks(plan) * plan->splits;
  choose_axis_lanes(&s);
  size_memory(&s);
}

void fo_plan_totals(const fo_planner* planner, fo_plan* plan) {
  plan->totals = plan->blocks / plan->splits;
  plan->totals_offset = plan->workspace_bytes;
  plan->workspace_bytes += (size_t)plan->totals * 2 * (planner->operands->wide ? 8 : 4);
}

bool fo_finish_plan(const fo_planner* planner, fo_plan* plan, fo_error* error) {
  const fo_layout* layout = &planner->operands->layout;
  plan->early_launch = planner->limits->early_launch;
  const int dims = layout->kept_count + layout->reduced_count;
  if (dims > FO_MANY_DIMS(layout->family.operands) || plan->blocks > INT32_MAX ||
      fo_axis_length(planner) / plan->axis_lanes > INT32_MAX / 2) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "input is too large for one launch: %lld slices in %d separate dims",
                   (long long)layout->slices, dims);
  }
  return true;
}
