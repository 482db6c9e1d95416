// All of a token's arithmetic, for C and CUDA alike: on numbers, or on the CPU's vectors, with a
// token in each lane. It touches no memory and branches only on the job's options. It has no
// include guard, because CUDA takes it as the members of a template. Whoever includes it defines:
//
//   fo_rules, FO_RULE         the options (core/token_steps.h), and how a function is declared
//   fo_real, fo_truth         the arithmetic's type, and what comparing two of them gives
//   FO_ALL(number)            a fo_real with that number in every lane
//   FO_SELECT(truth, a, b)
//   fo_exp, fo_log1p, fo_inverse
//   fo_larger, fo_smaller     of which the first passes over a NaN in its first argument
//   fo_product                never fused with a sum, so that a maximum stays exact
//   fo_fma, fo_multiply_add   a * b + c: rounded once, or however is fastest
//
// A score is a logit after scale and softcap, and a distance is a score less the maximum.

typedef struct {
  int64_t target;  // the first index
  fo_real scale;
  fo_real weight, upstream;  // of a loss: its target's class weight, and times its token weight
  fo_truth counted;
  fo_real classes;  // that smoothing is spread over, with class weights
} fo_token;

// core/max_sum.h's state over all classes but the target. Beside a target near 1, their sum would
// be lost, and with it a confident prediction's loss. `moment` sums each class's score - max,
// times its term of `sum` for the entropy, or times its weight for smoothing. `mass` sums weights.
typedef struct {
  fo_real max, sum, moment, mass;
} fo_token_state;

// The same with the target. Its sum is 1 + excess.
typedef struct {
  fo_real max, excess, moment, mass;
} fo_token_stats;

// What the details need. With d = score - max: the sums of exp(d), d exp(d) and exp(2 d), where
// `max` is any shift within about 30 of the best score. Then the scores' sum, and their number.
typedef struct {
  fo_real max, sum, moment, squares;
  fo_real total, count;
} fo_token_sums;

typedef struct {
  fo_real loss, weight;
} fo_token_total;

// With d = score - max, a score's gradient is exp(d) * (flat + slope * d) - share * class weight,
// plus the upstream gradient of each index that names it.
typedef struct {
  fo_real max, flat, slope, share;
  fo_real first, flat_without_first;  // the target's upstream gradient, and `flat` if it were 0
  fo_real excess, inverse_sum;
} fo_token_map;

FO_RULE fo_real fo_scaled_score(fo_real scale, fo_real logit) {
  return FO_SELECT(logit == -INFINITY, logit, fo_product(logit, scale));
}

// Under a softcap, a score comes from the tanh of this.
FO_RULE fo_real fo_cap_argument(const fo_rules* r, fo_real scale, fo_real logit) {
  return fo_product(logit, scale) * r->inverse_softcap;
}

// Also gives the score's derivative by the scaled logit.
FO_RULE fo_real fo_capped_score(const fo_rules* r, fo_real logit, fo_real squashed,
                                fo_real* slope) {
  *slope = FO_SELECT(logit == -INFINITY, FO_ALL(0), fo_fma(-squashed, squashed, FO_ALL(1)));
  return FO_SELECT(logit == -INFINITY, logit, fo_product(r->softcap, squashed));
}

// Keeps a term of 0 from meeting an infinite distance. NaN still shows through the term.
FO_RULE fo_real fo_finite_distance(fo_real distance) { return fo_larger(distance, FO_ALL(-1e4)); }

// The same state against a maximum `top` that is at least its own.
FO_RULE fo_token_state fo_restate(fo_token_state state, fo_real top, bool entropy) {
  const fo_real drop = state.max - top;
  const fo_real shrink = fo_exp(drop);
  if (entropy) {
    state.moment =
        FO_SELECT(shrink == 0, FO_ALL(0), fo_multiply_add(state.sum, drop, state.moment) * shrink);
  } else {
    state.moment =
        FO_SELECT(state.mass != 0, fo_multiply_add(state.mass, drop, state.moment), state.moment);
  }
  state.max = top;
  state.sum *= shrink;
  return state;
}

FO_RULE fo_token_state fo_merge_states(fo_token_state a, fo_token_state b, bool entropy) {
  const fo_real top = fo_larger(a.max, b.max);
  a = fo_restate(a, top, entropy);
  b = fo_restate(b, top, entropy);
  const fo_token_state merged = {top, a.sum + b.sum, a.moment + b.moment, a.mass + b.mass};
  return merged;
}

FO_RULE fo_token_sums fo_restate_sums(fo_token_sums sums, fo_real top) {
  const fo_real drop = sums.max - top;
  const fo_real shrink = fo_exp(drop);
  sums.moment =
      FO_SELECT(shrink == 0, FO_ALL(0), fo_multiply_add(sums.sum, drop, sums.moment) * shrink);
  sums.max = top;
  sums.sum *= shrink;
  sums.squares = sums.squares * shrink * shrink;
  return sums;
}

FO_RULE fo_token_sums fo_merge_sums(fo_token_sums a, fo_token_sums b) {
  const fo_real top = fo_larger(a.max, b.max);
  a = fo_restate_sums(a, top);
  b = fo_restate_sums(b, top);
  const fo_token_sums merged = {top,
                                a.sum + b.sum,
                                a.moment + b.moment,
                                a.squares + b.squares,
                                a.total + b.total,
                                a.count + b.count};
  return merged;
}

// For others whose maximum is at least the target's score, if that is finite.
FO_RULE fo_token_stats fo_add_target_below(const fo_rules* r, fo_token token, fo_token_state others,
                                           fo_real score) {
  // A target out of range spoils its loss and that loss's gradient, but no other result.
  if (r->is_loss) others.sum = FO_SELECT((score != score) & token.counted, score, others.sum);
  const fo_real top = others.max;
  const fo_real distance = fo_larger(score, FO_ALL(-INFINITY)) - top;
  const fo_real term = fo_exp(distance);
  fo_token_stats stats = {top, FO_SELECT(distance == 0, others.sum, (others.sum - 1) + term),
                          others.moment, others.mass + token.weight};
  if (r->smooths) stats.moment += token.weight * distance;
  // From here on, the entropy's moment is the mean distance.
  if (r->entropy) {
    stats.moment =
        (stats.moment + FO_SELECT(term == 0, FO_ALL(0), term * distance)) / (1 + stats.excess);
  }
  return stats;
}

FO_RULE fo_token_stats fo_add_target(const fo_rules* r, fo_token token, fo_token_state others,
                                     fo_real score) {
  const fo_real top = fo_smaller(fo_larger(score, others.max), FO_ALL(r->highest));
  return fo_add_target_below(r, token, fo_restate(others, top, r->entropy), score);
}

// A distance less `norm` is a log-probability.
typedef struct {
  fo_real lse, norm;
} fo_token_logs;

FO_RULE fo_token_logs fo_take_logs(fo_token_stats stats) {
  const fo_real log_sum = fo_log1p(stats.excess);
  // One +inf makes every probability NaN, as in PyTorch.
  const fo_token_logs logs = {stats.max + log_sum,
                              FO_SELECT(log_sum == INFINITY, FO_ALL(NAN), log_sum)};
  return logs;
}

FO_RULE fo_real fo_logprob(fo_token_stats stats, fo_token_logs logs, fo_real score) {
  return (score - stats.max) - logs.norm;
}

FO_RULE fo_real fo_entropy(fo_token_stats stats, fo_token_logs logs) {
  return logs.norm - stats.moment;
}

// What smoothing gives to each class, for a weight of 1.
FO_RULE fo_real fo_smoothing_share(const fo_rules* r, fo_token token, fo_real mass) {
  return r->smoothing / (r->has[FO_CLASS_WEIGHT] ? token.classes : mass);
}

// Of a token that is counted.
FO_RULE fo_real fo_loss(const fo_rules* r, fo_token token, fo_token_stats stats, fo_token_logs logs,
                        fo_real score) {
  fo_real loss = (1 - r->smoothing) * token.weight * (logs.norm - (score - stats.max));
  if (r->smooths)
    loss += fo_smoothing_share(r, token, stats.mass) * (stats.mass * logs.norm - stats.moment);
  if (r->z_loss != 0) loss += r->z_loss * logs.lse * logs.lse;
  return loss;
}

// A map is opened, given the upstream gradients of a loss or of log-probabilities, and closed.
FO_RULE fo_token_map fo_open_map(fo_token_stats stats) {
  const fo_real zero = FO_ALL(0);
  fo_token_map map = {stats.max, zero, zero,         zero,
                      zero,      zero, stats.excess, fo_inverse(1 + stats.excess)};
  map.inverse_sum = FO_SELECT(stats.excess == INFINITY, FO_ALL(NAN), map.inverse_sum);
  return map;
}

FO_RULE void fo_map_loss(const fo_rules* r, fo_token token, fo_token_stats stats,
                         fo_token_map* map) {
  map->first = -token.upstream * (1 - r->smoothing) * token.weight;
  if (r->smooths) map->share = token.upstream * fo_smoothing_share(r, token, stats.mass);
  map->flat = map->share * stats.mass;
  if (r->z_loss != 0) map->flat += token.upstream * 2 * r->z_loss * fo_take_logs(stats).lse;
}

// `later` sums the upstream gradients of the indices after the first.
FO_RULE void fo_map_logprobs(fo_real first, fo_real later, fo_token_map* map) {
  map->first = first;
  map->flat -= later;
}

// `no_picks` says that the log-probabilities' upstream gradients were all 0.
FO_RULE void fo_map_lse_and_entropy(fo_token_stats stats, fo_real lse_upstream,
                                    fo_real entropy_upstream, fo_truth no_picks,
                                    fo_token_map* map) {
  map->flat += lse_upstream;
  map->slope = -entropy_upstream;
  map->flat = FO_SELECT(map->slope != 0, map->flat - map->slope * stats.moment, map->flat);
  // As in logsumexp, an LSE over nothing but -inf has a zero gradient.
  map->inverse_sum =
      FO_SELECT((stats.excess == -1) & no_picks & (map->slope == 0), FO_ALL(0), map->inverse_sum);
}

FO_RULE void fo_close_map(fo_token_map* map) {
  map->flat_without_first = map->flat * map->inverse_sum;
  map->flat = (map->flat - map->first) * map->inverse_sum;
  map->slope *= map->inverse_sum;
}

// The gradient of a score that no index names, before smoothing. Only the entropy gives a slope.
FO_RULE fo_real fo_class_gradient(const fo_token_map* map, fo_real score, bool has_slope) {
  const fo_real distance = score - map->max;
  const fo_real factor =
      has_slope ? fo_multiply_add(map->slope, fo_finite_distance(distance), map->flat) : map->flat;
  return fo_exp(distance) * factor;
}

// The same for one that indices name. `later` sums the upstream gradients of those after the first.
FO_RULE fo_real fo_named_gradient(const fo_token_map* map, fo_real score, bool is_target,
                                  fo_real later) {
  const fo_real distance = score - map->max;
  const fo_real term = fo_exp(distance);
  fo_real gradient = later + term * ((is_target ? map->flat_without_first : map->flat) +
                                     map->slope * fo_finite_distance(distance));
  if (is_target) {
    const fo_real missed =
        FO_SELECT(distance == 0, map->excess * map->inverse_sum, 1 - term * map->inverse_sum);
    gradient += map->first * missed;
  }
  return gradient;
}

FO_RULE fo_real fo_smoothed(const fo_token_map* map, fo_real gradient, fo_real class_weight) {
  return gradient - map->share * class_weight;
}

// What a logit's gradient, before the scale, adds to the scale's.
FO_RULE fo_real fo_scale_term(fo_real gradient, fo_real logit) {
  return FO_SELECT((gradient == 0) | (logit == -INFINITY), FO_ALL(0), gradient * logit);
}
