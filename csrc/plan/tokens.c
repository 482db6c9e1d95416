#include "plan/tokens.h"

#include "plan/planner.h"

enum { STATE_VALUES = 4 };  // in fo_token_state

static fo_strategy choose_strategy(const fo_planner* planner) {
  if (FO_HAS_TEAMS(planner->request->strategy)) return planner->request->strategy;
  const bool is_short = fo_slice_bytes(planner) < FO_SHORTEST_SHARED_TOKEN;
  return is_short || fo_lies_across(&planner->operands->layout) ? FO_COLUMNS : FO_ROWS;
}

static bool has_usual_scores(const fo_token_job* job) {
  return job->options.softcap == 0 && job->scale > 0 && !fo_has(&job->operands, FO_TOKEN_SCALE) &&
         !job->extras.scale_gradient && job->extras.picks <= 1 &&
         !fo_has(&job->operands, FO_CLASS_MASK) && !job->extras.describes;
}

static bool has_usual_options(const fo_token_job* job) {
  return has_usual_scores(job) && !fo_smooths_over_weights(job);
}

// Whether smoothing can load the weights in packs beside those of aligned rows.
static bool has_weights_in_step(const fo_token_job* job, const fo_planner* planner) {
  const fo_dtype* dtypes = job->operands.dtype;
  if (!fo_smooths_over_weights(job) || !has_usual_scores(job) || (planner->sums && planner->maps))
    return false;
  fo_plan rows = {.peel = 0};
  fo_plan_row_access(planner, &rows);
  return rows.access == FO_VECTOR && rows.form[FO_CLASS_WEIGHT] == FO_CONTIGUOUS &&
         (dtypes[FO_CLASS_WEIGHT] == FO_F32 || dtypes[FO_CLASS_WEIGHT] == dtypes[FO_LOGITS]);
}

static bool can_stage(const fo_token_job* job) {
  const fo_operands* operands = &job->operands;
  const bool smooths = job->options.smoothing != 0;
  return job->options.softcap == 0 && job->scale > 0 && !fo_has(operands, FO_TOKEN_SCALE) &&
         !job->extras.scale_gradient && job->extras.picks == 1 && !job->extras.describes &&
         !(smooths && fo_has(operands, FO_CLASS_MASK));
}

static uint32_t staged_operands(const fo_token_job* job) {
  return 1U << FO_LOGITS | 1U << FO_GRADIENT | 1U << FO_INDEX | 1U << FO_CLASS_MASK |
         (fo_smooths_over_weights(job) ? 1U << FO_CLASS_WEIGHT : 0);
}

// The maximum, the target's logit, and from one to three sums.
static int staged_state_bytes(const fo_token_job* job) {
  const int sums =
      job->options.smoothing != 0 ? 3 : 1 + fo_traits_of(job->options.form).has_entropy;
  return (2 + sums) * (int)sizeof(float);
}

static bool has_few_classes(const fo_token_job* job, const fo_planner* planner) {
  const fo_token_options* options = &job->options;
  const int64_t bytes = options->classes * fo_input_itemsize(planner);
  const bool teams_are_slow = !planner->maps && !fo_lies_across(&job->operands.layout) &&
                              (bytes % FO_VECTOR_BYTES != 0 || fo_input_itemsize(planner) == 2);
  return has_usual_options(job) && job->extras.picks == 1 && fo_is_plain(planner) &&
         fo_is_loss(options->form) && options->z_loss == 0 &&
         options->classes == fo_axis_length(planner) && !fo_has(&job->operands, FO_TOKEN_WEIGHT) &&
         job->operands.dtype[FO_INDEX] == FO_I64 &&
         bytes <= (teams_are_slow ? FO_LONGEST_WHOLE_SUMMED_TOKEN : FO_LONGEST_WHOLE_TOKEN);
}

// Returns false, with the plan as it was, if the strategy has no kernel for the job.
static bool try_strategy(const fo_token_job* job, const fo_planner* planner, int strategy,
                         fo_plan* plan) {
  const bool remakes_stats = job->pass.differentiates && !fo_has(&job->operands, FO_TOKEN_STATS);
  if (strategy == FO_PACKED && (job->pass.can_stage || remakes_stats))
    return has_few_classes(job, planner) && fo_plan_whole_slices(planner, plan);
  if (!job->pass.can_stage || !can_stage(job)) return false;
  if (strategy == FO_PANELS) return has_usual_options(job) && fo_plan_panels(planner, plan);
  return strategy == FO_STAGED && fo_plan_staged(planner, plan);
}

// Of a row that a team would have to peel.
static bool is_mostly_edges(const fo_planner* planner) {
  const int64_t bytes = fo_slice_bytes(planner);
  const int64_t longest = planner->maps                     ? FO_LONGEST_STAGED_RAGGED_GRADIENT
                          : fo_input_itemsize(planner) == 2 ? FO_LONGEST_STAGED_RAGGED_HALVES
                                                            : FO_LONGEST_WHOLE_TOKEN;
  return bytes % FO_VECTOR_BYTES != 0 && bytes <= longest;
}

// Returns false if teams suit the job best.
static bool plan_without_teams(const fo_token_job* job, const fo_planner* planner, fo_plan* plan) {
  if (planner->request->strategy)
    return try_strategy(job, planner, planner->request->strategy, plan);
  const fo_layout* layout = &job->operands.layout;
  const int64_t classes = fo_axis_length(planner);
  const int64_t itemsize = fo_input_itemsize(planner);
  if (layout->slices * classes < FO_FEWEST_STAGED_ELEMENTS) return false;
  const bool across = fo_lies_across(layout);
  const bool suits_panels =
      across && fo_suits_panels(planner) && classes * itemsize > FO_LONGEST_SHORT_TOKEN;
  if (try_strategy(job, planner, FO_PACKED, plan)) return true;
  if (suits_panels && try_strategy(job, planner, FO_PANELS, plan)) return true;
  const bool is_awkward = across || classes * itemsize < FO_SHORTEST_SHARED_TOKEN ||
                          is_mostly_edges(planner) ||
                          (fo_smooths_over_weights(job) && !has_weights_in_step(job, planner));
  return is_awkward && layout->slices >= FO_STAGED_SLICES &&
         try_strategy(job, planner, FO_STAGED, plan);
}

static bool has_aligned_rows(const fo_operands* operands, int operand) {
  const fo_layout* layout = &operands->layout;
  const uint64_t starts =
      (uintptr_t)operands->data[operand] | (uint64_t)layout->kept[0].stride[operand];
  return layout->kept_count == 1 && starts % FO_VECTOR_BYTES == 0 &&
         layout->reduced[0].stride[operand] == fo_itemsize(operands->dtype[operand]);
}

// Each pack of fp32 logits gives half a vector.
static bool plan_narrowing(const fo_token_job* job, const fo_planner* planner, fo_plan* plan) {
  const fo_operands* operands = &job->operands;
  if (!fo_narrows_gradient(job) || fo_has(operands, FO_CLASS_MASK) ||
      !has_aligned_rows(operands, FO_LOGITS) || !has_aligned_rows(operands, FO_GRADIENT)) {
    return false;
  }
  plan->access = FO_SCALED;
  plan->width = FO_VECTOR_BYTES / sizeof(float);
  plan->depth = FO_VECTOR_DEPTH;
  plan->spacing = 1;
  plan->peel = fo_axis_length(planner) % plan->width == 0 ? 0 : plan->width;
  return true;
}

static void choose_access(const fo_token_job* job, const fo_planner* planner, fo_plan* plan) {
  const fo_operands* operands = &job->operands;
  const bool usual = has_usual_options(job);
  if (plan->strategy == FO_ROWS && fo_may_use(planner->request, FO_VECTOR) &&
      (fo_smooths_over_weights(job) ? has_weights_in_step(job, planner)
                                    : !plan_narrowing(job, planner, plan))) {
    fo_plan_row_access(planner, plan);
  }
  plan->units = operands->layout.slices;
  plan->units_per_line = operands->layout.kept[0].size;
  if (FO_MOVES_VECTORS(plan->access)) {
    if (!usual) plan->access = FO_SCALED;
    return;
  }
  plan->access = operands->wide ? FO_WIDE : usual ? FO_SCALAR : FO_GENERAL;
  plan->width = 1;
  plan->depth = FO_TOKEN_DEPTH(operands->wide);
  plan->spacing = FO_WARP;
  plan->peel = 0;
}

// Sizes the teams of a forward pass that can fill half the chip with a block or less for each
// token.
static bool even_out_waves(const fo_planner* planner, const fo_plan* plan, int64_t lanes,
                           fo_plan_request* wanted) {
  const int64_t wave = (int64_t)planner->limits->multiprocessors * FO_MAX_THREADS *
                       FO_RESIDENT_BLOCKS(plan->access, 0);
  if (plan->units * lanes < 3 * wave * FO_FEWEST_TOKEN_WAVES) lanes = fo_min(lanes, FO_SMALL_BLOCK);
  if (plan->units * lanes * 2 < wave || wanted->lanes > 0 || wanted->splits > 0) return false;
  const int64_t enough = wave * FO_FEWEST_TOKEN_WAVES;
  if (plan->units * lanes > wave && plan->units * lanes < enough) {
    const int64_t tiles = fo_axis_length(planner) / ((int64_t)plan->depth * plan->width);
    const int64_t more = fo_ceil_pow2(fo_ceil_div(enough, plan->units));
    const int64_t fewer = fo_floor_pow2(wave / plan->units);
    if (more <= FO_SMALL_BLOCK && tiles >= more * FO_SHORT_FORWARD_TILES) {
      lanes = more;
    } else if (fewer >= FO_SHORT_FORWARD_LANES) {
      lanes = fewer;
    }
  }
  wanted->lanes = (int)lanes, wanted->splits = 1;
  return true;
}

// Where the slice operators' choices give a thread too little to do. 0 leaves one to them.
static void size_teams(const fo_planner* planner, const fo_plan* plan, fo_plan_request* wanted) {
  const int64_t tiles = fo_ceil_div(fo_axis_length(planner), (int64_t)plan->depth * plan->width);
  int64_t lanes = 0;
  if (!planner->sums) {
    // Where arithmetic is the limit, a last tile that is nearly empty costs as much as a full one.
    const int64_t blocks = plan->access == FO_SCALED
                               ? fo_ceil_div(tiles, (int64_t)plan->threads * FO_BUSY_BACKWARD_TILES)
                               : tiles / plan->threads / FO_BACKWARD_TILES;
    const int64_t splits = fo_clamp(blocks, 1, INT32_MAX);
    wanted->splits = (int)fo_requested_or(wanted->splits, splits);
    if (tiles < (int64_t)2 * FO_WARP * FO_BACKWARD_TILES)
      lanes = fo_clamp(tiles, FO_FEWEST_BACKWARD_LANES, FO_WARP);
  } else if (!planner->maps) {
    const int64_t fewest =
        fo_clamp(tiles / FO_SHORT_FORWARD_TILES, FO_FEWEST_FORWARD_LANES, FO_SHORT_FORWARD_LANES);
    lanes = fo_clamp(tiles / FO_FORWARD_TILES, fewest, plan->threads);
    if (plan->strategy == FO_ROWS && even_out_waves(planner, plan, fo_floor_pow2(lanes), wanted))
      return;
  }
  const int64_t full_chip = (int64_t)planner->limits->multiprocessors * FO_THREADS_TO_FILL;
  if (plan->strategy == FO_ROWS && plan->units * lanes >= full_chip) {
    wanted->lanes = (int)fo_requested_or(wanted->lanes, lanes);
  }
}

static void plan_teams(const fo_token_job* job, fo_planner* planner, fo_plan_request* wanted,
                       fo_plan* plan) {
  plan->strategy = choose_strategy(planner);
  plan->threads = fo_block_threads(wanted, FO_MAX_THREADS);
  plan->across = plan->strategy == FO_COLUMNS;
  choose_access(job, planner, plan);
  size_teams(planner, plan, wanted);
  // Only vectors are held between a fused pass's two halves. Other teams are sized for the sum.
  if (planner->sums && !FO_MOVES_VECTORS(plan->access)) planner->maps = false;
  fo_plan_teams(planner, plan);
}

bool fo_plan_tokens(const fo_token_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  if (limits->multiprocessors == 0 || job->operands.layout.slices == 0) return true;

  fo_plan_request wanted = *request;
  fo_limits usable = *limits;
  const bool has_mask = fo_has(&job->operands, FO_CLASS_MASK);
  const int64_t pick_lanes = fo_clamp(job->extras.picks / FO_PICKS_A_LANE, 1, FO_MAX_THREADS);
  // The other options choose between kernels of one access, so the shared steps know of none.
  fo_planner planner = {
      .operands = &job->operands,
      .inputs = 1,
      .sums = job->pass.sums || job->pass.merges,
      .maps = job->pass.differentiates,
      .has_options = has_mask,
      .mask = has_mask ? FO_CLASS_MASK : FO_NO_OPERAND,
      .state_values = job->extras.describes ? FO_DESCRIBED_STATE_VALUES : STATE_VALUES,
      .needs_scratch = true,
      .avoids_awkward_clusters = true,
      .staged = staged_operands(job),
      .changes_input = true,
      .staged_state_bytes = staged_state_bytes(job),
      .panel_state_bytes = (staged_state_bytes(job) > 12 ? STATE_VALUES : 2) * (int)sizeof(float),
      .map_bytes = FO_PANEL_TOKEN_MAP_BYTES,
      .bias = FO_NO_OPERAND,
      .slice_places =
          fo_itemsize(job->operands.dtype[FO_INDEX]) / fo_itemsize(job->operands.dtype[FO_LOGITS]),
      .limits = &usable,
      .request = &wanted,
  };
  if (job->pass.merges) {
    wanted = (fo_plan_request){
        .strategy = FO_COLUMNS, .lanes = (int)fo_min(pick_lanes, FO_WARP), .splits = 1};
  } else if (!planner.sums && (job->extras.picks > 1 || job->extras.scale_gradient)) {
    wanted.splits = 1;  // both need a barrier across the team
  }
  if (job->extras.picks > fo_axis_length(&planner) && pick_lanes > 1)
    wanted.lanes = (int)fo_requested_or(wanted.lanes, pick_lanes);
  // In a grid's second launch, a block could write over the target's logit before another read it.
  if (planner.sums && planner.maps) usable.has_workspace = false;
  if (!plan_without_teams(job, &planner, plan)) plan_teams(job, &planner, &wanted, plan);
  if (job->extras.total) fo_plan_totals(&planner, plan);
  return fo_finish_plan(&planner, plan, error);
}
