// Plans a slice operator's job by the first strategy that can serve it.
#include <math.h>

#include "plan/planner.h"

static int longest_in_registers(const fo_planner* planner) {
  const bool holds_vectors =
      planner->maps && !planner->has_options && fo_has_vector_columns(planner);
  return planner->inputs == 1 && !holds_vectors ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS;
}

static bool is_one_tile(const fo_planner* planner) {
  return planner->sums && planner->operands->layout.segments == 1;
}

static bool plan_registers(const fo_planner* planner, fo_plan* plan) {
  const bool tiny = planner->operands->layout.slices <= FO_TINY_SLICES;
  const int64_t length = fo_axis_length(planner);
  if (!is_one_tile(planner) || length > longest_in_registers(planner) ||
      FO_IS_GENERAL(planner->request->access) || !fo_shares_options(planner, 1)) {
    return false;
  }
  plan->strategy = FO_REGISTERS;
  plan->threads = fo_block_threads(planner->request, FO_SMALL_BLOCK);
  plan->shifts = planner->has_options;
  if (fo_requested_or(planner->request->access, tiny ? FO_SINGLE : 0) == FO_SINGLE &&
      length <= FO_REGISTER_AXIS && !plan->shifts) {
    plan->access = FO_SINGLE;
  }
  fo_plan_column_access(planner, plan);
  const int64_t half = FO_REGISTER_AXIS / 2;
  if (plan->access != FO_SINGLE) {
    plan->depth = (int)fo_ceil_div(fo_max(length, 1), 2) * 2;
  } else if (length <= half) {
    plan->depth = (int)half;
  }
  plan->blocks = fo_ceil_div(plan->units, plan->threads);
  return true;
}

static bool has_short_aligned_rows(const fo_planner* planner, const fo_plan* rows) {
  const int64_t packs = fo_axis_length(planner) / rows->width;
  return FO_MOVES_VECTORS(rows->access) && rows->peel == 0 && packs > 0 &&
         packs <= (int64_t)FO_WARP * FO_VECTOR_DEPTH;
}

static bool plan_short_rows(const fo_planner* planner, fo_plan* plan) {
  if (!is_one_tile(planner)) return false;
  fo_plan_row_access(planner, plan);
  if (!has_short_aligned_rows(planner, plan)) return fo_give_up(plan);
  plan->strategy = FO_SHORT_ROWS;
  const int64_t packs = fo_axis_length(planner) / plan->width;
  const int64_t fewest = fo_ceil_pow2(fo_ceil_div(packs, FO_VECTOR_DEPTH));
  const int64_t for_writes =
      planner->maps ? fo_min(fo_ceil_pow2(fo_ceil_div(packs, 2)), FO_LANES_FOR_WRITES) : 1;
  const int64_t wanted = fo_floor_pow2(fo_requested_or(planner->request->lanes, for_writes));
  plan->axis_lanes = plan->lanes = (int)fo_clamp(wanted, fewest, FO_WARP);
  plan->depth = (int)fo_max(fo_ceil_div(packs, plan->lanes), 2);
  const int64_t streams = planner->inputs + planner->maps;
  const int64_t moved = streams * fo_ceil_div(packs, plan->lanes) * FO_VECTOR_BYTES;
  const int64_t threads = fo_clamp(FO_BYTES_A_BLOCK / moved, FO_SMALLEST_BLOCK, FO_MAX_THREADS);
  plan->threads = fo_block_threads(planner->request, (int)threads);
  plan->blocks = fo_ceil_div(plan->units, plan->threads / plan->lanes);
  return true;
}

// Returns false, with the plan as it was, if the strategy can't serve the job.
static bool try_strategy(const fo_planner* planner, int strategy, fo_plan* plan) {
  const bool takes_one_dtype = !FO_IS_GENERAL(planner->request->access);
  switch (strategy) {
    case FO_REGISTERS:
      return plan_registers(planner, plan);
    case FO_SHORT_ROWS:
      return plan_short_rows(planner, plan);
    case FO_PACKED:
      return takes_one_dtype && fo_plan_packed(planner, plan);
    case FO_PANELS:
      return takes_one_dtype && fo_plan_panels(planner, plan);
    case FO_STAGED:
      return fo_plan_staged(planner, plan);
    case FO_ROWS:
    case FO_COLUMNS:
      plan->strategy = strategy;
      plan->shifts = strategy == FO_COLUMNS && fo_may_use(planner->request, FO_SCALAR) &&
                     !planner->maps && planner->has_options && fo_shares_options(planner, 1);
      plan->threads = fo_block_threads(planner->request, FO_MAX_THREADS);
      (strategy == FO_ROWS ? fo_plan_row_access : fo_plan_column_access)(planner, plan);
      fo_plan_teams(planner, plan);
      return true;
    default:
      return false;
  }
}

static fo_planner start_planner(const fo_slice_job* job, const fo_limits* limits,
                                const fo_plan_request* request) {
  const fo_operands* operands = &job->operands;
  const bool has_mask = fo_has(operands, FO_MASK);
  // A positive scale keeps the order of the elements, and leaves a masked one's -inf as it is.
  const bool has_tame_numbers = job->scale > 0 && isfinite(job->scale) && isfinite(job->factor);
  const bool has_bias = fo_has(operands, FO_BIAS);
  const bool is_general = !has_tame_numbers || fo_has(operands, FO_SCALE) ||
                          (job->op.is_gradient && fo_has(operands, FO_FACTOR));
  const int state_values = job->op.weighs ? 4 : 2;
  const int state_bytes = (job->op.from_result ? 1 : state_values) * (int)sizeof(float);
  return (fo_planner){
      .operands = operands,
      .inputs = 1 + job->op.from_result,
      .sums = !fo_reads_stats(job),
      .maps = job->op.maps,
      .weighs = job->op.weighs,
      .has_options = is_general || has_mask || has_bias || job->scale != 1 || job->factor != 1,
      .has_general_options = is_general,
      .mask = has_mask ? FO_MASK : FO_NO_OPERAND,
      .bias = has_bias ? FO_BIAS : FO_NO_OPERAND,
      .may_transpose = job->op.maps && !job->op.is_gradient,
      .state_values = state_values,
      .staged = ~(1U << FO_STATS | (job->op.maps ? 0 : 1U << FO_PER_SLICE | 1U << FO_SIGNS)),
      .staged_state_bytes = state_bytes,
      .panel_state_bytes = state_bytes,
      .map_bytes = 2 * sizeof(float),
      .slice_places = job->op.maps && fo_has(operands, FO_PER_SLICE),
      .limits = limits,
      .request = request,
  };
}

bool fo_plan_slices(const fo_slice_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  if (limits->multiprocessors == 0) return true;

  const fo_planner planner = start_planner(job, limits, request);
  fo_strategy ranking[FO_MOST_RANKED];
  fo_rank_strategies(&planner, ranking);
  if (!try_strategy(&planner, request->strategy, plan)) {
    for (const fo_strategy* next = ranking; !try_strategy(&planner, *next, plan);) ++next;
  }
  return fo_finish_plan(&planner, plan, error);
}
