// core/token_rules.h a lane at a time, for a loss with no smoothing, z-loss or softcap. With few
// classes, a token's own arithmetic would else take ten times as long as its logits.

typedef struct {
  vec counted, weight, score;
} lane_targets;

static bool is_plain_loss(const walk* w, const fo_rules* r, fo_token_pass pass) {
  return w->across && r->is_loss && !r->smooths && r->z_loss == 0 && r->softcap == 0 &&
         !r->has[FO_SCALE] && !r->extras.scale_gradient && r->width == r->classes &&
         (pass == FO_TOKENS_FORWARD || (pass == FO_TOKENS_GRADIENT && r->has[FO_GRADIENT]));
}

INLINE vec read_tokens(const token_group* g, int operand, int64_t gap) {
  return read_vector(address(g->walk->job, &g->start, operand) + gap, g->walk->lane_step[operand],
                     g->rules->dtype[operand], g->count);
}

INLINE void write_tokens(const token_group* g, int operand, int64_t gap, vec x) {
  write_vector(address(g->walk->job, &g->start, operand) + gap, g->walk->lane_step[operand],
               g->rules->dtype[operand], g->count, x);
}

INLINE char* target_address(const token_group* g, int operand, int lane) {
  return address(g->walk->job, &g->start, operand) + lane * g->walk->lane_step[operand] +
         g->places[lane] * g->walk->vector_step[operand];
}

// Also sets the group's places.
INLINE lane_targets find_targets(token_group* g) {
  const fo_rules* r = g->rules;
  const char* targets = address(g->walk->job, &g->start, FO_INDEX);
  real counted[LANES] = {0};
  real weights[LANES] = {0};
  real logits[LANES] = {0};
  for (int i = 0; i < g->count; ++i) {
    const int64_t target =
        fo_load_index(targets + i * g->walk->lane_step[FO_INDEX], r->dtype[FO_INDEX]);
    g->places[i] = target == r->ignore_index ? -1 : fo_place_of(r, target);
    if (g->places[i] < 0) continue;
    counted[i] = 1;
    weights[i] = fo_weight_of(r, g->walk->job->data, target);
    logits[i] = fo_read(target_address(g, FO_LOGITS, i), r->dtype[FO_LOGITS]);
  }
  const vec logit = load_whole((const char*)logits);
  return (lane_targets){load_whole((const char*)counted), load_whole((const char*)weights),
                        CHOOSE(logit == -INFINITY, logit, logit * r->scale)};
}

static void write_plain_losses(token_group* g, double* totals) {
  const lane_targets target = find_targets(g);
  const lane_states others = states_of(g, 0, g->walk->strips);
  const vec top = clamped(larger(target.score, others.max));
  const vec distance = target.score - top;
  const vec rest = FO_SUM_AGAINST(exponential, others, top);
  const vec excess = CHOOSE(distance == 0, rest, (rest - 1) + exponential(distance));
  const vec norm = CHOOSE(excess == INFINITY, SPLAT(NAN), log_of_one_plus(excess));
  const vec losses = CHOOSE(target.counted != 0, target.weight * (norm - distance), SPLAT(0));
  if (g->rules->has[FO_PICKED]) write_tokens(g, FO_PICKED, 0, losses);
  if (g->rules->has[FO_STATS]) {
    write_tokens(g, FO_STATS, FO_STAT_MAX * g->rules->stats_step, top);
    write_tokens(g, FO_STATS, FO_STAT_EXCESS * g->rules->stats_step, excess);
  }
  totals[0] = sum_of_lanes(losses);
  totals[1] = sum_of_lanes(target.weight);
}

static void write_plain_gradients(token_group* g) {
  const fo_rules* r = g->rules;
  const lane_targets target = find_targets(g);
  const vec top = read_tokens(g, FO_STATS, FO_STAT_MAX * r->stats_step);
  const vec excess = read_tokens(g, FO_STATS, FO_STAT_EXCESS * r->stats_step);
  const vec inverse_sum = CHOOSE(excess == INFINITY, SPLAT(NAN), 1 / (1 + excess));
  vec upstream = r->has[FO_PICKED] ? read_tokens(g, FO_PICKED, 0) : SPLAT(1);
  if (r->extras.divisor) upstream /= fo_read(r->extras.divisor, REAL_DTYPE);
  upstream *= target.weight;
  const lane_maps map = {top, upstream * inverse_sum, {0}, {0}, target.counted};
  for (int64_t index = 0; index < g->walk->strips; ++index) differentiate_strip(g, &map, index);
  const vec distance = target.score - top;
  const vec missed =
      CHOOSE(distance == 0, excess * inverse_sum, 1 - exponential(distance) * inverse_sum);
  const vec gradients = -upstream * missed * r->scale;
  for (int i = 0; i < g->count; ++i) {
    if (g->places[i] >= 0)
      fo_write(target_address(g, FO_GRADIENT, i), r->dtype[FO_GRADIENT], gradients[i]);
  }
}
