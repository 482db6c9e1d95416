// A loss with no smoothing, z-loss or softcap, with a token in each lane from start to end. With
// few classes, a token's own arithmetic would else take ten times as long as its logits.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_PLAIN_LOSSES_H
#define FUSEDOPS_CPU_OPS_TOKENS_PLAIN_LOSSES_H

#include "cpu/ops/tokens/strips.h"

typedef struct {
  vec counted, weight, score;
} lane_targets;

static bool is_plain_loss(const walk* w, const fo_rules* r) {
  return w->across && r->is_loss && !r->smooths && r->z_loss == 0 && r->softcap == 0 &&
         !r->has[FO_TOKEN_SCALE] && !r->has[FO_TOKEN_WEIGHT] && !r->has[FO_CLASS_MASK] &&
         !r->extras.describes && !r->extras.scale_gradient && r->width == r->classes &&
         !r->stops_halfway && !r->finishes && (!r->differentiates || r->has[FO_GRADIENT]);
}

INLINE vec read_tokens(const token_group* g, int operand, int64_t gap) {
  return read_vector(address(g->walk->operands, &g->start, operand) + gap,
                     g->walk->lane_step[operand], g->rules->dtype[operand], g->count);
}

INLINE void write_tokens(const token_group* g, int operand, int64_t gap, vec x) {
  write_vector(address(g->walk->operands, &g->start, operand) + gap, g->walk->lane_step[operand],
               g->rules->dtype[operand], g->count, x);
}

INLINE char* target_address(const token_group* g, int operand, int lane) {
  return address(g->walk->operands, &g->start, operand) + lane * g->walk->lane_step[operand] +
         g->places[lane] * g->walk->vector_step[operand];
}

// Also sets the group's places.
INLINE lane_targets find_targets(token_group* g) {
  const fo_rules* r = g->rules;
  const char* targets = address(g->walk->operands, &g->start, FO_INDEX);
  real counted[LANES] = {0};
  real weights[LANES] = {0};
  real logits[LANES] = {0};
  for (int i = 0; i < g->count; ++i) {
    const int64_t target =
        fo_load_index(targets + i * g->walk->lane_step[FO_INDEX], r->dtype[FO_INDEX]);
    g->places[i] = target == r->ignore_index ? -1 : fo_place_of(r, target);
    if (g->places[i] < 0) continue;
    counted[i] = 1;
    weights[i] = fo_weight_of(r, g->walk->operands->data, target);
    logits[i] = fo_read(target_address(g, FO_LOGITS, i), r->dtype[FO_LOGITS]);
  }
  return (lane_targets){load_whole((const char*)counted), load_whole((const char*)weights),
                        lane_scaled_score(g->scale, load_whole((const char*)logits))};
}

static void write_plain_losses(token_group* g, double* totals) {
  const fo_rules* r = g->rules;
  const lane_targets target = find_targets(g);
  const lane_token token = {.weight = target.weight, .counted = target.counted != 0};
  const lane_token_stats stats =
      lane_add_target(r, token, states_of(g, 0, g->walk->strips), target.score);
  const vec losses = CHOOSE(
      token.counted, lane_loss(r, token, stats, lane_take_logs(stats), target.score), SPLAT(0));
  if (r->has[FO_PICKED]) write_tokens(g, FO_PICKED, 0, losses);
  if (r->has[FO_TOKEN_STATS]) {
    write_tokens(g, FO_TOKEN_STATS, FO_STAT_MAX * r->stats_step, stats.max);
    write_tokens(g, FO_TOKEN_STATS, FO_STAT_EXCESS * r->stats_step, stats.excess);
  }
  totals[0] = sum_of_lanes(losses);
  totals[1] = sum_of_lanes(target.weight);
}

static void write_plain_gradients(token_group* g) {
  const fo_rules* r = g->rules;
  const lane_targets target = find_targets(g);
  const lane_token_stats stats = {
      .max = read_tokens(g, FO_TOKEN_STATS, FO_STAT_MAX * r->stats_step),
      .excess = read_tokens(g, FO_TOKEN_STATS, FO_STAT_EXCESS * r->stats_step)};
  lane_token token = {.weight = target.weight};
  token.upstream = r->has[FO_PICKED] ? read_tokens(g, FO_PICKED, 0) : SPLAT(1);
  if (r->extras.divisor) token.upstream /= fo_read(r->extras.divisor, REAL_DTYPE);
  lane_token_map map = lane_open_map(stats);
  lane_map_loss(r, token, stats, &map);
  lane_close_map(&map);
  for (int64_t index = 0; index < g->walk->strips; ++index)
    differentiate_strip(g, &map, target.counted, index);
  const vec gradients = lane_named_gradient(&map, target.score, true, SPLAT(0)) * g->scale;
  for (int i = 0; i < g->count; ++i) {
    if (g->places[i] >= 0)
      fo_write(target_address(g, FO_GRADIENT, i), r->dtype[FO_GRADIENT], gradients[i]);
  }
}

#endif
