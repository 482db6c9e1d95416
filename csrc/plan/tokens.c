#include "plan/tokens.h"

#include "core/integers.h"
#include "plan/planner.h"

enum {
  // Below this many bytes, one thread takes a row and L1 gathers its reads.
  SHORTEST_SHARED_ROW = 96,
  // A thread's set-up costs about as much as two tiles, and with a result to write, four.
  GRADIENT_TILES = 3,
  FORWARD_TILES = 16,
  STATE_VALUES = 4,  // in fo_token_state
  // Longer tokens would leave too few threads room in shared memory.
  LONGEST_STAGED_TOKEN = 512,
  STAGED_BLOCK_BYTES = 40 << 10,
  SHORTEST_STAGED_LINE = 128,  // tokens
};

// The slice job that moves the same bytes, for the planner's other parts to work on.
static void as_slice_job(const fo_token_job* job, fo_job* slices) {
  const fo_token_pass pass = job->options.pass;
  *slices = job->slices;
  slices->kernel = pass >= FO_TOKENS_GRADIENT ? FO_SOFTMAX : FO_LOGSUMEXP;
  slices->scale = 1;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    if (operand != FO_LOGITS && operand != FO_GRADIENT) slices->data[operand] = NULL;
  }
}

static fo_strategy choose_strategy(const fo_job* slices, const fo_plan_request* request) {
  if (request->strategy >= FO_ROWS) return request->strategy;
  const fo_layout* layout = &slices->layout;
  const int64_t bytes = layout->reduced[0].size * fo_itemsize(slices->dtype[FO_LOGITS]);
  const bool across = fo_is_inside(&layout->kept[0], &layout->reduced[0]);
  return across || bytes < SHORTEST_SHARED_ROW ? FO_COLUMNS : FO_ROWS;
}

// They have a dtype and an alignment of their own.
static bool smooths_over_weights(const fo_token_job* job) {
  return job->options.smoothing != 0 && fo_has(&job->slices, FO_CLASS_WEIGHT);
}

static bool has_usual_options(const fo_token_job* job) {
  return !smooths_over_weights(job) && job->options.softcap == 0 && job->slices.scale > 0 &&
         !fo_has(&job->slices, FO_SCALE) && !job->extras.scale_gradient && job->extras.picks <= 1;
}

static bool plan_staged(const fo_token_job* job, const fo_planner* planner, fo_token_plan* plan) {
  const fo_layout* layout = &job->slices.layout;
  const int64_t itemsize = fo_itemsize(job->slices.dtype[FO_LOGITS]);
  const int64_t bytes = layout->reduced[0].size * itemsize;
  const fo_token_pass pass = job->options.pass;
  if ((pass != FO_TOKENS_FORWARD && pass != FO_TOKENS_GRADIENT) || !has_usual_options(job) ||
      planner->request->strategy >= FO_ROWS || bytes == 0 || bytes > LONGEST_STAGED_TOKEN) {
    return false;
  }
  plan->across = fo_has_vector_columns(planner) && layout->kept[0].size >= SHORTEST_STAGED_LINE;
  if (!plan->across && !(layout->kept_count == 1 && fo_is_one_dense_run(planner->job)))
    return false;

  fo_plan* teams = &plan->teams;
  const int64_t fitting = fo_floor_pow2(STAGED_BLOCK_BYTES / bytes);
  teams->strategy = FO_PACKED;
  teams->access = FO_VECTOR;
  teams->threads = fo_block_threads(planner->request, (int)fo_min(fitting, FO_SMALL_BLOCK));
  const int64_t spread = layout->slices / planner->limits->multiprocessors / 4;
  const int64_t wanted = fo_requested_or(planner->request->groups,
                                         fo_min(fo_min(fitting, spread), layout->kept[0].size));
  // A block copies at least one class at a time.
  const int64_t most = teams->threads * (FO_VECTOR_BYTES / itemsize);
  teams->groups = (int)fo_clamp(fo_floor_pow2(wanted), teams->threads, most);
  teams->units_per_line = fo_ceil_div(layout->kept[0].size, teams->groups);
  teams->blocks = layout->slices / layout->kept[0].size * teams->units_per_line;
  teams->scratch_bytes = teams->threads * (int)sizeof(float);
  teams->shared_bytes = teams->scratch_bytes + (int)(teams->groups * bytes);
  return true;
}

static void choose_access(const fo_token_job* job, const fo_planner* planner, fo_plan* plan) {
  const fo_job* slices = &job->slices;
  const bool usual = has_usual_options(job);
  if (plan->strategy == FO_ROWS && !smooths_over_weights(job) &&
      planner->request->access <= FO_VECTOR) {
    fo_plan_row_access(planner, plan);
  }
  plan->units = slices->layout.slices;
  plan->units_per_line = slices->layout.kept[0].size;
  if (plan->access == FO_VECTOR) {
    plan->access = usual ? FO_VECTOR : FO_SCALED;
    return;
  }
  plan->access = slices->wide ? FO_WIDE : usual ? FO_SCALAR : FO_GENERAL;
  plan->width = 1;
  plan->depth = FO_TOKEN_DEPTH(job->slices.wide);
  plan->weave = FO_WARP;
  plan->peel = 0;
}

// Where the slice operators' choices give a thread too little to do. 0 leaves one to them.
static void size_teams(fo_token_pass pass, const fo_planner* planner, const fo_plan* plan,
                       fo_plan_request* wanted) {
  const int64_t tiles =
      fo_ceil_div(planner->job->layout.reduced[0].size, (int64_t)plan->depth * plan->width);
  int64_t lanes = 0;
  if (pass == FO_TOKENS_GRADIENT) {
    const int64_t splits = fo_clamp(tiles / plan->threads / GRADIENT_TILES, 1, INT32_MAX);
    wanted->splits = (int)fo_requested_or(wanted->splits, splits);
    // Writes go faster in longer runs.
    if (tiles < (int64_t)2 * FO_WARP * GRADIENT_TILES) lanes = fo_clamp(tiles, 8, FO_WARP);
  } else if (pass != FO_TOKENS_FUSED) {
    lanes = fo_clamp(fo_max(tiles / FORWARD_TILES, fo_clamp(tiles / 4, 2, 8)), 2, plan->threads);
  }
  const int64_t full_chip = (int64_t)planner->limits->multiprocessors * 8 * FO_MAX_THREADS;
  if (plan->strategy == FO_ROWS && plan->units * lanes >= full_chip) {
    wanted->lanes = (int)fo_requested_or(wanted->lanes, lanes);
  }
}

static void plan_teams(const fo_token_job* job, const fo_planner* planner, fo_job* slices,
                       fo_plan_request* wanted, fo_token_plan* plan) {
  const fo_token_pass pass = job->options.pass;
  fo_plan* teams = &plan->teams;
  teams->strategy = choose_strategy(slices, wanted);
  teams->threads = fo_block_threads(wanted, FO_MAX_THREADS);
  plan->across = teams->strategy == FO_COLUMNS;
  choose_access(job, planner, teams);
  size_teams(pass, planner, teams, wanted);
  // Only vectors are held between a fused pass's two halves.
  if (pass == FO_TOKENS_FUSED && teams->access > FO_SCALED) slices->kernel = FO_LOGSUMEXP;
  const fo_plan unsized = *teams;
  fo_plan_teams(planner, teams);
  if (teams->join == FO_CLUSTER && teams->splits == 3 && wanted->splits == 0) {
    *teams = unsized;
    wanted->splits = 4;  // clusters of three pack badly, and take 6% longer
    fo_plan_teams(planner, teams);
  }
}

bool fo_plan_tokens(const fo_token_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_token_plan* plan, fo_error* error) {
  *plan = (fo_token_plan){.teams = FO_SERIAL_PLAN};
  if (limits->multiprocessors == 0 || job->slices.layout.slices == 0) return true;

  const fo_token_pass pass = job->options.pass;
  fo_plan_request wanted = *request;
  if (pass == FO_TOKENS_FINISH) {
    wanted = (fo_plan_request){.strategy = FO_COLUMNS, .lanes = 1, .splits = 1};
  } else if (pass == FO_TOKENS_GRADIENT && (job->extras.picks > 1 || job->extras.scale_gradient)) {
    wanted.splits = 1;  // both need a barrier across the team
  }
  fo_job slices;
  as_slice_job(job, &slices);
  fo_limits usable = *limits;
  // In a grid's second launch, one block could write over the target's logit before another read
  // it.
  if (pass == FO_TOKENS_FUSED) usable.has_workspace = false;
  const fo_planner planner = {&slices, &usable, &wanted, STATE_VALUES, true};
  if (!plan_staged(job, &planner, plan)) {
    if (pass == FO_TOKENS_GRADIENT) slices.data[FO_STATS] = job->slices.data[FO_STATS];
    plan_teams(job, &planner, &slices, &wanted, plan);
  }
  fo_plan* teams = &plan->teams;
  if (job->extras.total) {
    plan->totals = teams->blocks / teams->splits;
    plan->totals_offset = teams->workspace_bytes;
    teams->workspace_bytes += (size_t)plan->totals * 2 * (slices.wide ? 8 : 4);
  }
  return fo_finish_plan(&planner, teams, error);
}
