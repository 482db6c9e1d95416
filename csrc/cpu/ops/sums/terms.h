// One strip of a sum's terms: the scores' gradient of each slice operator.
#ifndef FUSEDOPS_CPU_OPS_SUMS_TERMS_H
#define FUSEDOPS_CPU_OPS_SUMS_TERMS_H

#include "core/sums/job.h"

#define OPERANDS FO_SUM_OPERANDS
#include "cpu/vector/sums.h"

INLINE bool has(const walk* w, int operand) { return fo_has(w->operands, operand); }

INLINE bool is_same_throughout(const walk* w, int operand) { return w->vector_step[operand] == 0; }

// As read_strip, but quick for an operand that is broadcast. Lanes that don't exist hold anything.
static void read_operand(const walk* w, const strip* s, int operand, vec* values) {
  const char* from = address(w->operands, &s->start, operand);
  const int64_t step = w->vector_step[operand];
  const int64_t lane_step = w->lane_step[operand];
  const int dtype = (int)w->operands->dtype[operand];
  if (lane_step != 0 && step != 0) {
    read_strip(w, s, operand, values);
  } else if (step == 0) {
    const vec same = lane_step == 0 ? SPLAT(read_converted(from, 0, dtype, 1)[0])
                                    : read_vector(from, lane_step, dtype, s->lanes);
    for (int k = 0; k < s->vectors; ++k) values[k] = same;
  } else {
    real items[STRIP + LANES];
    for (int k = 0; k < s->vectors; k += LANES) {
      const vec some =
          read_vector(from + k * step, step, dtype, (int)fo_min(s->vectors - k, LANES));
      memcpy(&items[k], &some, sizeof some);
    }
    for (int k = 0; k < s->vectors; ++k) values[k] = SPLAT(items[k]);
  }
}

// The scores are rounded just as in forward, whose maxima they meet.
static void logsumexp_terms(const walk* w, const strip* s, real scale, vec* terms) {
  vec other[STRIP];
  vec norms[STRIP];
  read_operand(w, s, FO_INPUT, terms);
  if (has(w, FO_SUM_SCALE)) {
    read_operand(w, s, FO_SUM_SCALE, other);
    for (int k = 0; k < s->vectors; ++k) terms[k] *= other[k];
  }
  if (has(w, FO_SUM_BIAS)) {
    read_operand(w, s, FO_SUM_BIAS, other);
    for (int k = 0; k < s->vectors; ++k) terms[k] = fused(terms[k], SPLAT(scale), other[k]);
  } else if (scale != 1) {
    for (int k = 0; k < s->vectors; ++k) terms[k] *= scale;
  }
  read_operand(w, s, FO_SUM_MAX, other);
  for (int k = 0; k < s->vectors; ++k) terms[k] = exponential(terms[k] - other[k]);
  read_operand(w, s, FO_SUM_NORM, norms);
  read_operand(w, s, FO_SUM_UPSTREAM, other);
  const bool is_one_slice =
      is_same_throughout(w, FO_SUM_NORM) && is_same_throughout(w, FO_SUM_UPSTREAM);
  vec weight = {0};
  for (int k = 0; k < s->vectors; ++k) {
    if (k == 0 || !is_one_slice) weight = CHOOSE(norms[k] == 0, norms[k], other[k] / norms[k]);
    terms[k] *= weight;
  }
}

static void softmax_terms(const walk* w, const strip* s, bool is_log, vec* terms) {
  vec results[STRIP];
  vec norms[STRIP];
  read_operand(w, s, FO_INPUT, results);
  read_operand(w, s, FO_SUM_UPSTREAM, terms);
  read_operand(w, s, FO_SUM_NORM, norms);
  for (int k = 0; !is_log && k < s->vectors; ++k) terms[k] = results[k] * (terms[k] - norms[k]);
  for (int k = 0; is_log && k < s->vectors; ++k) {
    // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
    vec power;
    const vec excess = split_exponential(results[k], &power);
    terms[k] = CHOOSE(results[k] > (real)-0.25, (terms[k] - norms[k]) - excess * norms[k],
                      terms[k] - exponential(results[k]) * norms[k]);
  }
}

// Those of masked elements are 0.
static void make_terms(const fo_sum_job* job, const walk* w, const strip* s, vec* terms) {
  if (job->kind == FO_LOGSUMEXP_TERMS) {
    logsumexp_terms(w, s, (real)job->scale, terms);
  } else if (job->kind == FO_UPSTREAM_TERMS) {
    read_operand(w, s, FO_SUM_UPSTREAM, terms);
  } else {
    softmax_terms(w, s, job->kind == FO_LOG_SOFTMAX_TERMS, terms);
  }
  if (!has(w, FO_SUM_MASK)) return;
  vec kept[STRIP];
  read_operand(w, s, FO_SUM_MASK, kept);
  for (int k = 0; k < s->vectors; ++k) terms[k] = CHOOSE(kept[k] != 0, terms[k], SPLAT(0));
}

// An entry of no weight has no gradient, even where the factor is infinite.
INLINE vec times(vec term, vec factor) { return CHOOSE(term == 0, term, term * factor); }

#endif
