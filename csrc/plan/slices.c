// Picks a job's strategy.
#include <math.h>

#include "plan/planner.h"

static int longest_in_registers(const fo_planner* planner) {
  const bool holds_long =
      planner->inputs == 1 && !(planner->maps && fo_has_vector_columns(planner));
  return holds_long ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS;
}

static bool has_short_aligned_rows(const fo_planner* planner) {
  if (planner->operands->layout.kept_count > 1) return false;
  fo_plan rows = {.peel = 0};
  fo_plan_row_access(planner, &rows);
  const int64_t packs = fo_axis_length(planner) / rows.width;
  return FO_MOVES_VECTORS(rows.access) && rows.peel == 0 && packs > 0 &&
         packs <= (int64_t)FO_WARP * FO_VECTOR_DEPTH;
}

static bool can_serve(const fo_planner* planner, fo_strategy strategy) {
  if (FO_HAS_TEAMS(strategy)) return true;
  if (!planner->sums || planner->operands->layout.segments > 1) return false;
  const bool plain_allowed = !FO_IS_GENERAL(planner->request->access);
  switch (strategy) {
    case FO_REGISTERS:
      return fo_axis_length(planner) <= longest_in_registers(planner) && plain_allowed &&
             fo_is_plain(planner);
    case FO_PACKED:
      return plain_allowed && fo_can_pack(planner);
    case FO_SHORT_ROWS:
      return has_short_aligned_rows(planner);
    default:
      return false;
  }
}

static fo_strategy choose_strategy(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  if (can_serve(planner, planner->request->strategy)) return planner->request->strategy;
  const bool across = fo_lies_across(layout);
  const bool is_short = fo_axis_length(planner) <= FO_REGISTER_AXIS;
  const bool fits_registers = (across || is_short) && can_serve(planner, FO_REGISTERS);
  if (fits_registers && layout->slices <= FO_TINY_SLICES) return FO_REGISTERS;
  // L1 gathers a short row's scattered reads, but nothing gathers scattered writes.
  if (fits_registers && !planner->maps && !across) return FO_REGISTERS;
  if (fo_prefers_packed(planner) && can_serve(planner, FO_PACKED)) return FO_PACKED;
  if (!across && can_serve(planner, FO_SHORT_ROWS)) return FO_SHORT_ROWS;
  if (fits_registers) return FO_REGISTERS;
  if (layout->slices == 1) return FO_ROWS;
  return across || fo_axis_length(planner) < FO_SHORTEST_ROW ? FO_COLUMNS : FO_ROWS;
}

static void plan_registers(const fo_planner* planner, fo_plan* plan) {
  const bool tiny = planner->operands->layout.slices <= FO_TINY_SLICES;
  const int64_t length = fo_axis_length(planner);
  if (fo_requested_or(planner->request->access, tiny ? FO_SINGLE : 0) == FO_SINGLE &&
      length <= FO_REGISTER_AXIS) {
    plan->access = FO_SINGLE;
  }
  fo_plan_column_access(planner, plan);
  const int64_t half = FO_REGISTER_AXIS / 2;
  if (plan->access != FO_SINGLE) {
    plan->depth = (int)FO_REGISTER_DEPTH(length);
  } else if (length <= half) {
    plan->depth = (int)half;
  }
  plan->blocks = fo_ceil_div(plan->units, plan->threads);
}

static void plan_short_rows(const fo_planner* planner, fo_plan* plan) {
  fo_plan_row_access(planner, plan);
  const int64_t packs = fo_axis_length(planner) / plan->width;
  const int64_t fewest = fo_ceil_pow2(fo_ceil_div(packs, FO_VECTOR_DEPTH));
  const int64_t for_writes =
      planner->maps ? fo_min(fo_ceil_pow2(fo_ceil_div(packs, 2)), FO_LANES_FOR_WRITES) : 1;
  const int64_t wanted = fo_floor_pow2(fo_requested_or(planner->request->lanes, for_writes));
  plan->axis_lanes = plan->lanes = (int)fo_clamp(wanted, fewest, FO_WARP);
  if (plan->access == FO_VECTOR) plan->depth = (int)fo_max(fo_ceil_div(packs, plan->lanes), 2);
  const int64_t streams = planner->inputs + planner->maps;
  const int64_t moved = streams * fo_ceil_div(packs, plan->lanes) * FO_VECTOR_BYTES;
  if (planner->request->threads == 0) {
    plan->threads =
        (int)fo_clamp(fo_floor_pow2(FO_BYTES_A_BLOCK / moved), FO_SMALLEST_BLOCK, FO_MAX_THREADS);
  }
  plan->blocks = fo_ceil_div(plan->units, plan->threads / plan->lanes);
}

static fo_planner start_planner(const fo_slice_job* job, const fo_limits* limits,
                                const fo_plan_request* request) {
  const fo_operands* operands = &job->operands;
  const bool has_mask = fo_has(operands, FO_MASK);
  // A positive scale keeps the order of the elements, and leaves a masked one's -inf as it is.
  const bool has_tame_numbers = job->scale > 0 && isfinite(job->scale) && isfinite(job->factor);
  const bool is_general = !has_tame_numbers || fo_has(operands, FO_SCALE) ||
                          fo_has(operands, FO_BIAS) || fo_has(operands, FO_FACTOR);
  return (fo_planner){
      .operands = operands,
      .inputs = job->op.from_result ? 2 : 1,
      .sums = !fo_reads_stats(job),
      .maps = job->op.maps,
      .has_options = is_general || has_mask || job->scale != 1 || job->factor != 1,
      .has_general_options = is_general,
      .mask = has_mask ? FO_MASK : FO_NO_OPERAND,
      .state_values = 2,
      .limits = limits,
      .request = request,
  };
}

bool fo_plan_slices(const fo_slice_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  if (limits->multiprocessors == 0) return true;

  const fo_planner planner = start_planner(job, limits, request);
  plan->strategy = choose_strategy(&planner);
  const int threads = FO_HAS_TEAMS(plan->strategy)  ? FO_MAX_THREADS
                      : plan->strategy == FO_PACKED ? FO_SMALLEST_BLOCK
                                                    : FO_SMALL_BLOCK;
  plan->threads = fo_block_threads(request, threads);
  if (plan->strategy == FO_REGISTERS) {
    plan_registers(&planner, plan);
  } else if (plan->strategy == FO_PACKED) {
    fo_plan_packed(&planner, plan);
  } else if (plan->strategy == FO_SHORT_ROWS) {
    plan_short_rows(&planner, plan);
  } else {
    (plan->strategy == FO_ROWS ? fo_plan_row_access : fo_plan_column_access)(&planner, plan);
    fo_plan_teams(&planner, plan);
  }
  return fo_finish_plan(&planner, plan, error);
}
