// Chooses the staged strategy's box, and the threads and blocks that share it.
#include "plan/staged/boxes.h"

typedef struct {
  const fo_planner* planner;
  fo_plan* plan;
  int64_t length, columns, groups;
  int64_t place_bytes;  // that a thread's slices take in shared memory, for one place on the axis
  int64_t run_slices;   // that lie between a slice's neighbouring elements
  bool holds;           // a block's share of the axis stays for a second pass
  bool transposes;      // the output runs along the axis, and the input across it
} shaping;

static bool runs_along_axis(const fo_planner* planner, int operand) {
  return fo_box_dim(planner, FO_BOX_AXIS)->stride[operand] <
             fo_box_dim(planner, FO_BOX_LINE)->stride[operand] ||
         fo_box_dim(planner, FO_BOX_LINE)->size == 1;
}

static int64_t element_bytes(const fo_planner* planner) {
  int64_t bytes = 0;
  for (int operand = 0; operand < planner->operands->layout.family.operands; ++operand) {
    if (!fo_has(planner->operands, operand) || (planner->staged >> operand & 1) == 0) continue;
    if (operand == FO_OUTPUT || fo_box_dim(planner, FO_BOX_AXIS)->stride[operand] == 0 ||
        fo_box_dim(planner, FO_BOX_LINE)->stride[operand] == 0) {
      continue;
    }
    bytes += fo_itemsize(planner->operands->dtype[operand]);
  }
  return fo_max(bytes, fo_input_itemsize(planner));
}

static void set_extent(const shaping* s, int dim, int64_t extent) {
  fo_staging* staging = &s->plan->staging;
  const int64_t size = fo_box_dim(s->planner, dim)->size;
  extent = fo_clamp(extent, 1, size);
  const int64_t boxes = fo_ceil_div(size, extent);
  staging->extent[dim] = (int)extent;
  staging->boxes[dim] = (uint32_t)boxes;
  staging->last_extent[dim] = (int)(size - (boxes - 1) * extent);
}

// Gives the box as many slices as `seats` threads take, in all of a block's rounds. Returns the
// number of those that have any.
static int64_t choose_slices(const shaping* s, int64_t seats, bool takes_groups) {
  fo_staging* staging = &s->plan->staging;
  const int64_t grain = FO_SECTOR / fo_input_itemsize(s->planner);
  const int64_t columns = fo_even_extent(s->columns, seats * FO_STAGED_SLICES, grain);
  const int64_t spacing = fo_ceil_div(columns, FO_STAGED_SLICES);
  const int64_t most_groups = takes_groups && columns == s->columns ? s->groups : 1;
  const int64_t groups = fo_even_extent(most_groups, seats / spacing, 1);
  const int64_t spaced_groups =
      seats < columns ? 0 : fo_even_extent(most_groups, seats / columns * FO_STAGED_SLICES, 1);
  // Across groups no slice is missing from a thread, but a box holds more of a tall job.
  const bool spaces_groups = most_groups >= FO_STAGED_SLICES && spaced_groups > groups;
  set_extent(s, FO_BOX_LINE, columns);
  set_extent(s, FO_BOX_GROUPS, spaces_groups ? spaced_groups : groups);
  staging->spaced_dim = spaces_groups ? FO_BOX_GROUPS : FO_BOX_LINE;
  staging->spacing = (int)(spaces_groups ? fo_ceil_div(spaced_groups, FO_STAGED_SLICES) : spacing);
  staging->line_slots = fo_divisor_of(spaces_groups ? columns : spacing);
  return staging->line_slots.count * (spaces_groups ? staging->spacing : groups);
}

static int64_t units_of(const fo_staging* staging) {
  return (int64_t)staging->boxes[FO_BOX_LINE] * staging->boxes[FO_BOX_GROUPS] * staging->outers;
}

static int64_t resident_blocks(const shaping* s, int64_t shared_bytes) {
  return fo_resident_blocks(s->planner->limits, s->plan->threads, shared_bytes, FO_STAGED_BLOCKS);
}

static void set_chunks(const shaping* s, int64_t extent, int64_t splits, fo_join join) {
  fo_plan* plan = s->plan;
  fo_staging* staging = &plan->staging;
  set_extent(s, FO_BOX_AXIS, extent);
  staging->chunks = (uint32_t)(staging->boxes[FO_BOX_AXIS] * s->planner->operands->layout.segments);
  staging->chunks_a_block = (uint32_t)fo_ceil_div(staging->chunks, splits);
  plan->splits = (int)fo_ceil_div(staging->chunks, staging->chunks_a_block);
  plan->join = plan->splits > 1 && s->planner->sums ? join : FO_UNJOINED;
  plan->blocks = units_of(staging) * plan->splits;
}

// For a block that goes through its share of the axis, `places` of them a lane at a time.
static void stream_axis(const shaping* s, int64_t places) {
  const fo_planner* planner = s->planner;
  const fo_plan* plan = s->plan;
  const int64_t grain = (int64_t)plan->lanes * (places >= 8 ? 8 : FO_STAGED_SLICES);
  const int64_t extent = fo_even_extent(s->length, places * plan->lanes, grain);
  const int64_t chunks = fo_ceil_div(s->length, extent) * planner->operands->layout.segments;
  const int64_t resident = resident_blocks(s, 2 * places * s->place_bytes * plan->threads);
  const int64_t most = fo_max(chunks / FO_FEWEST_CHUNKS, 1);
  int64_t splits =
      planner->sums ? fo_splits_to_fill(units_of(&plan->staging), resident, most) : chunks;
  splits = fo_requested_or(planner->request->splits, splits);
  const bool clustered = planner->request->join == FO_CLUSTER || !planner->limits->has_workspace;
  if (planner->sums && clustered) splits = fo_min(splits, planner->limits->max_cluster);
  set_chunks(s, extent, splits, clustered ? FO_CLUSTER : FO_GRID);
}

typedef struct {
  int64_t threads, lanes;
  int64_t places;  // that a lane has of each of its slices, in one chunk
  int64_t splits;  // that hold the axis between them, or 0 if it is streamed
} choice;

static bool try_box(const shaping* s, choice chosen, bool takes_groups) {
  fo_plan* plan = s->plan;
  fo_staging* staging = &plan->staging;
  const fo_planner* planner = s->planner;
  plan->threads = (int)chosen.threads;
  int64_t slots = chosen.threads / chosen.lanes;
  int64_t rounds = 1;
  if (chosen.splits == 1) {
    const int64_t spread =
        planner->operands->layout.slices / (slots * FO_STAGED_SLICES * resident_blocks(s, 0));
    const int64_t each = fo_ceil_div(s->length, chosen.lanes) + planner->slice_places;
    rounds = fo_max(fo_min(chosen.places / each, spread), 1);
  }
  const int64_t seats = choose_slices(s, slots * rounds, takes_groups);
  staging->rounds = (int)fo_ceil_div(seats, slots);
  staging->slots = (int)fo_ceil_div(seats, staging->rounds);
  const int64_t spare =
      chosen.splits == 1 && chosen.lanes == 1 ? 1 : chosen.threads / staging->slots;
  plan->lanes = (int)fo_min(spare, s->length);
  staging->lanes = fo_divisor_of(plan->lanes);
  if (chosen.splits > 0) {
    set_chunks(s, fo_ceil_div(s->length, chosen.splits), chosen.splits, FO_CLUSTER);
  } else {
    stream_axis(s, chosen.places);
  }
  staging->piece = staging->extent[FO_BOX_AXIS];
  if (planner->maps && staging->rounds == 1 && (s->transposes || !fo_lies_as_input(planner))) {
    const int64_t places = FO_PIECE_BYTES / (FO_STAGED_SLICES * fo_input_itemsize(planner));
    if (staging->piece > 2 * places * plan->lanes)
      staging->piece = (int)fo_even_extent(staging->piece, places * plan->lanes, plan->lanes);
  }
  return fo_place_regions(planner, plan);
}

// The lanes at which a chunk's runs are long enough, if its slices can't make them so.
static int64_t lanes_for_runs(const shaping* s, int64_t places) {
  const int64_t bytes = s->run_slices * fo_input_itemsize(s->planner);
  // Without a few chunks, a thread would have too little to make up for its set-up.
  const int64_t for_chunks = fo_floor_pow2(s->length * s->planner->operands->layout.segments /
                                           (places * FO_FEWEST_CHUNKS));
  const int64_t wanted = fo_min(fo_ceil_div(FO_STAGED_RUN_BYTES, bytes * places), for_chunks);
  return s->transposes ? fo_max(wanted, FO_TRANSPOSING_LANES) : wanted;
}

static choice choose(const shaping* s) {
  const fo_plan_request* request = s->planner->request;
  const int64_t segments = s->planner->operands->layout.segments;
  const int64_t bytes =
      fo_requested_or(request->thread_bytes, s->holds ? FO_WHOLE_BOX_BYTES : FO_PASSING_BOX_BYTES);
  choice chosen = {.threads = fo_block_threads(
                       request, s->holds && s->run_slices > 1 ? FO_MAX_THREADS : FO_SMALL_BLOCK),
                   .places = fo_max(bytes / s->place_bytes, 1)};
  const int64_t whole = fo_ceil_pow2(fo_ceil_div(s->length, chosen.places));
  // More lanes would leave a block too few slices for its runs across the axis.
  const int64_t narrowest = s->holds ? FO_SHORTEST_HELD_RUN : FO_SHORTEST_RUN;
  const int64_t fewest_slots = fo_ceil_div(
      fo_min(s->run_slices, narrowest / fo_input_itemsize(s->planner)), FO_STAGED_SLICES);
  if (s->holds && whole * fewest_slots * 2 > chosen.threads)
    chosen.threads = fo_block_threads(request, FO_MAX_THREADS);
  const int64_t most_lanes = fo_max(chosen.threads / fewest_slots, 1);
  chosen.lanes = fo_min(fo_requested_or(request->lanes, fo_min(whole, most_lanes)), chosen.threads);
  int64_t splits = fo_ceil_div(s->length, chosen.lanes * chosen.places);
  const int64_t most_splits = s->holds ? s->planner->limits->max_cluster : 1;
  const int64_t lane_bytes = fo_ceil_div(s->length * s->place_bytes, chosen.lanes);
  if (s->holds && splits > FO_PORTABLE_CLUSTER && request->thread_bytes == 0 &&
      lane_bytes <= most_splits * FO_TALL_BOX_BYTES) {
    splits = fo_max(fo_ceil_div(lane_bytes, FO_TALLEST_BOX_BYTES), FO_PORTABLE_CLUSTER);
  }
  splits = fo_requested_or(request->splits, splits);
  const bool merges_few = s->holds || chosen.lanes <= fo_max(FO_MOST_WHOLE_LANES, request->lanes);
  if (segments == 1 && splits <= most_splits && merges_few && request->join != FO_GRID &&
      request->resident_tiles == 0) {
    chosen.splits = splits;
    // The room that spares a slice more lanes is not worth more rounds.
    chosen.places =
        fo_max(fo_requested_or(request->thread_bytes, FO_WHOLE_BOX_BYTES) / s->place_bytes, 1);
    return chosen;
  }
  chosen.threads = fo_block_threads(request, FO_SMALL_BLOCK);
  const int64_t chunk_bytes = s->planner->sums ? FO_CHUNK_BYTES : FO_PASSING_BOX_BYTES;
  chosen.places = fo_max(fo_requested_or(request->thread_bytes, chunk_bytes) / s->place_bytes, 1);
  chosen.lanes =
      fo_min(fo_requested_or(request->lanes, fo_ceil_pow2(lanes_for_runs(s, chosen.places))),
             chosen.threads);
  return chosen;
}

// Where groups fill a block's seats badly, the spare threads become lanes with too little to do.
// A box of twice the seats is better then, if enough of them fit a multiprocessor.
static bool try_groups(const shaping* s, choice chosen) {
  if (!try_box(s, chosen, true)) return false;
  if (chosen.splits != 1 || chosen.lanes == 1 || s->planner->request->lanes > 0 ||
      2 * (int64_t)s->plan->lanes < 3 * chosen.lanes)
    return true;
  const fo_plan narrow = *s->plan;
  chosen.lanes /= 2;
  const int room =
      s->planner->limits->shared_per_multiprocessor / FO_FEWEST_BOXES - FO_RESERVED_SHARED;
  if (!try_box(s, chosen, true) || s->plan->shared_bytes > room) *s->plan = narrow;
  return true;
}

static bool start_shaping(const fo_planner* planner, fo_plan* plan, shaping* s) {
  const fo_layout* layout = &planner->operands->layout;
  const int64_t length = fo_axis_length(planner);
  const int dims = (int)fo_max(layout->kept_count, 2) + layout->reduced_count;
  if (planner->operands->wide || dims > FO_FEW_DIMS || length == 0) return false;
  const int64_t columns = fo_box_dim(planner, FO_BOX_LINE)->size;
  const int64_t groups = fo_box_dim(planner, FO_BOX_GROUPS)->size;
  const int64_t outers = layout->slices / columns / groups;
  // The kernel counts boxes and chunks in 32 bits.
  if (length * layout->segments * outers > INT32_MAX || layout->slices > UINT32_MAX) return false;
  const bool along = runs_along_axis(planner, FO_INPUT);
  *s = (shaping){
      .planner = planner,
      .plan = plan,
      .length = length,
      .columns = columns,
      .groups = groups,
      .place_bytes = FO_STAGED_SLICES * element_bytes(planner),
      .run_slices = along ? 1 : columns,
      .holds = planner->sums && planner->maps,
      .transposes = planner->maps && along != runs_along_axis(planner, FO_OUTPUT),
  };
  plan->staging.outers = (uint32_t)outers;
  plan->staging.has_more_dims = dims > FO_BOX_DIMS;
  plan->access = FO_GENERAL;
  return true;
}

bool fo_plan_staged(const fo_planner* planner, fo_plan* plan) {
  shaping s;
  if (!start_shaping(planner, plan, &s)) return false;
  plan->strategy = FO_STAGED;
  const choice chosen = choose(&s);
  return try_groups(&s, chosen) || try_box(&s, chosen, false) || fo_give_up(plan);
}

static bool has_vector_rows(const fo_planner* planner, int operand) {
  const fo_dim* axis = fo_box_dim(planner, FO_BOX_AXIS);
  const uint64_t bits = fo_start_bits(planner, axis, operand, FO_NO_OPERAND) |
                        (uint64_t)(axis->size * axis->stride[operand]);
  return fo_is_dense_along(planner, axis, operand) && bits % FO_VECTOR_BYTES == 0;
}

static bool try_whole_slices(const shaping* s, int64_t slices, int64_t most_groups) {
  fo_staging* staging = &s->plan->staging;
  const int64_t columns = fo_even_extent(s->columns, slices, FO_WARP);
  set_extent(s, FO_BOX_LINE, columns);
  set_extent(s, FO_BOX_GROUPS, columns < s->columns ? 1 : fo_min(slices / columns, most_groups));
  set_chunks(s, s->length, 1, FO_UNJOINED);
  staging->piece = (int)s->length;
  staging->slots = s->plan->threads;
  staging->columns = staging->line_slots = fo_divisor_of(columns);
  staging->lanes = fo_divisor_of(1);
  return fo_place_regions(s->planner, s->plan);
}

bool fo_plan_whole_slices(const fo_planner* planner, fo_plan* plan) {
  shaping s;
  if (!start_shaping(planner, plan, &s)) return false;
  const int64_t bytes = (s.length + planner->slice_places) * fo_input_itemsize(planner);
  plan->strategy = FO_PACKED;
  plan->threads = fo_block_threads(planner->request,
                                   bytes > FO_WHOLE_BOX_BYTES && s.run_slices <= FO_SMALLEST_BLOCK
                                       ? FO_SMALLEST_BLOCK
                                       : FO_SMALL_BLOCK);
  const int64_t spread =
      planner->operands->layout.slices / (plan->threads * resident_blocks(&s, 0));
  const int64_t room = fo_requested_or(planner->request->thread_bytes, FO_WHOLE_BOX_BYTES);
  // One short slice would not make up for a thread's set-up.
  const int64_t fitting = fo_max(room / bytes, 3 * bytes <= 2 * room ? 2 : 1);
  const int64_t slices = fo_clamp(spread, 1, fitting) * plan->threads;
  plan->staging.has_vector_rows = planner->inputs == 1 && has_vector_rows(planner, FO_INPUT) &&
                                  (!planner->maps || has_vector_rows(planner, FO_OUTPUT));
  return try_whole_slices(&s, slices, s.groups) || try_whole_slices(&s, slices, 1) ||
         fo_give_up(plan);
}
