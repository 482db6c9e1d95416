#include "core/token_plan.h"

#include "core/integers.h"
#include "core/plan_parts.h"

enum {
  // Below this many bytes, one thread takes a row and L1 gathers its reads.
  SHORTEST_SHARED_ROW = 96,
  // A thread's set-up for a gradient costs as much as two tiles, so it gets at least this many.
  GRADIENT_TILES = 4,
  STATE_VALUES = 4,  // in fo_token_state
};

// The slice job that moves the same bytes, for the planner's other parts to work on.
static void as_slice_job(const fo_token_job* job, fo_job* slices) {
  const fo_token_pass pass = job->options.pass;
  *slices = job->slices;
  slices->kernel = pass >= FO_TOKENS_GRADIENT ? FO_SOFTMAX : FO_LOGSUMEXP;
  slices->scale = 1;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    const bool stays = operand == FO_LOGITS || operand == FO_GRADIENT ||
                       (operand == FO_STATS && pass == FO_TOKENS_GRADIENT);
    if (!stays) slices->data[operand] = NULL;
  }
}

static fo_strategy choose_strategy(const fo_job* slices, const fo_plan_request* request) {
  if (request->strategy >= FO_ROWS) return request->strategy;
  const fo_layout* layout = &slices->layout;
  const int64_t bytes = layout->reduced[0].size * fo_itemsize(slices->dtype[FO_LOGITS]);
  const bool across = fo_is_inside(&layout->kept[0], &layout->reduced[0]);
  return across || bytes < SHORTEST_SHARED_ROW ? FO_COLUMNS : FO_ROWS;
}

static void choose_access(const fo_token_job* job, const fo_planner* planner, fo_plan* plan) {
  const fo_job* slices = &job->slices;
  // The weights that smoothing reads beside the logits have a dtype and an alignment of their own.
  const bool reads_weights = job->options.smoothing != 0 && fo_has(slices, FO_CLASS_WEIGHT);
  const bool usual = !reads_weights && job->options.softcap == 0 && slices->scale > 0 &&
                     !fo_has(slices, FO_SCALE) && !job->extras.scale_gradient &&
                     job->extras.picks <= 1;
  if (plan->strategy == FO_ROWS && !reads_weights && planner->request->access <= FO_VECTOR) {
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
  const fo_planner planner = {&slices, limits, &wanted, STATE_VALUES, true};
  fo_plan* teams = &plan->teams;
  teams->strategy = choose_strategy(&slices, &wanted);
  teams->threads = fo_block_threads(&wanted, FO_MAX_THREADS);
  choose_access(job, &planner, teams);
  // Only vectors are held between a fused pass's two halves.
  if (pass == FO_TOKENS_FUSED && teams->access > FO_SCALED) slices.kernel = FO_LOGSUMEXP;
  if (pass == FO_TOKENS_GRADIENT && wanted.splits == 0) {
    const int64_t a_round = (int64_t)teams->threads * teams->depth * teams->width;
    wanted.splits =
        (int)fo_clamp(slices.layout.reduced[0].size / a_round / GRADIENT_TILES, 1, INT32_MAX);
  }
  fo_plan_teams(&planner, teams);

  if (job->extras.total) {
    plan->totals = teams->blocks / teams->splits;
    plan->totals_offset = teams->workspace_bytes;
    teams->workspace_bytes += (size_t)plan->totals * 2 * (slices.wide ? 8 : 4);
  }
  return fo_finish_plan(&planner, teams, error);
}
