// The passes over logits. The tokens are cut into a few tasks, whose totals are added in order.
#include "cpu/ops/tokens/details.h"
#include "cpu/ops/tokens/plain_losses.h"
#include "cpu/vector/threads.h"

enum { MOST_TASKS = 512 };

typedef struct {
  walk walk;
  fo_rules rules;
  fo_token_pass pass;
  bool is_plain;
  int width;  // tokens in a group
  int64_t groups, groups_a_task;
  double totals[MOST_TASKS][2];
} token_run;

INLINE void open_group(const token_run* run, int64_t index, token_group* g) {
  const fo_operands* operands = run->walk.operands;
  g->walk = &run->walk;
  g->rules = &run->rules;
  g->scale = SPLAT(run->rules.scale);
  g->count = find_unit(&operands->layout, run->width, index, &g->start);
}

INLINE void open_tokens(token_group* g) {
  const fo_operands* operands = g->walk->operands;
  for (int i = 0; i < g->count; ++i) {
    const position at = stepped(g->start, &operands->layout.kept[0], i);
    // An absent operand's strides are 0.
    for (int operand = 0; operand < OPERANDS; ++operand)
      g->at[i][operand] = pointer((intptr_t)operands->data[operand] + at.offset[operand]);
    g->tokens[i] = fo_open_token(g->rules, g->at[i]);
    g->places[i] = g->tokens[i].counted ? fo_place_of(g->rules, g->tokens[i].target) : -1;
    if (!g->rules->has[FO_TOKEN_SCALE]) continue;
    g->scale = i == 0 ? SPLAT(g->tokens[i].scale) : g->scale;
    g->scale[i] = g->tokens[i].scale;
  }
}

// Token i's state ends in lane i.
static lane_token_state sum_group(const token_group* g, fo_token_details* details) {
  const bool has_work = g->walk->across || (g->count > 0 && g->tokens[0].counted);
  const int64_t strips = has_work ? g->walk->strips : 0;
  lane_token_state lanes =
      g->rules->extras.describes ? describe_group(g, strips, details) : states_of(g, 0, strips);
  if (g->walk->across) return lanes;
  lanes = lane_restate(lanes, SPLAT(largest_lane(lanes.max)), g->rules->entropy);
  return (lane_token_state){lanes.max, SPLAT(sum_of_lanes(lanes.sum)),
                            SPLAT(sum_of_lanes(lanes.moment)), SPLAT(sum_of_lanes(lanes.mass))};
}

static void differentiate_group(const token_group* g, const fo_token_stats* stats) {
  const fo_rules* r = g->rules;
  fo_token_map maps[LANES];
  real logits[LANES];  // of the targets, which a gradient in place writes over
  bool repeats[LANES];
  lane_token_map lanes;
  vec counted = SPLAT(g->tokens->counted);
  for (int i = 0; i < g->count; ++i) {
    const fo_later_picks later = fo_sum_later_picks(r, g->at[i], g->tokens[i], 0, 1);
    repeats[i] = later.repeats != 0;
    maps[i] = fo_make_map_with(r, g->at[i], g->tokens[i], stats[i], later);
    logits[i] = g->places[i] < 0 ? 0 : fo_logit_at(r, g->at[i], g->places[i]);
    if (i == 0) {
      lanes.max = SPLAT(maps->max);
      lanes.flat = SPLAT(maps->flat);
      lanes.slope = SPLAT(maps->slope);
      lanes.share = SPLAT(maps->share);
      continue;
    }
    lanes.max[i] = maps[i].max;
    lanes.flat[i] = maps[i].flat;
    lanes.slope[i] = maps[i].slope;
    lanes.share[i] = maps[i].share;
    counted[i] = g->tokens[i].counted;
  }
  lane_sums of_scale = {.sum = {0}};
  for (int64_t index = 0; index < g->walk->strips; ++index) {
    const vec added = differentiate_strip(g, &lanes, counted, index);
    if (r->extras.scale_gradient) add_to_sums(&of_scale, added);
  }
  of_scale.sum += of_scale.lost;
  for (int i = 0; i < g->count; ++i) {
    const fo_token token = g->tokens[i];
    real gradient = g->walk->across ? of_scale.sum[i] : sum_of_lanes(of_scale.sum);
    if (!token.counted) {
      gradient = 0;
    } else if (r->extras.picks > 1) {
      gradient += fo_write_picked_gradients(r, g->at[i], token, &maps[i], repeats[i], 0, 1);
    } else if (g->places[i] >= 0 && !fo_is_masked(r, g->at[i], g->places[i])) {
      gradient +=
          fo_write_picked_gradient(r, g->at[i], token, &maps[i], token.target, logits[i], 0);
    }
    if (r->extras.scale_gradient) fo_write_scale_gradient(r, g->at[i], gradient);
  }
}

// Of a counted token, whose sums over the logits have left its target out.
static real score_target(const token_group* g, int i, fo_token_state* others,
                         fo_token_details* details) {
  const fo_rules* r = g->rules;
  if (g->places[i] < 0) return NAN;
  if (fo_is_masked(r, g->at[i], g->places[i]))
    return fo_masked_target_score(r, g->tokens[i], others);
  const real score =
      fo_target_score(r, g->tokens[i], fo_logit_at(r, g->at[i], g->places[i]), others);
  if (r->extras.describes) details->sums = fo_add_target_term(r, details->sums, score);
  return score;
}

static void run_group(const fo_token_pass* pass, token_group* g, double* totals) {
  const fo_rules* r = g->rules;
  fo_token_stats stats[LANES];
  lane_token_state lanes = {.max = {0}};
  fo_token_details details[LANES];
  if (pass->sums) lanes = sum_group(g, details);
  leave_vectors();  // the rules call the C library
  for (int i = 0; i < g->count; ++i) {
    fo_token token = g->tokens[i];
    char* const* at = g->at[i];
    if (!pass->sums && !pass->merges) {
      fo_recall_classes(r, at, &g->tokens[i]);
      stats[i] = fo_read_stats(r, at);
      continue;
    }
    fo_token_state others = {-HIGHEST, 0, 0, 0};
    real score = NAN;
    if (token.counted && r->finishes) {
      others = fo_merge_partials(r, at, token, &score);
    } else if (token.counted) {
      others = (fo_token_state){lanes.max[i], lanes.sum[i], lanes.moment[i], lanes.mass[i]};
      score = score_target(g, i, &others, &details[i]);
    }
    if (r->extras.describes && r->finishes) details[i] = fo_merge_partial_details(r, at, token);
    if (r->extras.describes) fo_deliver_details(r, at, &token, details[i]);
    if (pass->makes_results) {
      const fo_token_total total = fo_write_results(r, at, token, others, score, 0, 1);
      totals[0] += total.loss;
      totals[1] += total.weight;
      continue;
    }
    fo_write_partial(r, at, token, others, score, 0, 1);
    if (pass->differentiates) stats[i] = fo_add_target(r, token, others, score);
  }
  if (r->differentiates) differentiate_group(g, stats);
}

// By halves, which a total in fp64 needs.
static void run_groups(const token_run* run, int64_t first, int64_t count, double* totals) {
  double halves[2][2] = {{0}};
  if (count == 1) {
    token_group g;
    open_group(run, first, &g);
    if (!run->is_plain) {
      open_tokens(&g);
      run_group(&run->pass, &g, halves[0]);
    } else if (run->pass.makes_results) {
      write_plain_losses(&g, halves[0]);
    } else {
      write_plain_gradients(&g);
    }
  } else {
    run_groups(run, first, count / 2, halves[0]);
    run_groups(run, first + count / 2, count - count / 2, halves[1]);
  }
  for (int i = 0; i < 2; ++i) totals[i] = halves[0][i] + halves[1][i];
}

static void run_token_tasks(int64_t begin, int64_t end, void* context) {
  token_run* run = context;
  for (int64_t task = begin; task < end; ++task) {
    const int64_t first = task * run->groups_a_task;
    run_groups(run, first, fo_min(run->groups - first, run->groups_a_task), run->totals[task]);
  }
}

bool KERNEL(tokens)(const fo_token_job* job) {
  token_run run;
  run.walk = start_walk(&job->operands);
  run.rules = fo_make_rules(job);
  run.pass = job->pass;
  run.is_plain = is_plain_loss(&run.walk, &run.rules);
  run.width = run.walk.across ? LANES : 1;
  run.groups = count_units(&job->operands.layout, run.width);
  run.groups_a_task = fo_max(fo_ceil_div(run.groups, MOST_TASKS), 1);
  int64_t tasks = fo_ceil_div(run.groups, run.groups_a_task);
  const int64_t elements =
      run.groups_a_task * run.width * (run.rules.width + FO_LOGITS_FOR_A_TOKEN);
  run.totals[0][0] = run.totals[0][1] = 0;
  in_parallel(tasks, elements, run_token_tasks, &run);
  for (; tasks > 1; tasks -= tasks / 2) {
    for (int64_t i = 0; i < tasks / 2 * 2; ++i)
      run.totals[i / 2][i % 2] += run.totals[tasks - 1 - i / 2][i % 2];
  }
  if (job->extras.total) fo_write_total(&run.rules, run.totals[0][0], run.totals[0][1]);
  leave_vectors();
  return true;
}
