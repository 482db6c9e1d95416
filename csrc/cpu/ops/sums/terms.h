// One strip of a sum's terms: the scores' gradient of each slice operator.
#ifndef FUSEDOPS_CPU_OPS_SUMS_TERMS_H
#define FUSEDOPS_CPU_OPS_SUMS_TERMS_H

#include "core/integers.h"
#include "core/sums/job.h"
#include "cpu/vector/access.h"
#include "plan/tuning.h"

// The lanes lie along the job's line. The vectors follow each other along it, or down some rows.
typedef struct {
  const fo_sum_job* job;
  const int64_t *lane_step, *vector_step;  // of each operand
  char* at[FO_SUM_OPERANDS];
  int vectors;
  int lanes, last_lanes;  // that exist in each vector, and in the last
} term_strip;

INLINE bool has(const term_strip* s, int operand) { return fo_has(&s->job->operands, operand); }

INLINE int lanes_of(const term_strip* s, int vector) {
  return vector + 1 < s->vectors ? s->lanes : s->last_lanes;
}

// An operand's vectors, in its own memory if they lie there as they are needed.
typedef struct {
  const char* first;
  int64_t step;
} source;

INLINE vec vector_of(source from, int k) { return load_whole(from.first + k * from.step); }

static void convert_operand(const term_strip* s, int operand, int count, vec* room) {
  const char* from = s->at[operand];
  const int64_t lane_step = s->lane_step[operand];
  const int64_t step = s->vector_step[operand];
  const int dtype = (int)s->job->operands.dtype[operand];
  if (lane_step == 0 && dtype == REAL_DTYPE) {
    for (int k = 0; k < count; ++k) {
      real item;
      memcpy(&item, from + k * step, sizeof item);
      room[k] = SPLAT(item);
    }
  } else if (lane_step == 0) {
    for (int k = 0; k < count; ++k)
      room[k] = SPLAT(read_converted(from + k * step, 0, dtype, 1)[0]);
  } else {
    for (int k = 0; k < count; ++k)
      room[k] = read_vector(from + k * step, lane_step, dtype, lanes_of(s, k));
  }
}

// Lanes that don't exist hold anything.
INLINE source read_operand(const term_strip* s, int operand, vec* room) {
  const int64_t step = s->vector_step[operand];
  if (is_native(s->lane_step[operand], (int)s->job->operands.dtype[operand]) &&
      s->last_lanes == LANES)
    return (source){s->at[operand], step};
  convert_operand(s, operand, step == 0 ? 1 : s->vectors, room);
  return (source){(const char*)room, step == 0 ? 0 : (int64_t)sizeof(vec)};
}

static void write_output(const term_strip* s, const vec* values) {
  char* to = s->at[FO_OUTPUT];
  const int64_t lane_step = s->lane_step[FO_OUTPUT];
  const int64_t step = s->vector_step[FO_OUTPUT];
  const int dtype = (int)s->job->operands.dtype[FO_OUTPUT];
  const int vectors = s->vectors;
  if (is_native(lane_step, dtype) && s->last_lanes == LANES) {
    for (int k = 0; k < vectors; ++k) memcpy(to + k * step, &values[k], sizeof(vec));
    return;
  }
  for (int k = 0; k < vectors; ++k)
    write_vector(to + k * step, lane_step, dtype, lanes_of(s, k), values[k]);
}

// The scores are rounded just as in forward, whose maxima they meet.
static void logsumexp_terms(const term_strip* s, vec* terms) {
  static const vec zero = {0};
  vec room[3][STRIP];
  const int vectors = s->vectors;
  source input = read_operand(s, FO_INPUT, room[0]);
  if (has(s, FO_SUM_SCALE)) {
    const source scales = read_operand(s, FO_SUM_SCALE, room[1]);
    for (int k = 0; k < vectors; ++k) terms[k] = vector_of(input, k) * vector_of(scales, k);
    input = (source){(const char*)terms, sizeof(vec)};
  }
  const vec scale = SPLAT(s->job->scale);
  const source tops = read_operand(s, FO_SUM_MAX, room[2]);
  const source bias =
      has(s, FO_SUM_BIAS) ? read_operand(s, FO_SUM_BIAS, room[1]) : (source){(const char*)&zero, 0};
  for (int k = 0; k < vectors; ++k)
    terms[k] = fused(vector_of(input, k), scale, vector_of(bias, k)) - vector_of(tops, k);
  for (int k = 0; k < vectors; ++k) terms[k] = exponential(terms[k]);
  const source norms = read_operand(s, FO_SUM_NORM, room[0]);
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[1]);
  vec weight = {0};
  for (int k = 0; k < vectors; ++k) {
    const vec norm = vector_of(norms, k);
    if (k == 0 || (norms.step | upstream.step) != 0)
      weight = CHOOSE(norm == 0, norm, vector_of(upstream, k) / norm);
    terms[k] *= weight;
  }
}

static void softmax_terms(const term_strip* s, source norms, vec* restrict terms) {
  vec room[3][STRIP];
  const int vectors = s->vectors;
  const source results = read_operand(s, FO_INPUT, room[0]);
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[1]);
  if (!norms.first) norms = read_operand(s, FO_SUM_NORM, room[2]);
  if (s->job->kind == FO_SOFTMAX_TERMS) {
    for (int k = 0; k < vectors; ++k)
      terms[k] = vector_of(results, k) * (vector_of(upstream, k) - vector_of(norms, k));
    return;
  }
  const real near_one = (real)-0.25;
  vec top = SPLAT(near_one);
  for (int k = 0; k < vectors; ++k) terms[k] = exponential(vector_of(results, k));
  for (int k = 0; k < vectors; ++k) {
    terms[k] = vector_of(upstream, k) - terms[k] * vector_of(norms, k);
    top = larger(vector_of(results, k), top);
  }
  if (largest_lane(top) == near_one) return;
  // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
  for (int k = 0; k < vectors; ++k) {
    vec power;
    const vec result = vector_of(results, k);
    const vec norm = vector_of(norms, k);
    const vec lacking = split_exponential(result, &power) * norm;
    terms[k] = CHOOSE(result > near_one, (vector_of(upstream, k) - norm) - lacking, terms[k]);
  }
}

// What a softmax's norms are the sums of.
static void upstream_terms(const term_strip* s, vec* restrict terms) {
  vec room[2][STRIP];
  const int vectors = s->vectors;
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[0]);
  if (s->job->kind == FO_SOFTMAX_TERMS) {
    const source results = read_operand(s, FO_INPUT, room[1]);
    for (int k = 0; k < vectors; ++k) terms[k] = vector_of(upstream, k) * vector_of(results, k);
  } else {
    for (int k = 0; k < vectors; ++k) terms[k] = vector_of(upstream, k);
  }
}

// Those of masked elements and of lanes that don't exist become 0.
static void drop_absent(const term_strip* s, vec* restrict terms) {
  const int vectors = s->vectors;
  if (has(s, FO_SUM_MASK)) {
    vec room[STRIP];
    const source kept = read_operand(s, FO_SUM_MASK, room);
    for (int k = 0; k < vectors; ++k)
      terms[k] = CHOOSE(vector_of(kept, k) != 0, terms[k], SPLAT(0));
  }
  if (s->last_lanes == LANES) return;
  for (int k = s->lanes < LANES ? 0 : vectors - 1; k < vectors; ++k)
    terms[k] = filled(terms[k], s->last_lanes, 0);
}

// An entry of no weight has no gradient, even where the factor is infinite.
INLINE vec times(vec term, vec factor) { return CHOOSE(term == 0, term, term * factor); }

// By an operand, or else by the number. It may work in place.
static const vec* multiplied(const term_strip* s, const vec* terms, int operand, real number,
                             vec* products) {
  if (!has(s, operand) && number == 1) return terms;
  vec room[STRIP];
  const int vectors = s->vectors;
  room[0] = SPLAT(number);
  const source factors =
      has(s, operand) ? read_operand(s, operand, room) : (source){(const char*)room, 0};
  for (int k = 0; k < vectors; ++k) products[k] = times(terms[k], vector_of(factors, k));
  return products;
}

// Also writes the output. `norms` are those that a softmax has found on the way, if any.
static void make_terms(const term_strip* s, source norms, vec* terms) {
  if (s->job->kind == FO_LOGSUMEXP_TERMS) {
    logsumexp_terms(s, terms);
  } else if (s->job->kind == FO_UPSTREAM_TERMS) {
    upstream_terms(s, terms);
  } else {
    softmax_terms(s, norms, terms);
  }
  drop_absent(s, terms);
  vec scaled[STRIP];
  if (has(s, FO_OUTPUT))
    write_output(s, multiplied(s, terms, FO_SUM_SCALE, (real)s->job->scale, scaled));
  multiplied(s, terms, FO_SUM_FACTOR, 1, terms);
}

#endif
