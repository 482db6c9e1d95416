// The passes over logits. The tokens are cut into a few tasks, whose totals are added in order.
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/ops/tokens/details.h"
#include "cpu/ops/tokens/gradients.h"
#include "cpu/ops/tokens/results.h"
#include "cpu/vector/threads.h"

enum { MOST_TASKS = 512 };

typedef struct {
  walk walk;
  fo_rules rules;
  fo_token_pass pass;
  int width;  // tokens in a group
  int64_t groups, groups_a_task;
  atomic_bool has_failed;
  double totals[MOST_TASKS][2];
} token_run;

// Of a counted token, whose sums over the logits have left its target out.
static real score_target(const fo_rules* r, char* const* at, fo_token token, fo_token_state* others,
                         fo_token_details* details) {
  const int64_t place = fo_place_of(r, token.target);
  if (place < 0) return NAN;
  if (fo_is_masked(r, at, place)) return fo_masked_target_score(r, token, others);
  const real score = fo_target_score(r, token, fo_logit_at(r, at, place), others);
  if (r->extras.describes) details->sums = fo_add_target_term(r, details->sums, score);
  return score;
}

// Partial states and details go a token at a time. Returns the stats, if the pass needs them.
static lane_token_stats run_each_token(const fo_token_pass* pass, const token_group* g,
                                       double* totals) {
  const fo_rules* r = g->rules;
  lane_token_stats stats = {.max = {0}};
  lane_token_state lanes = {.max = {0}};
  fo_token_details details[LANES];
  if (pass->sums) lanes = r->extras.describes ? describe_group(g, details) : sum_group(g);
  leave_vectors();  // the rules call the C library
  for (int i = 0; i < g->count; ++i) {
    char* at[OPERANDS];
    fo_token token = single_token(g, i, at);
    fo_token_state others = {-HIGHEST, 0, 0, 0};
    real score = NAN;
    if (token.counted && r->finishes) {
      others = fo_merge_partials(r, at, token, &score);
    } else if (token.counted) {
      others = (fo_token_state){lanes.max[i], lanes.sum[i], lanes.moment[i], lanes.mass[i]};
      score = score_target(r, at, token, &others, &details[i]);
    }
    if (r->extras.describes && r->finishes) details[i] = fo_merge_partial_details(r, at, token);
    if (r->extras.describes) fo_deliver_details(r, at, &token, details[i]);
    if (pass->makes_results) {
      const fo_token_total total = fo_write_results(r, at, token, others, score, 0, 1);
      totals[0] += total.loss;
      totals[1] += total.weight;
      continue;
    }
    if (r->has[FO_TOKEN_STATS]) fo_write_partial(r, at, token, others, score, 0, 1);
    if (!pass->differentiates) continue;
    const fo_token_stats own = fo_add_target(r, token, others, score);
    stats.max[i] = own.max;
    stats.excess[i] = own.excess;
    stats.moment[i] = own.moment;
    stats.mass[i] = own.mass;
  }
  return stats;
}

static void run_abreast(const token_run* run, int64_t first, int count, later_room room,
                        double (*totals)[2]) {
  const fo_token_pass* pass = &run->pass;
  token_group groups[ABREAST];
  EACH_GROUP {
    groups[i].walk = &run->walk;
    groups[i].rules = &run->rules;
    groups[i].count = find_unit(&run->walk, run->width, first + i, &groups[i].start);
  }
  EACH_GROUP open_tokens(&groups[i]);
  if (pass->sums && pass->makes_results && !run->rules.extras.describes) {
    score_groups(groups, count, totals);
    return;
  }
  EACH_GROUP {
    const lane_token_stats stats = pass->sums || pass->merges
                                       ? run_each_token(pass, &groups[i], totals[i])
                                       : recall_stats(&groups[i]);
    if (pass->differentiates) differentiate_group(&groups[i], stats, room);
  }
}

// By halves, which a total in fp64 needs.
static void run_groups(const token_run* run, int64_t first, int64_t count, later_room room,
                       double* totals) {
  double parts[ABREAST][2] = {{0}};
  if (count <= ABREAST) {
    run_abreast(run, first, (int)count, room, parts);
  } else {
    const int64_t half = fo_ceil_div(count / 2, ABREAST) * ABREAST;
    run_groups(run, first, half, room, parts[0]);
    run_groups(run, first + half, count - half, room, parts[1]);
  }
  _Static_assert(ABREAST == 4, "the parts are added in pairs");
  for (int i = 0; i < 2; ++i) totals[i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
}

static void run_token_tasks(int64_t begin, int64_t end, void* context) {
  token_run* run = context;
  const bool needs_room = run->pass.differentiates && run->rules.extras.picks > 1;
  const later_room room = needs_room ? make_later_room(&run->walk) : (later_room){NULL, NULL};
  if (needs_room && !room.sums) {
    atomic_store(&run->has_failed, true);
    return;
  }
  for (int64_t task = begin; task < end; ++task) {
    const int64_t first = task * run->groups_a_task;
    run_groups(run, first, fo_min(run->groups - first, run->groups_a_task), room,
               run->totals[task]);
  }
  free(room.sums);
}

bool KERNEL(tokens)(const fo_token_job* job) {
  token_run run;
  start_walk(&run.walk, &job->operands);
  run.rules = fo_make_rules(job);
  run.pass = job->pass;
  atomic_init(&run.has_failed, false);
  const int64_t length = run.rules.width + FO_LOGITS_FOR_A_TOKEN * fo_max(job->extras.picks, 1);
  run.width = run.walk.across ? LANES : width_along(&run.walk, length);
  run.groups = count_units(&run.walk, run.width);
  run.groups_a_task = fo_max(fo_ceil_div(run.groups, MOST_TASKS), 1);
  int64_t tasks = fo_ceil_div(run.groups, run.groups_a_task);
  run.totals[0][0] = run.totals[0][1] = 0;
  in_parallel(tasks, run.groups_a_task * run.width * length, run_token_tasks, &run);
  if (atomic_load(&run.has_failed)) return false;
  for (; tasks > 1; tasks -= tasks / 2) {
    for (int64_t i = 0; i < tasks / 2 * 2; ++i)
      run.totals[i / 2][i % 2] += run.totals[tasks - 1 - i / 2][i % 2];
  }
  if (job->extras.total) fo_write_total(&run.rules, run.totals[0][0], run.totals[0][1]);
  leave_vectors();
  return true;
}
