// The panels strategy's plan: see plan/paneling.h.
#include "plan/planner.h"

typedef struct {
  const fo_planner* planner;
  fo_plan* plan;
  int64_t length, columns;
  int width;     // of a vector
  int period;    // the lanes must be a multiple of this
  bool shifted;  // some rows start within a vector
} sizing;

static bool is_in_step(const fo_planner* planner, int stream) {
  return fo_is_in_step(planner, planner->operands->layout.kept, stream);
}

static bool transposes(const fo_planner* planner) {
  return planner->may_transpose && !is_in_step(planner, FO_OUTPUT) &&
         fo_is_dense_along(planner, &planner->operands->layout.reduced[0], FO_OUTPUT);
}

static bool can_serve(const sizing* s) {
  const fo_planner* planner = s->planner;
  const fo_operands* operands = planner->operands;
  if (operands->layout.segments > 1 || s->length == 0 || s->length > INT32_MAX ||
      !fo_shares_options(planner, 1) || !is_in_step(planner, FO_INPUT) ||
      (planner->inputs > 1 && !is_in_step(planner, FO_SECOND_INPUT))) {
    return false;
  }
  if (!planner->maps || transposes(planner)) return true;
  // In place, a panel would write columns that its neighbour has yet to read.
  const char* output = operands->data[FO_OUTPUT];
  const bool in_place = output == operands->data[FO_INPUT] ||
                        (planner->inputs > 1 && output == operands->data[FO_SECOND_INPUT]);
  return is_in_step(planner, FO_OUTPUT) && !(s->shifted && in_place);
}

// Takes at least this many lanes, and as many columns as the block's threads then cover.
static void choose_columns(const sizing* s, int threads, int64_t lanes) {
  fo_plan* plan = s->plan;
  fo_paneling* paneling = &plan->paneling;
  plan->threads = fo_block_threads(s->planner->request, threads);
  const int spare = s->shifted + (paneling->halo > 0 && s->planner->sums);
  const int64_t most_lanes = (int64_t)plan->threads / (spare + 1) / s->period * s->period;
  lanes = fo_min(fo_ceil_div(lanes, s->period) * s->period, most_lanes);
  const int64_t whole_line = fo_ceil_div(s->columns + (s->shifted ? s->width - 1 : 0), s->width);
  int64_t packs = whole_line;
  paneling->columns = (int)fo_min(s->columns, INT32_MAX);
  if (whole_line > plan->threads / lanes) {
    // Whole sectors, where a row starts on one.
    const int64_t vectors = fo_even_extent(fo_ceil_div(s->columns, s->width),
                                           plan->threads / lanes - spare, s->shifted ? 1 : 2);
    packs = vectors + spare;
    paneling->columns = (int)vectors * s->width;
  }
  const int64_t useful = fo_max(s->length / FO_FEWEST_PANEL_ROWS / s->period * s->period, lanes);
  plan->lanes = paneling->lanes =
      (int)fo_min(plan->threads / packs / s->period * s->period, useful);
  paneling->by_lanes = fo_divisor_of(plan->lanes);
  paneling->packs = fo_divisor_of(packs);
  plan->threads = (int)fo_max(fo_ceil_pow2(packs * plan->lanes), FO_WARP);
  plan->units_per_line = fo_ceil_div(s->columns, paneling->columns);
  plan->units = s->planner->operands->layout.slices / s->columns * plan->units_per_line;
}

static void set_splits(const sizing* s, int64_t splits, fo_join join) {
  fo_plan* plan = s->plan;
  plan->paneling.rows = fo_ceil_div(s->length, splits * plan->lanes) * plan->lanes;
  plan->splits = (int)fo_ceil_div(s->length, plan->paneling.rows);
  plan->join = plan->splits > 1 && s->planner->sums ? join : FO_UNJOINED;
  plan->blocks = plan->units * plan->splits;
  plan->paneling.abreast = plan->join == FO_CLUSTER ? 1 : (int)plan->units_per_line;
}

static int64_t slots_in(const sizing* s, int64_t bytes) {
  bytes = fo_requested_or(s->planner->request->thread_bytes, bytes);
  return fo_max(bytes / FO_VECTOR_BYTES / s->planner->inputs, 1);
}

static int in_vectors(int64_t bytes) {
  return (int)fo_ceil_div(bytes, FO_VECTOR_BYTES) * FO_VECTOR_BYTES;
}

static void size_memory(const sizing* s) {
  const fo_planner* planner = s->planner;
  fo_plan* plan = s->plan;
  fo_paneling* paneling = &plan->paneling;
  const int depth = FO_PANEL_DEPTH(planner->inputs);
  const int streamed =
      paneling->transposes ? (int)fo_max(slots_in(s, FO_TRANSPOSED_PANEL_BYTES), depth) : depth;
  paneling->slots = paneling->holds ? (int)(paneling->rows / plan->lanes) : streamed;
  const int skew = paneling->transposes ? plan->lanes / s->width : 0;
  paneling->slot_bytes = (paneling->packs.count * plan->lanes + skew) * FO_VECTOR_BYTES;
  const int64_t rows = (int64_t)paneling->slots * plan->lanes;
  const int slots_bytes = paneling->slots * planner->inputs * paneling->slot_bytes;
  const int states_bytes =
      planner->sums * plan->threads * FO_PANEL_STATES_BYTES(s->width, planner->panel_state_bytes);
  paneling->slots_offset = planner->needs_scratch ? plan->threads * (int)sizeof(float) : 0;
  // States replace rows that are not needed again.
  paneling->keeps_rows = planner->maps && paneling->holds;
  paneling->states_offset = paneling->slots_offset + (paneling->keeps_rows ? slots_bytes : 0);
  paneling->offers_offset =
      (int)fo_max(paneling->states_offset + states_bytes, paneling->slots_offset + slots_bytes);
  const int offered = paneling->columns + paneling->halo;
  const int offer_bytes = offered * planner->panel_state_bytes;
  // Tokens keep their targets' logits there.
  const bool offers = plan->join == FO_CLUSTER || (planner->sums && planner->needs_scratch);
  paneling->shifts_offset = paneling->offers_offset + (offers ? in_vectors(offer_bytes) : 0);
  const bool reads_shifts = planner->has_options && paneling->rows <= FO_MOST_HELD_SHIFTS;
  paneling->holds_shifts = reads_shifts && (paneling->holds || !paneling->transposes);
  int64_t shifts = paneling->holds_shifts ? paneling->rows : 0;
  if (planner->has_options && paneling->transposes && !paneling->holds_shifts) shifts = rows;
  paneling->maps_offset =
      paneling->shifts_offset + in_vectors((shifts + shifts / s->width) * FO_SHIFT_BYTES);
  const int maps = planner->maps ? (paneling->packs.count + 2) * (s->width + 1) : 0;
  plan->shared_bytes = paneling->maps_offset + maps * planner->map_bytes;
  plan->workspace_bytes = plan->join == FO_GRID ? (size_t)plan->blocks * (size_t)offer_bytes : 0;
  paneling->merged_offset = plan->workspace_bytes;
  if (paneling->mapped_rows > 0) plan->workspace_bytes += (size_t)plan->units * (size_t)offer_bytes;
  paneling->merger_bits =
      fo_floor_log2(fo_min(fo_min(plan->threads / offered, plan->lanes), FO_WARP));
  paneling->writer_bits =
      fo_floor_log2(fo_clamp(fo_min(rows, s->length) / s->width / FO_VECTORS_A_WRITER,
                             FO_FEWEST_WRITERS, FO_MOST_WRITERS));
}

// What it costs for a panel's rows to end where its neighbour's begin.
static int64_t cost_of_edges(const sizing* s) {
  const fo_plan* plan = s->plan;
  const fo_dim* line = &s->planner->operands->layout.kept[0];
  if (plan->units_per_line == 1) return 0;
  const bool splits_sectors =
      fo_start_bits(s->planner, line, FO_INPUT, FO_NO_OPERAND) % FO_SECTOR != 0;
  const int64_t cost = plan->paneling.transposes ? FO_COST_OF_READ_EDGES
                       : splits_sectors          ? FO_COST_OF_RAGGED_EDGES
                                                 : FO_COST_OF_CLEAN_EDGES;
  return cost * s->width / plan->paneling.columns;
}

// A held panel's time beyond the memory floor, as fitted to measurements: see tuning.h.
static int64_t cost_of_holding(const sizing* s) {
  const fo_plan* plan = s->plan;
  const bool packs_badly =
      plan->splits > FO_PORTABLE_CLUSTER && plan->splits < FO_LARGEST_CLUSTER - 1;
  const int64_t written_run =
      plan->paneling.transposes ? fo_ceil_div(plan->paneling.rows, s->width) : INT32_MAX;
  const int64_t seats = plan->units_per_line * plan->threads * s->width;
  return FO_COST_OF_A_CLUSTER * (plan->splits > 1) + FO_COST_OF_AN_UNEVEN_CLUSTER * packs_badly +
         FO_COST_OF_A_SMALL_BLOCK * (plan->threads < FO_MAX_THREADS) +
         (int64_t)FO_COST_OF_A_BLOCK * plan->splits + cost_of_edges(s) +
         FO_COST_OF_WRITTEN_EDGES / written_run +
         FO_COST_OF_SET_UP / (plan->paneling.slots * s->planner->inputs) +
         FO_COST_OF_IDLING * (seats - s->columns * plan->lanes) / seats;
}

static int64_t cost_of_reading_twice(const sizing* s) {
  if (s->plan->paneling.transposes) return FO_COST_OF_TRANSPOSING_TWICE;
  const bool has_16_bits = fo_input_itemsize(s->planner) == 2;
  // Faster memory shortens two reads, but not the turns of a panel whose arithmetic is the limit.
  const int64_t faster = fo_clamp(s->planner->limits->bytes_a_cycle - FO_FITTED_BYTES_A_CYCLE, 0,
                                  FO_FITTED_BYTES_A_CYCLE / 2);
  const int64_t saved = has_16_bits ? FO_COST_OF_A_BYTE_A_CYCLE * faster : 0;
  if (s->planner->inputs > 1) return FO_COST_OF_STREAMING_TWO_INPUTS - saved;
  const bool is_busy = s->planner->has_options && has_16_bits;
  return FO_COST_OF_STREAMING - saved - (is_busy ? FO_COST_OF_HELD_OPTIONS : 0);
}

// With the fewest blocks that hold a panel between two passes. Returns false if no cluster does.
static bool hold_with(const sizing* s, int threads, int64_t lanes) {
  const fo_limits* limits = s->planner->limits;
  const fo_plan_request* request = s->planner->request;
  fo_plan* plan = s->plan;
  const int64_t room = limits->shared_per_multiprocessor / FO_CACHING_BLOCKS - FO_RESERVED_SHARED;
  choose_columns(s, threads, lanes);
  plan->paneling.holds = true;
  const int64_t fewest = fo_ceil_div(s->length, slots_in(s, FO_HELD_PANEL_BYTES) * plan->lanes);
  for (int64_t splits = fo_max(fewest, request->splits); splits <= limits->max_cluster; ++splits) {
    set_splits(s, splits, FO_CLUSTER);
    size_memory(s);
    if (plan->shared_bytes <= room) return true;
  }
  return false;
}

static bool hold(const sizing* s) {
  const fo_plan_request* request = s->planner->request;
  if (request->join == FO_GRID || request->resident_tiles > 0) return false;
  if (request->lanes > 0) return hold_with(s, FO_MAX_THREADS, request->lanes);
  int64_t least = cost_of_reading_twice(s);
  int64_t best_lanes = 0;
  int best_threads = 0;
  for (int threads = FO_MAX_THREADS; threads >= FO_SMALL_BLOCK; threads /= 2) {
    for (int64_t lanes = s->period; lanes <= FO_MOST_HELD_LANES; lanes *= 2) {
      if (!hold_with(s, threads, lanes) || cost_of_holding(s) >= least) continue;
      if (s->plan->splits > fo_requested_or(request->splits, FO_LARGEST_CLUSTER)) continue;
      least = cost_of_holding(s), best_threads = threads, best_lanes = lanes;
    }
  }
  return best_lanes > 0 && hold_with(s, best_threads, best_lanes);
}

static int64_t slots_to_map(const sizing* s) {
  return slots_in(s,
                  s->plan->paneling.transposes ? FO_TRANSPOSED_PANEL_BYTES : FO_MAPPED_PANEL_BYTES);
}

static int64_t splits_to_stream(const sizing* s, int64_t rows) {
  const fo_limits* limits = s->planner->limits;
  const fo_plan* plan = s->plan;
  if (!s->planner->sums) return fo_ceil_div(rows, slots_to_map(s));
  const int64_t slots_bytes = (int64_t)plan->threads * FO_PANEL_DEPTH(1) * FO_VECTOR_BYTES;
  const int64_t resident = fo_resident_blocks(limits, plan->threads, slots_bytes, FO_PANEL_BLOCKS);
  const int64_t most = fo_max(rows / FO_FEWEST_SPLIT_PANEL_ROWS, 1);
  if (s->planner->maps && plan->units * 2 * FO_FEWEST_GRID_SPLITS > resident)
    return fo_min(fo_ceil_div(FO_WAVES_OF_TWO_PASSES * resident, plan->units), most);
  // In 32 bits, one block for each multiprocessor keeps memory busy, and so do two, but no mixture.
  const bool is_light = !s->planner->maps && fo_input_itemsize(s->planner) > 2;
  for (int64_t wave = fo_ceil_div(resident, FO_PANEL_BLOCKS); is_light && wave <= resident;
       wave *= 2) {
    const int64_t splits = fo_min(wave / plan->units, fo_min(most, 2));
    if (plan->units * splits * 4 >= wave * 3) return splits;
  }
  return fo_splits_to_fill(plan->units, resident, most);
}

static void stream(const sizing* s) {
  const fo_planner* planner = s->planner;
  const fo_plan_request* request = planner->request;
  const fo_limits* limits = planner->limits;
  fo_plan* plan = s->plan;
  int64_t lanes = plan->paneling.transposes ? FO_TRANSPOSING_PANEL_LANES : FO_STREAMING_LANES;
  const int64_t rows = planner->maps ? FO_MAPPED_PANEL_ROWS : FO_STREAMED_PANEL_ROWS;
  if (!(planner->maps && planner->sums))
    lanes = fo_clamp(fo_floor_pow2(s->length / rows), s->period, lanes);
  // On a narrow line, a large block would be all lanes.
  const int64_t worthwhile = fo_ceil_div(s->columns, s->width) * fo_max(s->length / rows, lanes);
  const int64_t most = lanes < FO_STREAMING_LANES ? FO_SMALL_BLOCK : FO_MAX_THREADS;
  choose_columns(s, (int)fo_clamp(worthwhile, FO_SMALLEST_BLOCK, most),
                 fo_requested_or(request->lanes, lanes));
  int64_t splits =
      fo_requested_or(request->splits, splits_to_stream(s, fo_ceil_div(s->length, plan->lanes)));
  // Larger ones pack too badly for a wave that should just fit.
  const bool prefers_cluster = !planner->maps && splits == 2 && limits->max_cluster > 1;
  const bool clustered =
      !limits->has_workspace || (request->join ? request->join == FO_CLUSTER : prefers_cluster);
  if (planner->sums && clustered) splits = fo_min(splits, limits->max_cluster);
  set_splits(s, splits, clustered ? FO_CLUSTER : FO_GRID);
  plan->paneling.holds = !(planner->sums && planner->maps) &&
                         plan->paneling.rows <= slots_in(s, FO_WHOLE_PANEL_BYTES) * plan->lanes;
  if (planner->maps && plan->join == FO_GRID) {
    const int64_t mapped = slots_to_map(s) * plan->lanes;
    if (mapped * FO_MAPPERS_WORTH_A_LAUNCH <= plan->paneling.rows)
      plan->paneling.mapped_rows = (int)mapped;
  }
}

bool fo_plan_panels(const fo_planner* planner, fo_plan* plan) {
  const fo_layout* layout = &planner->operands->layout;
  const int width = FO_VECTOR_BYTES / (int)fo_input_itemsize(planner);
  const int64_t stride = layout->reduced[0].stride[FO_INPUT];
  const sizing s = {
      .planner = planner,
      .plan = plan,
      .length = fo_axis_length(planner),
      .columns = layout->kept[0].size,
      .width = width,
      .period = transposes(planner) ? width : fo_vector_period(stride),
      .shifted =
          fo_start_bits(planner, &layout->kept[0], FO_INPUT, FO_NO_OPERAND) % FO_VECTOR_BYTES != 0,
  };
  if (!can_serve(&s)) return false;
  plan->strategy = FO_PANELS;
  plan->access = FO_VECTOR;
  plan->width = width;
  plan->paneling.ends[0] = fo_end_of(planner, FO_INPUT);
  if (planner->inputs > 1) plan->paneling.ends[1] = fo_end_of(planner, FO_SECOND_INPUT);
  plan->paneling.transposes = transposes(planner);
  plan->paneling.halo = planner->maps && s.shifted && !plan->paneling.transposes ? width - 1 : 0;
  if (!(planner->sums && planner->maps && hold(&s))) stream(&s);
  plan->axis_lanes = plan->lanes;
  size_memory(&s);
  return (plan->shared_bytes <= planner->limits->shared_per_block &&
          (plan->paneling.rows + plan->lanes) * plan->lanes <= INT32_MAX) ||
         fo_give_up(plan);
}
