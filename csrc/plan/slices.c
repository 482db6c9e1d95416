// Picks a job's strategy.
#include "core/integers.h"
#include "plan/planner.h"

enum {
  // Up to this many slices, delay matters more than bandwidth: a thread for each.
  TINY_SLICES = 16384,
  // Blocks that move less than this can't be started fast enough.
  BYTES_A_BLOCK = 8 << 10,
  // Rows of fewer elements than this leave a team nothing to share.
  SHORTEST_ROW = 8,
};

static int64_t axis_length(const fo_job* job) { return job->layout.reduced[0].size; }

static int longest_in_registers(const fo_planner* planner) {
  const fo_kernel kernel = planner->job->kernel;
  const bool holds_long =
      kernel == FO_LOGSUMEXP || (kernel == FO_SOFTMAX && !fo_has_vector_columns(planner));
  return holds_long ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS;
}

static bool has_short_aligned_rows(const fo_planner* planner) {
  const fo_job* job = planner->job;
  if (job->layout.kept_count > 1 || job->layout.segments > 1 || fo_reads_stats(job)) return false;
  fo_plan rows = {.peel = 0};
  fo_plan_row_access(planner, &rows);
  const int64_t packs = axis_length(job) / rows.width;
  return rows.access <= FO_SCALED && rows.peel == 0 && packs > 0 &&
         packs <= (int64_t)FO_WARP * FO_VECTOR_DEPTH;
}

static bool can_serve(const fo_planner* planner, fo_strategy strategy) {
  const fo_job* job = planner->job;
  const bool plain_allowed = planner->request->access < FO_GENERAL;
  switch (strategy) {
    case FO_REGISTERS:
      return axis_length(job) <= longest_in_registers(planner) && job->layout.segments == 1 &&
             plain_allowed && !fo_reads_stats(job) && fo_is_plain(job);
    case FO_PACKED:
      return plain_allowed && fo_can_pack(job);
    case FO_SHORT_ROWS:
      return has_short_aligned_rows(planner);
    default:
      return strategy == FO_ROWS || strategy == FO_COLUMNS;
  }
}

static fo_strategy choose_strategy(const fo_planner* planner) {
  const fo_job* job = planner->job;
  const fo_layout* layout = &job->layout;
  if (can_serve(planner, planner->request->strategy)) return planner->request->strategy;
  const bool across = fo_is_inside(&layout->kept[0], &layout->reduced[0]);
  const bool is_short = axis_length(job) <= FO_REGISTER_AXIS;
  const bool fits_registers = (across || is_short) && can_serve(planner, FO_REGISTERS);
  if (fits_registers && layout->slices <= TINY_SLICES) return FO_REGISTERS;
  // L1 gathers a short row's scattered reads, but nothing gathers scattered writes.
  if (fits_registers && job->kernel == FO_LOGSUMEXP && !across) return FO_REGISTERS;
  if (fo_prefers_packed(job) && can_serve(planner, FO_PACKED)) return FO_PACKED;
  if (!across && can_serve(planner, FO_SHORT_ROWS)) return FO_SHORT_ROWS;
  if (fits_registers) return FO_REGISTERS;
  if (layout->slices == 1) return FO_ROWS;
  return across || axis_length(job) < SHORTEST_ROW ? FO_COLUMNS : FO_ROWS;
}

static void plan_registers(const fo_planner* planner, fo_plan* plan) {
  const bool tiny = planner->job->layout.slices <= TINY_SLICES;
  const int64_t length = axis_length(planner->job);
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
  const fo_job* job = planner->job;
  fo_plan_row_access(planner, plan);
  const int64_t packs = axis_length(job) / plan->width;
  const int64_t fewest = fo_ceil_pow2(fo_ceil_div(packs, FO_VECTOR_DEPTH));
  // Writes go faster in runs of 64 bytes, even at half the work a thread.
  const int64_t for_writes =
      job->kernel == FO_LOGSUMEXP ? 1 : fo_min(fo_ceil_pow2(fo_ceil_div(packs, 2)), 4);
  const int64_t wanted = fo_floor_pow2(fo_requested_or(planner->request->lanes, for_writes));
  plan->axis_lanes = plan->lanes = (int)fo_clamp(wanted, fewest, FO_WARP);
  if (plan->access == FO_VECTOR) plan->depth = (int)fo_max(fo_ceil_div(packs, plan->lanes), 2);
  const int64_t streams = fo_input_count(job) + (job->kernel != FO_LOGSUMEXP);
  const int64_t moved = streams * fo_ceil_div(packs, plan->lanes) * FO_VECTOR_BYTES;
  if (planner->request->threads == 0) {
    plan->threads =
        (int)fo_clamp(fo_floor_pow2(BYTES_A_BLOCK / moved), FO_SMALL_BLOCK / 2, FO_MAX_THREADS);
  }
  plan->blocks = fo_ceil_div(plan->units, plan->threads / plan->lanes);
}

int fo_block_threads(const fo_plan_request* request, int otherwise) {
  return (int)fo_clamp(fo_floor_pow2(fo_requested_or(request->threads, otherwise)), FO_WARP,
                       FO_MAX_THREADS);
}

bool fo_finish_plan(const fo_planner* planner, fo_plan* plan, fo_error* error) {
  const fo_job* job = planner->job;
  plan->early_launch = planner->limits->early_launch;
  const int dims = job->layout.kept_count + job->layout.reduced_count;
  if (dims > FO_MANY_DIMS || plan->blocks > INT32_MAX ||
      axis_length(job) / plan->axis_lanes > INT32_MAX / 2) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "input is too large for one launch: %lld slices in %d separate dims",
                   (long long)job->layout.slices, dims);
  }
  return true;
}

bool fo_make_plan(const fo_job* job, const fo_limits* limits, const fo_plan_request* request,
                  fo_plan* plan, fo_error* error) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  if (limits->multiprocessors == 0) return true;

  const fo_planner planner = {job, limits, request, 2, false};
  plan->strategy = choose_strategy(&planner);
  const int threads = plan->strategy >= FO_ROWS     ? FO_MAX_THREADS
                      : plan->strategy == FO_PACKED ? FO_SMALL_BLOCK / 2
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
