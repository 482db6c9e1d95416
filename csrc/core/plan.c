// Picks a job's strategy.
#include "core/integers.h"
#include "core/plan_parts.h"

enum {
  // Up to this many slices, delay matters more than bandwidth: a thread for each.
  TINY_SLICES = 16384,
  // Rows up to these sizes in bytes go faster through shared memory than a team to each.
  PACKED_ALIGNED_ROW = 32,
  PACKED_UNALIGNED_ROW = 1024,
  // Lines shorter than this waste most of each load in the columns strategy.
  PACKED_LINE = 64,
  PACKED_GROUP = 2048,
  PACKED_BLOCK_BYTES = 16 << 10,
  PACKED_LANE_BYTES = 160,
  // This many groups of any size make a whole number of 16-byte vectors.
  PACKED_GROUP_MULTIPLE = 8,
  // Rows of fewer elements than this leave a team nothing to share.
  SHORTEST_ROW = 8,
};

static int64_t axis_length(const fo_job* job) { return job->layout.reduced[0].size; }

// Packed jobs are a dense run of groups, each `inner` interleaved slices.
static int64_t packed_inner(const fo_job* job) {
  return job->layout.kept_count == 2 ? job->layout.kept[0].size : 1;
}

static int64_t packed_group_bytes(const fo_job* job) {
  return axis_length(job) * packed_inner(job) * fo_itemsize(job->dtype[FO_INPUT]);
}

static int longest_in_registers(const fo_planner* planner) {
  const fo_kernel kernel = planner->job->kernel;
  const bool holds_long =
      kernel == FO_LOGSUMEXP || (kernel == FO_SOFTMAX && !fo_has_vector_columns(planner));
  return holds_long ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS;
}

static bool can_serve(const fo_planner* planner, fo_strategy strategy) {
  const fo_job* job = planner->job;
  const bool plain_allowed = planner->request->access < FO_GENERAL;
  switch (strategy) {
    case FO_REGISTERS:
      return axis_length(job) <= longest_in_registers(planner) && job->layout.segments == 1 &&
             plain_allowed && !fo_reads_stats(job) && fo_is_plain(job);
    case FO_PACKED:
      return packed_group_bytes(job) <= PACKED_GROUP && plain_allowed && fo_is_packable(job);
    default:
      return strategy == FO_ROWS || strategy == FO_COLUMNS;
  }
}

static bool prefers_packed(const fo_job* job) {
  if (packed_inner(job) > 1) {
    return packed_inner(job) * fo_itemsize(job->dtype[FO_INPUT]) < PACKED_LINE;
  }
  const int64_t bytes = packed_group_bytes(job);
  return bytes <= (bytes % FO_VECTOR_BYTES == 0 ? PACKED_ALIGNED_ROW : PACKED_UNALIGNED_ROW);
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
  if (prefers_packed(job) && can_serve(planner, FO_PACKED)) return FO_PACKED;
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
  if (plan->access != FO_SINGLE) plan->depth = (int)fo_ceil_div(fo_max(length, 1), 4) * 4;
  plan->blocks = fo_ceil_div(plan->units, plan->threads);
}

static void plan_packed(const fo_planner* planner, fo_plan* plan) {
  const fo_job* job = planner->job;
  const int64_t inner = packed_inner(job);
  const int64_t group_bytes = packed_group_bytes(job) * fo_input_count(job);
  const int64_t lanes = fo_ceil_pow2(fo_ceil_div(group_bytes / inner, PACKED_LANE_BYTES));
  plan->access = FO_VECTOR;
  plan->lanes =
      (int)fo_min(fo_floor_pow2(fo_requested_or(planner->request->lanes, lanes)), FO_WARP);
  plan->units_per_line = inner;
  plan->units = job->layout.slices / inner;

  // Whole rounds of the block's threads, so that none waits at the barrier with nothing done.
  const int64_t round = fo_max(plan->threads / (plan->lanes * inner), 1);
  const int64_t spread = plan->units / planner->limits->multiprocessors;
  const int64_t rounds = fo_max(fo_min(PACKED_BLOCK_BYTES / group_bytes, spread) / round, 1);
  const int64_t groups = fo_min(fo_requested_or(planner->request->groups, rounds * round),
                                planner->limits->shared_per_block / group_bytes);
  plan->groups = (int)fo_max(groups / PACKED_GROUP_MULTIPLE, 1) * PACKED_GROUP_MULTIPLE;
  plan->shared_bytes = (int)(plan->groups * group_bytes);
  plan->blocks = fo_ceil_div(plan->units, plan->groups);
}

static bool check_fits(const fo_job* job, const fo_plan* plan, fo_error* error) {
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
  *plan = (fo_plan){
      .strategy = FO_SERIAL, .join = FO_UNJOINED, .lanes = 1, .splits = 1, .axis_lanes = 1};
  if (limits->multiprocessors == 0) return true;

  const fo_planner planner = {job, limits, request};
  plan->strategy = choose_strategy(&planner);
  const int threads = plan->strategy >= FO_ROWS ? FO_MAX_THREADS : FO_SMALL_BLOCK;
  plan->threads = (int)fo_clamp(fo_floor_pow2(fo_requested_or(request->threads, threads)), FO_WARP,
                                FO_MAX_THREADS);
  if (plan->strategy == FO_REGISTERS) {
    plan_registers(&planner, plan);
  } else if (plan->strategy == FO_PACKED) {
    plan_packed(&planner, plan);
  } else {
    (plan->strategy == FO_ROWS ? fo_plan_row_access : fo_plan_column_access)(&planner, plan);
    fo_plan_teams(&planner, plan);
  }
  plan->early_launch = limits->early_launch && plan->join != FO_GRID;
  return check_fits(job, plan, error);
}
