// All that happens once a token, for C and CUDA alike. It has no include guard, because CUDA takes
// it as the members of a template. Whoever includes it has core/token_job.h, and defines:
//
//   fo_real, FO_RULE    the arithmetic's type, and how a function is declared
//   fo_exp, fo_inverse  on a fo_real
//   fo_product          a product that is never fused with a sum, so that a maximum stays exact
//   fo_read, fo_write   (address, dtype) to and from a fo_real; fo_read_index gives an int64_t
//   FO_STATS_DTYPE(r)
//   FO_ROLLED           keeps a loop from being unrolled, where that would cost registers
//
// `at` holds each operand's address for one token. A score is a logit after scale and softcap.

typedef struct {
  int64_t first_class, classes, width, ignore_index;
  int64_t class_step, gradient_step, stats_step;
  fo_token_extras extras;
  const char* stats_origin;
  fo_real scale, softcap, inverse_softcap, smoothing, z_loss;
  fo_real highest;
  int dtype[FO_OPERANDS];
  bool has[FO_OPERANDS];
  bool is_loss, averages, entropy, smooths, stops_halfway, finishes, differentiates;
} fo_rules;

typedef struct {
  int64_t target;  // the first index
  fo_real scale;
  fo_real weight, upstream;  // of a loss
  bool counted;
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

static inline fo_rules fo_make_rules(const fo_token_job* job) {
  const fo_token_options* options = &job->options;
  const fo_job* slices = &job->slices;
  const fo_dim* axis = &slices->layout.reduced[0];
  fo_rules r;
  r.first_class = options->first_class;
  r.classes = options->classes;
  r.width = axis->size;
  r.ignore_index = options->ignore_index;
  r.class_step = axis->stride[FO_LOGITS];
  r.gradient_step = axis->stride[FO_GRADIENT];
  r.stats_step = slices->stats_gap;
  r.extras = job->extras;
  r.stats_origin = slices->data[FO_STATS];
  r.scale = (fo_real)slices->scale;
  r.softcap = (fo_real)options->softcap;
  r.inverse_softcap = (fo_real)(options->softcap != 0 ? 1 / options->softcap : 0);
  r.smoothing = (fo_real)options->smoothing;
  r.z_loss = (fo_real)options->z_loss;
  r.highest = (fo_real)(sizeof(fo_real) == sizeof(double) ? DBL_MAX : FLT_MAX);
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    r.dtype[operand] = (int)slices->dtype[operand];
    r.has[operand] = fo_has(slices, (fo_operand)operand);
  }
  r.is_loss = fo_is_loss(options->form);
  r.averages = options->form == FO_MEAN_LOSS;
  r.entropy = options->form == FO_LOGPROBS_AND_ENTROPY;
  r.smooths = options->smoothing != 0;
  r.stops_halfway = options->pass == FO_TOKENS_PARTIAL;
  r.finishes = options->pass == FO_TOKENS_FINISH;
  r.differentiates = options->pass >= FO_TOKENS_GRADIENT;
  return r;
}

FO_RULE int64_t fo_index_at(const fo_rules* r, char* const* at, int64_t pick) {
  return fo_read_index(at[FO_INDEX] + pick * r->extras.index_step, r->dtype[FO_INDEX]);
}

// Where these logits hold a class, or -1.
FO_RULE int64_t fo_place_of(const fo_rules* r, int64_t index) {
  const uint64_t place = (uint64_t)index - (uint64_t)r->first_class;
  return place < (uint64_t)r->width ? (int64_t)place : -1;
}

FO_RULE bool fo_is_class(const fo_rules* r, int64_t index) {
  return (uint64_t)index < (uint64_t)r->classes;
}

FO_RULE fo_real fo_logit_at(const fo_rules* r, char* const* at, int64_t place) {
  return fo_read(at[FO_LOGITS] + place * r->class_step, r->dtype[FO_LOGITS]);
}

// `index` must be a class.
FO_RULE fo_real fo_weight_of(const fo_rules* r, char* const* at, int64_t index) {
  if (!r->has[FO_CLASS_WEIGHT]) return 1;
  return fo_read(at[FO_CLASS_WEIGHT] + (index - r->first_class) * r->extras.weight_step,
                 r->dtype[FO_CLASS_WEIGHT]);
}

FO_RULE fo_real fo_upstream(const fo_rules* r, char* const* at, int operand, int64_t pick) {
  if (!r->has[operand]) return r->is_loss ? 1 : 0;
  return fo_read(at[operand] + pick * r->extras.picked_step, r->dtype[operand]);
}

FO_RULE fo_token fo_open_token(const fo_rules* r, char* const* at) {
  fo_token token = {-1, r->scale, 1, 0, true};
  if (r->extras.picks > 0) token.target = fo_index_at(r, at, 0);
  if (r->has[FO_SCALE]) token.scale = fo_read(at[FO_SCALE], r->dtype[FO_SCALE]);
  if (!r->is_loss) return token;
  if (r->differentiates) {
    const fo_real divisor = r->extras.divisor ? fo_read(r->extras.divisor, FO_STATS_DTYPE(r)) : 1;
    token.upstream = fo_upstream(r, at, FO_PICKED, 0) / divisor;
  }
  token.counted = token.target != r->ignore_index;
  if (fo_is_class(r, token.target)) token.weight = fo_weight_of(r, at, token.target);
  return token;
}

FO_RULE fo_real fo_scaled_score(fo_real scale, fo_real logit) {
  return logit == -INFINITY ? logit : fo_product(logit, scale);
}

// Also gives the score's derivative by the scaled logit.
FO_RULE fo_real fo_capped_score(const fo_rules* r, fo_real scale, fo_real logit, fo_real* slope) {
  const fo_real squashed = tanh(fo_product(logit, scale) * r->inverse_softcap);
  *slope = logit == -INFINITY ? 0 : fma(-squashed, squashed, (fo_real)1);
  return logit == -INFINITY ? logit : fo_product(r->softcap, squashed);
}

FO_RULE fo_real fo_score(const fo_rules* r, fo_real scale, fo_real logit, fo_real* slope) {
  if (r->softcap != 0) return fo_capped_score(r, scale, logit, slope);
  *slope = 1;
  return fo_scaled_score(scale, logit);
}

// The score of an index after the first, or of any when finishing. NaN if it is not here.
FO_RULE fo_real fo_picked_score(const fo_rules* r, char* const* at, fo_token token, int64_t pick) {
  fo_real score = NAN;
  if (r->finishes) {
    const char* field = at[FO_INPUT] + (FO_PARTIAL_FIELDS + pick) * r->extras.field_step;
    FO_ROLLED for (int64_t range = 0; range < r->width; ++range) {
      score = fmax(score, fo_read(field + range * r->class_step, FO_STATS_DTYPE(r)));
    }
    return score;
  }
  fo_real slope;
  const int64_t place = fo_place_of(r, fo_index_at(r, at, pick));
  return place < 0 ? score : fo_score(r, token.scale, fo_logit_at(r, at, place), &slope);
}

// The same state against a maximum `top` that is at least its own.
FO_RULE fo_token_state fo_restate(fo_token_state state, fo_real top, bool entropy) {
  const fo_real drop = state.max - top;
  const fo_real shrink = fo_exp(drop);
  if (entropy) {
    state.moment = shrink == 0 ? 0 : (state.moment + state.sum * drop) * shrink;
  } else if (state.mass != 0) {
    state.moment += state.mass * drop;
  }
  state.max = top;
  state.sum *= shrink;
  return state;
}

FO_RULE fo_token_state fo_merge_states(fo_token_state a, fo_token_state b, bool entropy) {
  const fo_real top = fmax(a.max, b.max);
  a = fo_restate(a, top, entropy);
  b = fo_restate(b, top, entropy);
  const fo_token_state merged = {top, a.sum + b.sum, a.moment + b.moment, a.mass + b.mass};
  return merged;
}

// Scores the target's logit. A NaN score stands for a target that is not here, so a true one
// moves to the state.
FO_RULE fo_real fo_target_score(const fo_rules* r, fo_token token, fo_real logit,
                                fo_token_state* others) {
  fo_real slope;
  if (fo_place_of(r, token.target) < 0) return NAN;
  const fo_real score = fo_score(r, token.scale, logit, &slope);
  if (score != score) others->sum = score;
  return score;
}

// The lanes of a team share out the indices, here and in fo_write_results.
FO_RULE void fo_write_partial(const fo_rules* r, char* const* at, fo_token token,
                              fo_token_state others, fo_real target_score, int lane, int lanes) {
  char* const fields = at[FO_STATS];
  if (lane == 0) {
    fo_write(fields + FO_PARTIAL_MAX * r->stats_step, FO_STATS_DTYPE(r), others.max);
    fo_write(fields + FO_PARTIAL_SUM * r->stats_step, FO_STATS_DTYPE(r), others.sum);
    fo_write(fields + FO_PARTIAL_MOMENT * r->stats_step, FO_STATS_DTYPE(r), others.moment);
    fo_write(fields + FO_PARTIAL_MASS * r->stats_step, FO_STATS_DTYPE(r), others.mass);
  }
  FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
    fo_write(fields + (FO_PARTIAL_FIELDS + pick) * r->stats_step, FO_STATS_DTYPE(r),
             pick == 0 ? target_score : fo_picked_score(r, at, token, pick));
  }
}

FO_RULE fo_token_state fo_merge_partials(const fo_rules* r, char* const* at, fo_token token,
                                         fo_real* target_score) {
  if (r->extras.picks > 0) *target_score = fo_picked_score(r, at, token, 0);
  fo_token_state merged = {-r->highest, 0, 0, 0};
  const int64_t step = r->extras.field_step;
  FO_ROLLED for (int64_t range = 0; range < r->width; ++range) {
    const char* fields = at[FO_INPUT] + range * r->class_step;
    const fo_token_state part = {fo_read(fields + FO_PARTIAL_MAX * step, FO_STATS_DTYPE(r)),
                                 fo_read(fields + FO_PARTIAL_SUM * step, FO_STATS_DTYPE(r)),
                                 fo_read(fields + FO_PARTIAL_MOMENT * step, FO_STATS_DTYPE(r)),
                                 fo_read(fields + FO_PARTIAL_MASS * step, FO_STATS_DTYPE(r))};
    merged = fo_merge_states(merged, part, r->entropy);
  }
  return merged;
}

FO_RULE fo_token_stats fo_add_target(const fo_rules* r, fo_token token, fo_token_state others,
                                     fo_real score) {
  // A target out of range spoils its loss and that loss's gradient, but no other result.
  if (score != score && r->is_loss && token.counted) others.sum = score;
  score = fmax(score, (fo_real)-INFINITY);
  const fo_real top = fmin(fmax(others.max, score), r->highest);
  others = fo_restate(others, top, r->entropy);
  const fo_real distance = score - top;
  const fo_real term = fo_exp(distance);
  fo_token_stats stats = {top, distance == 0 ? others.sum : (others.sum - 1) + term, others.moment,
                          others.mass + token.weight};
  if (r->smooths) stats.moment += token.weight * distance;
  // From here on, the entropy's moment is the mean of score - max.
  if (r->entropy)
    stats.moment = (stats.moment + (term == 0 ? 0 : term * distance)) / (1 + stats.excess);
  return stats;
}

// What smoothing gives to each class, for a weight of 1.
FO_RULE fo_real fo_smoothing_share(const fo_rules* r, fo_real mass) {
  return r->smoothing / (r->has[FO_CLASS_WEIGHT] ? (fo_real)r->classes : mass);
}

FO_RULE void fo_write_stats(const fo_rules* r, char* const* at, fo_token_stats stats) {
  fo_write(at[FO_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r), stats.max);
  fo_write(at[FO_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r), stats.excess);
  if (r->entropy || r->smooths) {
    fo_write(at[FO_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r),
             r->entropy ? stats.moment : stats.mass);
  }
}

FO_RULE fo_token_stats fo_read_stats(const fo_rules* r, char* const* at) {
  fo_token_stats stats = {fo_read(at[FO_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r)),
                          fo_read(at[FO_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r)),
                          0, 0};
  if (r->entropy || r->smooths) {
    stats.moment = stats.mass =
        fo_read(at[FO_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r));
  }
  return stats;
}

// Returns what lane 0 adds to a mean or a sum.
FO_RULE fo_token_total fo_write_results(const fo_rules* r, char* const* at, fo_token token,
                                        fo_token_state others, fo_real target_score, int lane,
                                        int lanes) {
  fo_token_total total = {0, 0};
  if (lane > 0 && lane >= r->extras.picks) return total;
  const fo_token_stats stats = fo_add_target(r, token, others, target_score);
  const fo_real log_sum = log1p(stats.excess);
  const fo_real lse = stats.max + log_sum;
  // One +inf makes every probability NaN, as in PyTorch.
  const fo_real norm = log_sum == INFINITY ? (fo_real)NAN : log_sum;
  if (lane == 0 && r->has[FO_STATS]) fo_write_stats(r, at, stats);
  if (!r->is_loss) {
    if (lane == 0) fo_write(at[FO_LSE], FO_STATS_DTYPE(r), lse);
    if (lane == 0 && r->entropy) fo_write(at[FO_ENTROPY], FO_STATS_DTYPE(r), norm - stats.moment);
    FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
      const fo_real score = pick == 0 ? target_score : fo_picked_score(r, at, token, pick);
      fo_write(at[FO_PICKED] + pick * r->extras.picked_step, FO_STATS_DTYPE(r),
               (score - stats.max) - norm);
    }
    return total;
  }
  if (token.counted) {
    total.weight = token.weight;
    total.loss = (1 - r->smoothing) * token.weight * (norm - (target_score - stats.max));
    if (r->smooths)
      total.loss += fo_smoothing_share(r, stats.mass) * (stats.mass * norm - stats.moment);
    if (r->z_loss != 0) total.loss += r->z_loss * lse * lse;
  }
  if (r->has[FO_PICKED]) fo_write(at[FO_PICKED], r->dtype[FO_PICKED], total.loss);
  return total;
}

FO_RULE fo_token_map fo_make_map(const fo_rules* r, char* const* at, fo_token token,
                                 fo_token_stats stats) {
  fo_token_map map = {stats.max, 0, 0, 0, 0, 0, stats.excess, fo_inverse(1 + stats.excess)};
  if (stats.excess == INFINITY) map.inverse_sum = NAN;
  fo_real flat = 0;
  if (r->is_loss) {
    const fo_real upstream = token.upstream;
    map.first = -upstream * (1 - r->smoothing) * token.weight;
    if (r->smooths) map.share = upstream * fo_smoothing_share(r, stats.mass);
    flat = map.share * stats.mass;
    if (r->z_loss != 0) flat += upstream * 2 * r->z_loss * (stats.max + log1p(stats.excess));
  } else {
    bool only_lse = true;
    FO_ROLLED for (int64_t pick = 0; pick < r->extras.picks; ++pick) {
      const fo_real upstream = fo_upstream(r, at, FO_PICKED, pick);
      only_lse = only_lse && upstream == 0;
      if (pick == 0) {
        map.first = upstream;
      } else {
        flat -= upstream;
      }
    }
    flat += fo_upstream(r, at, FO_LSE, 0);
    map.slope = -fo_upstream(r, at, FO_ENTROPY, 0);
    if (map.slope != 0) flat -= map.slope * stats.moment;
    // As in logsumexp, an LSE over nothing but -inf has a zero gradient.
    if (stats.excess == -1 && only_lse && map.slope == 0) map.inverse_sum = 0;
  }
  map.flat = (flat - map.first) * map.inverse_sum;
  map.flat_without_first = flat * map.inverse_sum;
  map.slope *= map.inverse_sum;
  return map;
}

// Keeps a term of 0 from meeting an infinite distance. NaN still shows through the term.
FO_RULE fo_real fo_finite_distance(fo_real distance) { return fmax(distance, (fo_real)-1e4); }

// What a logit's gradient, before the scale, adds to the scale's.
FO_RULE fo_real fo_scale_term(fo_real gradient, fo_real logit) {
  return gradient == 0 || logit == -INFINITY ? 0 : gradient * logit;
}

// The whole gradient of a logit that indices name. `later` sums the upstream gradients of those
// after the first.
FO_RULE fo_real fo_picked_gradient(const fo_rules* r, char* const* at, fo_token token,
                                   const fo_token_map* map, int64_t index, fo_real logit,
                                   fo_real later, fo_real* slope) {
  const bool is_target = index == token.target;
  const fo_real distance = fo_score(r, token.scale, logit, slope) - map->max;
  const fo_real term = fo_exp(distance);
  fo_real gradient = later + term * ((is_target ? map->flat_without_first : map->flat) +
                                     map->slope * fo_finite_distance(distance));
  if (is_target) {
    const fo_real missed =
        distance == 0 ? map->excess * map->inverse_sum : 1 - term * map->inverse_sum;
    gradient += map->first * missed;
  }
  if (r->smooths) gradient -= map->share * fo_weight_of(r, at, index);
  return gradient * *slope * token.scale;
}

// Writes it over the one that knew nothing of the indices. Returns what they add to the scale's.
FO_RULE fo_real fo_write_picked_gradient(const fo_rules* r, char* const* at, fo_token token,
                                         const fo_token_map* map, int64_t index, fo_real logit,
                                         fo_real later) {
  fo_real slope;
  const fo_real gradient = fo_picked_gradient(r, at, token, map, index, logit, later, &slope);
  if (r->has[FO_GRADIENT]) {
    fo_write(at[FO_GRADIENT] + (index - r->first_class) * r->gradient_step, r->dtype[FO_GRADIENT],
             gradient);
  }
  return fo_scale_term((later + (index == token.target ? map->first : 0)) * slope, logit);
}

// The same for several indices, which the lanes share out. A class that is named twice is written
// by its first mention. The logits must still be there.
FO_RULE fo_real fo_write_picked_gradients(const fo_rules* r, char* const* at, fo_token token,
                                          const fo_token_map* map, int lane, int lanes) {
  fo_real scale_gradient = 0;
  FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
    const int64_t index = fo_index_at(r, at, pick);
    const int64_t place = fo_place_of(r, index);
    bool writes = place >= 0;
    fo_real later = 0;
    FO_ROLLED for (int64_t other = 0; writes && other < r->extras.picks; ++other) {
      if (fo_index_at(r, at, other) != index) continue;
      writes = other >= pick;
      if (other > 0) later += fo_upstream(r, at, FO_PICKED, other);
    }
    if (!writes) continue;
    scale_gradient +=
        fo_write_picked_gradient(r, at, token, map, index, fo_logit_at(r, at, place), later);
  }
  return scale_gradient;
}

FO_RULE void fo_write_scale_gradient(const fo_rules* r, char* const* at, fo_real gradient) {
  fo_write(r->extras.scale_gradient + (at[FO_STATS] - r->stats_origin), FO_STATS_DTYPE(r),
           gradient);
}

// With no token counted, the mean is NaN.
FO_RULE void fo_write_total(const fo_rules* r, double loss, double weight) {
  if (r->extras.divisor) fo_write(r->extras.divisor, FO_STATS_DTYPE(r), (fo_real)weight);
  fo_write(r->extras.total, r->dtype[FO_PICKED], (fo_real)(r->averages ? loss / weight : loss));
}
