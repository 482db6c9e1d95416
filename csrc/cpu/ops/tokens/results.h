// A group's results from its logits, as core/tokens/results.h has them for one token.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_RESULTS_H
#define FUSEDOPS_CPU_OPS_TOKENS_RESULTS_H

#include "cpu/ops/tokens/groups.h"

// As fo_target_score and fo_masked_target_score.
INLINE vec score_targets(const token_group* g, lane_targets t, lane_token_state* others) {
  if (g->rules->smooths)
    others->mass -= CHOOSE(t.is_kept != g->targets.is_here, g->tokens.weight, SPLAT(0));
  const vec score = CHOOSE(t.is_kept != 0, t.score, SPLAT(-INFINITY));
  others->sum = CHOOSE(score != score, score, others->sum);
  return CHOOSE(g->targets.is_here != 0, score, SPLAT(NAN));
}

// Of `count` indices after the first, a lane each: one index of every token, or else several of the
// one token `only`.
INLINE void write_picks(const token_group* g, int only, int64_t pick, int count, vec max,
                        vec norm) {
  const fo_rules* r = g->rules;
  const int64_t* strides = g->walk->line->stride;
  const bool by_tokens = only < 0;
  const int64_t token = by_tokens ? 0 : only;
  lane_indices named;
  read_indices(r,
               token_address(g, FO_INDEX) + token * strides[FO_INDEX] + pick * r->extras.index_step,
               by_tokens ? strides[FO_INDEX] : r->extras.index_step, count, &named);
  const vec logits = WITH_DTYPE(
      r->dtype[FO_LOGITS], read_places, token_address(g, FO_LOGITS) + token * strides[FO_LOGITS],
      by_tokens ? strides[FO_LOGITS] : 0, r->class_step, named.places, count);
  const vec counted = if_counted(g, SPLAT(1));
  vec slopes;
#define OWN(x) (by_tokens ? (x) : SPLAT((x)[only]))
  const vec scores =
      CHOOSE(named.is_here != 0, scores_of(r, OWN(g->tokens.scale), logits, &slopes), SPLAT(NAN));
  const vec logprobs = lane_logprob((lane_token_stats){.max = OWN(max)},
                                    (lane_token_logs){.norm = OWN(norm)}, scores);
  write_vector(
      token_address(g, FO_PICKED) + token * strides[FO_PICKED] + pick * r->extras.picked_step,
      by_tokens ? strides[FO_PICKED] : r->extras.picked_step, REAL_DTYPE, count,
      CHOOSE((OWN(counted) != 0) & (named.is_padding == 0), logprobs, SPLAT(0)));
#undef OWN
}

static void write_later_logprobs(const token_group* g, vec max, vec norm) {
  const int64_t picks = g->rules->extras.picks;
  if (picks <= g->count) {
    for (int64_t pick = 1; pick < picks; ++pick) write_picks(g, -1, pick, g->count, max, norm);
    return;
  }
  for (int i = 0; i < g->count; ++i) {
    for (int64_t pick = 1; pick < picks; pick += LANES)
      write_picks(g, i, pick, (int)fo_min(picks - pick, LANES), max, norm);
  }
}

// Also gives what the group adds to a mean or a sum.
INLINE void write_results(const token_group* g, vec score, lane_token_stats stats,
                          lane_token_logs logs, double* totals) {
  const fo_rules* r = g->rules;
  if (r->has[FO_TOKEN_STATS]) {
    write_stat(g, FO_STAT_MAX, stats.max);
    write_stat(g, FO_STAT_EXCESS, stats.excess);
    if (r->entropy || r->smooths)
      write_stat(g, FO_STAT_EXTRA, r->entropy ? stats.moment : stats.mass);
  }
  if (!r->is_loss) {
    write_tokens(g, FO_LSE, 0, if_counted(g, logs.lse));
    if (r->entropy) write_tokens(g, FO_ENTROPY, 0, if_counted(g, lane_entropy(stats, logs)));
    if (r->extras.picks > 0)
      write_tokens(g, FO_PICKED, 0, if_counted(g, lane_logprob(stats, logs, score)));
    if (r->extras.picks > 1) write_later_logprobs(g, stats.max, logs.norm);
    return;
  }
  vec losses = if_counted(g, lane_loss(r, g->tokens, stats, logs, score));
  if (r->has[FO_TOKEN_WEIGHT]) {
    if (r->has[FO_TOKEN_STATS]) write_stat(g, r->extras.stats_fields - 1, losses);
    losses = if_counted(g, losses * read_tokens(g, FO_TOKEN_WEIGHT, 0));
  }
  if (r->has[FO_PICKED]) write_tokens(g, FO_PICKED, 0, losses);
  totals[0] = sum_of_lanes(losses);
  totals[1] = sum_of_lanes(if_counted(g, g->tokens.weight));
}

// Each step is taken for all the groups before the next. With few classes, one group's steps each
// wait for the last, and a processor does not look as far ahead as the next group.
static void score_groups(const token_group* groups, int count, double (*totals)[2]) {
  lane_targets targets[ABREAST];
  lane_token_state others[ABREAST];
  vec scores[ABREAST];
  lane_token_stats stats[ABREAST];
  lane_token_logs logs[ABREAST];
  EACH_GROUP targets[i] = read_targets(&groups[i]);
  EACH_GROUP others[i] = sum_group(&groups[i]);
  EACH_GROUP {
    scores[i] = score_targets(&groups[i], targets[i], &others[i]);
    stats[i] = lane_add_target(groups->rules, groups[i].tokens, others[i], scores[i]);
  }
  EACH_GROUP logs[i] = lane_take_logs(stats[i]);
  EACH_GROUP write_results(&groups[i], scores[i], stats[i], logs[i], totals[i]);
}

#endif
