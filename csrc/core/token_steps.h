// What is read and written once a token, around the arithmetic of core/token_rules.h. Like that
// header, it serves C and CUDA alike and has no include guard. Whoever includes it has
// core/token_job.h, and defines:
//
//   fo_real, FO_RULE, fo_exp, fo_inverse, fo_product   as for the rules, on numbers
//   fo_read, fo_write   (address, dtype) to and from a fo_real; fo_read_index gives an int64_t
//   FO_STATS_DTYPE(r)
//   FO_ROLLED           keeps a loop from being unrolled, where that would cost registers
//
// `at` holds each operand's address for one token.

typedef struct {
  int64_t first_class, classes, width, ignore_index;
  int64_t class_step, gradient_step, stats_step;
  fo_token_extras extras;
  const char* stats_origin;
  fo_real scale, softcap, inverse_softcap, smoothing, z_loss;
  fo_real highest;
  int dtype[FO_TOKEN_OPERANDS];
  bool has[FO_TOKEN_OPERANDS];
  bool is_loss, averages, entropy, smooths, stops_halfway, finishes, differentiates;
} fo_rules;

typedef bool fo_truth;
#define FO_ALL(number) ((fo_real)(number))
#define FO_SELECT(truth, a, b) ((truth) ? (a) : (b))
#define fo_log1p log1p
#define fo_larger fmax
#define fo_smaller fmin
#define fo_fma fma
#define fo_multiply_add(a, b, c) ((a) * (b) + (c))
#include "core/token_rules.h"

static inline fo_rules fo_make_rules(const fo_token_job* job) {
  const fo_token_options* options = &job->options;
  const fo_operands* operands = &job->operands;
  const fo_dim* axis = &operands->layout.reduced[0];
  fo_rules r;
  r.first_class = options->first_class;
  r.classes = options->classes;
  r.width = axis->size;
  r.ignore_index = options->ignore_index;
  r.class_step = axis->stride[FO_LOGITS];
  r.gradient_step = axis->stride[FO_GRADIENT];
  r.stats_step = job->stats_step;
  r.extras = job->extras;
  r.stats_origin = operands->data[FO_TOKEN_STATS];
  r.scale = (fo_real)job->scale;
  r.softcap = (fo_real)options->softcap;
  r.inverse_softcap = (fo_real)(options->softcap != 0 ? 1 / options->softcap : 0);
  r.smoothing = (fo_real)options->smoothing;
  r.z_loss = (fo_real)options->z_loss;
  r.highest = (fo_real)(sizeof(fo_real) == sizeof(double) ? DBL_MAX : FLT_MAX);
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    r.dtype[operand] = (int)operands->dtype[operand];
    r.has[operand] = fo_has(operands, operand);
  }
  const fo_form_traits form = fo_traits_of(options->form);
  r.is_loss = form.is_loss;
  r.averages = form.averages;
  r.entropy = form.has_entropy;
  r.smooths = options->smoothing != 0;
  r.stops_halfway = job->pass.writes_partial;
  r.finishes = job->pass.merges;
  r.differentiates = job->pass.differentiates;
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
  if (r->has[FO_TOKEN_SCALE]) token.scale = fo_read(at[FO_TOKEN_SCALE], r->dtype[FO_TOKEN_SCALE]);
  if (!r->is_loss) return token;
  if (r->differentiates) {
    const fo_real divisor = r->extras.divisor ? fo_read(r->extras.divisor, FO_STATS_DTYPE(r)) : 1;
    token.upstream = fo_upstream(r, at, FO_PICKED, 0) / divisor;
  }
  token.counted = token.target != r->ignore_index;
  if (fo_is_class(r, token.target)) token.weight = fo_weight_of(r, at, token.target);
  return token;
}

FO_RULE fo_real fo_score(const fo_rules* r, fo_real scale, fo_real logit, fo_real* slope) {
  if (r->softcap != 0)
    return fo_capped_score(r, logit, tanh(fo_cap_argument(r, scale, logit)), slope);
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
  char* const fields = at[FO_TOKEN_STATS];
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

FO_RULE fo_token_state fo_read_state(const char* fields, int64_t step) {
  const fo_token_state state = {fo_read(fields + FO_PARTIAL_MAX * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_SUM * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_MOMENT * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_MASS * step, FO_STATS_DTYPE(r))};
  return state;
}

// What fo_write_partial left, with the first index's score.
FO_RULE fo_token_state fo_read_partial(const fo_rules* r, char* const* at, fo_real* target_score) {
  *target_score =
      fo_read(at[FO_TOKEN_STATS] + FO_PARTIAL_FIELDS * r->stats_step, FO_STATS_DTYPE(r));
  return fo_read_state(at[FO_TOKEN_STATS], r->stats_step);
}

FO_RULE fo_token_state fo_merge_partials(const fo_rules* r, char* const* at, fo_token token,
                                         fo_real* target_score) {
  if (r->extras.picks > 0) *target_score = fo_picked_score(r, at, token, 0);
  fo_token_state merged = {-r->highest, 0, 0, 0};
  const int64_t step = r->extras.field_step;
  FO_ROLLED for (int64_t range = 0; range < r->width; ++range) {
    const fo_token_state part = fo_read_state(at[FO_LOGITS] + range * r->class_step, step);
    merged = fo_merge_states(merged, part, r->entropy);
  }
  return merged;
}

FO_RULE void fo_write_stats(const fo_rules* r, char* const* at, fo_token_stats stats) {
  fo_write(at[FO_TOKEN_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r), stats.max);
  fo_write(at[FO_TOKEN_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r), stats.excess);
  if (r->entropy || r->smooths) {
    fo_write(at[FO_TOKEN_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r),
             r->entropy ? stats.moment : stats.mass);
  }
}

FO_RULE fo_token_stats fo_read_stats(const fo_rules* r, char* const* at) {
  fo_token_stats stats = {
      fo_read(at[FO_TOKEN_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r)),
      fo_read(at[FO_TOKEN_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r)), 0, 0};
  if (r->entropy || r->smooths) {
    stats.moment = stats.mass =
        fo_read(at[FO_TOKEN_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r));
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
  const fo_token_logs logs = fo_take_logs(stats);
  if (lane == 0 && r->has[FO_TOKEN_STATS]) fo_write_stats(r, at, stats);
  if (!r->is_loss) {
    if (lane == 0) fo_write(at[FO_LSE], FO_STATS_DTYPE(r), logs.lse);
    if (lane == 0 && r->entropy)
      fo_write(at[FO_ENTROPY], FO_STATS_DTYPE(r), fo_entropy(stats, logs));
    FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
      const fo_real score = pick == 0 ? target_score : fo_picked_score(r, at, token, pick);
      fo_write(at[FO_PICKED] + pick * r->extras.picked_step, FO_STATS_DTYPE(r),
               fo_logprob(stats, logs, score));
    }
    return total;
  }
  if (token.counted) {
    total.weight = token.weight;
    total.loss = fo_loss(r, token, stats, logs, target_score);
  }
  if (r->has[FO_PICKED]) fo_write(at[FO_PICKED], r->dtype[FO_PICKED], total.loss);
  return total;
}

FO_RULE fo_token_map fo_make_map(const fo_rules* r, char* const* at, fo_token token,
                                 fo_token_stats stats) {
  fo_token_map map = fo_open_map(stats);
  if (r->is_loss) {
    fo_map_loss(r, token, stats, &map);
  } else {
    bool no_picks = true;
    FO_ROLLED for (int64_t pick = 0; pick < r->extras.picks; ++pick) {
      const fo_real upstream = fo_upstream(r, at, FO_PICKED, pick);
      no_picks = no_picks && upstream == 0;
      fo_map_logprob(pick, upstream, &map);
    }
    const fo_real lse_upstream = fo_upstream(r, at, FO_LSE, 0);
    fo_map_lse_and_entropy(stats, lse_upstream, fo_upstream(r, at, FO_ENTROPY, 0), no_picks, &map);
  }
  fo_close_map(&map);
  return map;
}

// The whole gradient of a logit that indices name. `later` sums the upstream gradients of those
// after the first.
FO_RULE fo_real fo_picked_gradient(const fo_rules* r, char* const* at, fo_token token,
                                   const fo_token_map* map, int64_t index, fo_real logit,
                                   fo_real later, fo_real* slope) {
  const fo_real score = fo_score(r, token.scale, logit, slope);
  fo_real gradient = fo_named_gradient(map, score, index == token.target, later);
  if (r->smooths) gradient = fo_smoothed(map, gradient, fo_weight_of(r, at, index));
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
  fo_write(r->extras.scale_gradient + (at[FO_TOKEN_STATS] - r->stats_origin), FO_STATS_DTYPE(r),
           gradient);
}

// With no token counted, the mean is NaN.
FO_RULE void fo_write_total(const fo_rules* r, double loss, double weight) {
  if (r->extras.divisor) fo_write(r->extras.divisor, FO_STATS_DTYPE(r), (fo_real)weight);
  fo_write(r->extras.total, r->dtype[FO_PICKED], (fo_real)(r->averages ? loss / weight : loss));
}
