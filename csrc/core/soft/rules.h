// All the arithmetic against soft targets, for C and CUDA alike. It has no include guard, and asks
// of whoever includes it what core/token_rules.h does, and also:
//
//   fo_number                 one lane of a fo_real
//   FO_UNROLLED               stands before a loop
//   fo_abs_of, fo_tanh
//   fo_exp_at_rate(r, x)      exp(x * r->rate)
//   fo_rough_log1p            which need only be accurate beside 1
//
// With s the student's probabilities and t the teacher's, a class's gap is log(t) - log(s). Each
// divergence is a sum of terms that are never negative, and that come from a series where the gap
// is small. So nothing cancels, however close the two are.

typedef struct {
  fo_number scale, softcap, inverse_softcap;
  bool applies;
} fo_soft_transform;

typedef struct {
  fo_soft_transform student, teacher;
  // Of the temperature. It multiplies differences, which are exact between close scores.
  fo_number rate, binary_rate;
  fo_number beta, one_less_beta;
  fo_number smoothing, one_less_smoothing, z_loss;
  fo_number classes;
  bool reverses, averages;
} fo_soft_rules;

static inline fo_soft_transform fo_make_transform(double scale, double softcap, bool has_own) {
  const fo_soft_transform transform = {(fo_number)scale, (fo_number)softcap,
                                       (fo_number)(softcap != 0 ? 1 / softcap : 0),
                                       scale != 1 || softcap != 0 || has_own};
  return transform;
}

static inline fo_soft_rules fo_make_soft_rules(const fo_soft_job* job) {
  const fo_soft_options* o = &job->options;
  const fo_soft_rules rules = {
      fo_make_transform(o->scale, o->softcap, fo_has(&job->operands, FO_SOFT_SCALE)),
      fo_make_transform(o->teacher_scale, o->teacher_softcap, false),
      (fo_number)(1 / o->temperature),
      (fo_number)(1.4426950408889634 / o->temperature),
      (fo_number)o->beta,
      (fo_number)(1 - o->beta),
      (fo_number)o->smoothing,
      (fo_number)(1 - o->smoothing),
      (fo_number)o->z_loss,
      (fo_number)job->operands.layout.reduced[0].size,
      o->beta == 1,
      fo_traits_of(o->form).averages};
  return rules;
}

FO_RULE fo_real fo_soft_scaled(fo_real scale, fo_real logit) {
  return FO_SELECT(logit == -INFINITY, logit, fo_product(logit, scale));
}

FO_RULE fo_real fo_soft_capped(const fo_soft_transform* by, fo_real scale, fo_real logit) {
  const fo_real squashed = fo_tanh(fo_product(logit, scale) * by->inverse_softcap);
  return FO_SELECT(logit == -INFINITY, logit, fo_product(FO_ALL(by->softcap), squashed));
}

// A score's derivative by its scaled logit.
FO_RULE fo_real fo_soft_slope(const fo_soft_transform* by, fo_real score) {
  const fo_real squashed = score * by->inverse_softcap;
  const fo_real slope = fo_larger(fo_fma(-squashed, squashed, FO_ALL(1)), FO_ALL(0));
  return FO_SELECT(score == -INFINITY, FO_ALL(0), slope);
}

// 0 where the first is, even if the second is infinite.
FO_RULE fo_real fo_weighted(fo_real weight, fo_real value) {
  return FO_SELECT(weight == 0, weight, weight * value);
}

#define FO_SMALL_GAP ((fo_number)0.5)
#define FO_SMALL_EXCESS ((fo_number)0.25)

// (exp(x) - 1 - x) / x, for a small gap.
FO_RULE fo_real fo_bend_of_exp(fo_real x) {
  const double factorials[] = {2,         6,          24,          120,         720,
                               5040,      40320,      362880,      3628800,     39916800,
                               4790016e2, 62270208e2, 871782912e2, 1307674368e3};
  enum { TERMS = sizeof(fo_number) == 4 ? 6 : 14 };
  fo_real sum = FO_ALL(1 / factorials[TERMS - 1]);
  FO_UNROLLED for (int k = TERMS - 2; k >= 0; --k) sum =
      fo_multiply_add(sum, x, FO_ALL(1 / factorials[k]));
  return sum * x;
}

// ((1 + x) log(1 + x) - x) / x, for a small excess.
FO_RULE fo_real fo_bend_of_log(fo_real x) {
  enum { TERMS = sizeof(fo_number) == 4 ? 8 : 24 };
  fo_real sum = FO_ALL(1.0 / TERMS / (TERMS + 1));
  FO_UNROLLED for (int k = TERMS - 1; k >= 1; --k) sum =
      fo_multiply_add(sum, -x, FO_ALL(1.0 / k / (k + 1)));
  return sum * x;
}

// A class's part of KL(a || b), plus b - a, which sums to 0. `pulled` is a * gap.
FO_RULE fo_real fo_divergence_term(fo_real a, fo_real b, fo_real gap, fo_real pulled) {
  return FO_SELECT(fo_abs_of(gap) < FO_SMALL_GAP, pulled * fo_bend_of_exp(gap), (b - a) - pulled);
}

// Each model's largest score, and the sum of its other classes' terms. `gap` is the log of the
// teacher's whole sum over the student's. `pull` is the sum that each class's gradient needs: of
// the targets, or the student's divergence from the teacher or the mixture.
typedef struct {
  fo_real max, rest, pull;
  fo_real teacher_max, teacher_rest, gap;
} fo_soft_stats;

// A softmax is NaN throughout if its largest score is infinite.
FO_RULE fo_real fo_defined_rest(fo_real max, fo_real rest) {
  return FO_SELECT(fo_abs_of(max) < INFINITY, rest, FO_ALL(NAN));
}

FO_RULE fo_real fo_gap_of_sums(fo_real rest, fo_real teacher_rest) {
  const fo_real size =
      fo_log1p(fo_abs_of(teacher_rest - rest) / (1 + fo_smaller(rest, teacher_rest)));
  return FO_SELECT(teacher_rest < rest, -size, size);
}

typedef struct {
  fo_real max, inverse_sum, log_sum, pull;
  fo_real teacher_max, teacher_inverse_sum, shift, gap;
  fo_real total;  // of the scores' gradients
} fo_soft_map;

FO_RULE fo_soft_map fo_make_soft_map(const fo_soft_rules* r, fo_soft_stats stats) {
  const fo_real log_sum = fo_log1p(stats.rest);
  const fo_real total = fo_weighted(FO_ALL(2 * r->z_loss), stats.max + log_sum);
  const fo_soft_map map = {stats.max,
                           1 / (1 + stats.rest),
                           log_sum,
                           stats.pull + total,
                           stats.teacher_max,
                           1 / (1 + stats.teacher_rest),
                           stats.teacher_max - stats.max,
                           stats.gap,
                           total};
  return map;
}

// Whether one class outweighs the rest. Its gradient is then what the others leave of the total,
// and never a difference of two numbers near 1.
FO_RULE fo_truth fo_has_leader(const fo_soft_map* map) { return map->inverse_sum > (fo_number)0.5; }

FO_RULE fo_real fo_student_probability(const fo_soft_rules* r, const fo_soft_map* map,
                                       fo_real score) {
  return fo_exp_at_rate(r, score - map->max) * map->inverse_sum;
}

typedef struct {
  fo_real s, t, gap;
} fo_soft_pair;

FO_RULE fo_soft_pair fo_pair_of(const fo_soft_rules* r, const fo_soft_map* map, fo_real score,
                                fo_real teacher_score) {
  const fo_soft_pair pair = {
      fo_student_probability(r, map, score),
      fo_exp_at_rate(r, teacher_score - map->teacher_max) * map->teacher_inverse_sum,
      fo_multiply_add((teacher_score - score) - map->shift, FO_ALL(r->rate), -map->gap)};
  return pair;
}

// A class's parts of the sums `pull` and `other`, and its score's gradient, which needs the first.
typedef struct {
  fo_real pull, other, gradient;
} fo_soft_class;

FO_RULE fo_real fo_smoothed_target(const fo_soft_rules* r, fo_real share, fo_real probability) {
  return fo_multiply_add(probability, FO_ALL(r->one_less_smoothing), share);
}

FO_RULE fo_soft_class fo_entropy_class(const fo_soft_rules* r, const fo_soft_map* map,
                                       fo_real score, fo_real target) {
  const fo_soft_class own = {
      target, fo_weighted(target, map->max - score),
      fo_multiply_add(fo_student_probability(r, map, score), map->pull, -target)};
  return own;
}

// The loss's derivative by a class's target.
FO_RULE fo_real fo_surprisal(const fo_soft_map* map, fo_real score, fo_real target) {
  const fo_real surprisal = (map->max - score) + map->log_sum;
  return FO_SELECT(score == -INFINITY, FO_SELECT(target == 0, target, surprisal), surprisal);
}

// KL(t || s), whose gradient alone needs no sum. In either KL `other` is t - s, from the gap where
// that is small. So its sum is what the softmaxes' roundings have added to every gap.
FO_RULE fo_soft_class fo_forward_class(fo_soft_pair p) {
  const fo_real pulled = fo_weighted(p.t, -p.gap);
  const fo_real term = fo_divergence_term(p.t, p.s, -p.gap, pulled);
  const fo_real gradient = FO_SELECT(fo_abs_of(p.gap) < FO_SMALL_GAP, term + pulled, p.s - p.t);
  const fo_soft_class own = {term, -gradient, gradient};
  return own;
}

FO_RULE fo_soft_class fo_reverse_class(const fo_soft_map* map, fo_soft_pair p) {
  const fo_real pulled = fo_weighted(p.s, p.gap);
  const fo_real term = fo_divergence_term(p.s, p.t, p.gap, pulled);
  const fo_soft_class own = {term,
                             FO_SELECT(fo_abs_of(p.gap) < FO_SMALL_GAP, term + pulled, p.t - p.s),
                             fo_weighted(p.s, -p.gap - map->pull)};
  return own;
}

// a log(a / mixture), and in `term` that plus mixture - a. `excess` is a / mixture - 1.
FO_RULE fo_real fo_against_mixture(fo_real a, fo_real mixture, fo_real excess, fo_real log_ratio,
                                   fo_real* term) {
  const fo_real difference = mixture * excess;
  const fo_real small = difference * fo_bend_of_log(excess);
  const fo_real large = fo_weighted(a, log_ratio);
  const fo_truth is_small = fo_abs_of(excess) < FO_SMALL_EXCESS;
  *term = FO_SELECT(is_small, small, large - difference);
  return FO_SELECT(is_small, small + difference, large);
}

// Only the likelier of the two needs a log. The other's is a gap below it.
FO_RULE fo_soft_class fo_mixed_class(const fo_soft_rules* r, const fo_soft_map* map,
                                     fo_soft_pair p) {
  const fo_real least = FO_ALL(sizeof(fo_number) == 4 ? FLT_MIN : DBL_MIN);
  const fo_real mixture =
      fo_larger(fo_multiply_add(p.t, FO_ALL(r->beta), p.s * r->one_less_beta), least);
  const fo_real pulled = p.s * p.gap;
  const fo_real difference =
      FO_SELECT(fo_abs_of(p.gap) < FO_SMALL_GAP,
                fo_multiply_add(pulled, fo_bend_of_exp(p.gap), pulled), p.t - p.s);
  const fo_real relative = difference * fo_inverse(mixture);
  const fo_real of_s = relative * -r->beta, of_t = relative * r->one_less_beta;
  const fo_real top = fo_rough_log1p(fo_larger(of_s, of_t));
  fo_soft_class own;
  const fo_real pushed =
      fo_against_mixture(p.s, mixture, of_s, top - fo_larger(p.gap, FO_ALL(0)), &own.pull);
  fo_against_mixture(p.t, mixture, of_t, top - fo_larger(-p.gap, FO_ALL(0)), &own.other);
  own.gradient = fo_multiply_add(-p.s, map->pull, pushed) * r->one_less_beta;
  return own;
}

FO_RULE fo_real fo_entropy_loss(const fo_soft_rules* r, const fo_soft_map* map, fo_real pull,
                                fo_real other) {
  const fo_real lse = map->max + map->log_sum;
  return fo_multiply_add(pull, map->log_sum, other) + fo_weighted(FO_ALL(r->z_loss), lse * lse);
}

FO_RULE fo_real fo_mixed_loss(const fo_soft_rules* r, fo_real pull, fo_real other) {
  return fo_multiply_add(other, FO_ALL(r->beta), pull * r->one_less_beta);
}

// What the details sum over the student's classes, and then the details themselves.
typedef struct {
  fo_real entropy, squares, total;
} fo_soft_details;

FO_RULE fo_soft_details fo_describe_class(const fo_soft_rules* r, const fo_soft_map* map,
                                          fo_real score) {
  const fo_real s = fo_student_probability(r, map, score);
  const fo_soft_details own = {fo_weighted(s, map->max - score), s * s, score};
  return own;
}

FO_RULE fo_soft_details fo_finish_details(const fo_soft_rules* r, const fo_soft_map* map,
                                          fo_soft_details sums) {
  const fo_soft_details details = {fo_multiply_add(sums.entropy, FO_ALL(r->rate), map->log_sum),
                                   -fo_log1p(1 / sums.squares - 1),
                                   sums.total / r->classes * r->rate};
  return details;
}

// Joins a job's sums to those of the jobs before it, and gives the total so far.
FO_RULE double fo_carry_total(const fo_soft_rules* r, double* carried, double loss, double* count) {
  if (carried) loss = carried[0] += loss, *count = carried[1] += *count;
  return r->averages ? loss / *count : loss;
}
