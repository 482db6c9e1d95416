// One strip of a sum's terms: the scores' gradient of each slice operator.
#ifndef FUSEDOPS_CPU_OPS_SUMS_TERMS_H
#define FUSEDOPS_CPU_OPS_SUMS_TERMS_H

#include "core/sums/job.h"
#include "cpu/vector/blocks.h"

// The lanes lie along the job's line. The vectors follow each other along it, or down some rows.
typedef struct {
  const fo_sum_job* job;
  const block_steps* steps;  // of each operand
  char* at[FO_SUM_OPERANDS];
  block block;
} term_strip;

INLINE bool has(const term_strip* s, int operand) { return fo_has(&s->job->operands, operand); }

// An operand's vectors, in its own memory if they lie there as they are needed.
typedef struct {
  const char* first;
  int64_t step;
} source;

INLINE vec vector_of(source from, int k) { return load_whole(from.first + k * from.step); }

INLINE source read_operand(const term_strip* s, int operand, vec* room) {
  const block_steps* steps = &s->steps[operand];
  const block b = s->block;
  if (is_native(steps->lane_step, steps->dtype) && b.last_lanes == LANES)
    return (source){s->at[operand], steps->vector_step};
  const bool repeats = steps->vector_step == 0;
  read_any_block(s->at[operand], steps, repeats ? 1 : b.vectors, b.lanes,
                 repeats ? b.lanes : b.last_lanes, room);
  return (source){(const char*)room, repeats ? 0 : (int64_t)sizeof(vec)};
}

// The scores are rounded just as in forward, whose maxima they meet.
static void logsumexp_terms(const term_strip* s, vec* terms) {
  static const vec zero = {0};
  vec room[3][STRIP];
  const int vectors = s->block.vectors;
  source input = read_operand(s, FO_INPUT, room[0]);
  if (has(s, FO_SUM_SCALE)) {
    const source scales = read_operand(s, FO_SUM_SCALE, room[1]);
    EACH_VECTOR(k, vectors) terms[k] = vector_of(input, k) * vector_of(scales, k);
    input = (source){(const char*)terms, sizeof(vec)};
  }
  const vec scale = SPLAT(s->job->scale);
  const source tops = read_operand(s, FO_SUM_MAX, room[2]);
  const source bias =
      has(s, FO_SUM_BIAS) ? read_operand(s, FO_SUM_BIAS, room[1]) : (source){(const char*)&zero, 0};
  EACH_VECTOR(k, vectors)
  terms[k] = fused(vector_of(input, k), scale, vector_of(bias, k)) - vector_of(tops, k);
  exponentials(terms, vectors, SPLAT(0), terms);
  const source norms = read_operand(s, FO_SUM_NORM, room[0]);
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[1]);
  vec weight = {0};
  EACH_VECTOR(k, vectors) {
    const vec norm = vector_of(norms, k);
    if (k == 0 || (norms.step | upstream.step) != 0)
      weight = CHOOSE(norm == 0, norm, vector_of(upstream, k) / norm);
    terms[k] *= weight;
  }
}

static void softmax_terms(const term_strip* s, source norms, vec* restrict terms) {
  vec room[3][STRIP];
  const int vectors = s->block.vectors;
  const source results = read_operand(s, FO_INPUT, room[0]);
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[1]);
  if (!norms.first) norms = read_operand(s, FO_SUM_NORM, room[2]);
  if (s->job->kind == FO_SOFTMAX_TERMS) {
    EACH_VECTOR(k, vectors)
    terms[k] = vector_of(results, k) * (vector_of(upstream, k) - vector_of(norms, k));
    return;
  }
  const real near_one = (real)-0.25;
  vec top = SPLAT(near_one);
  EACH_VECTOR(k, vectors) terms[k] = vector_of(results, k);
  exponentials(terms, vectors, SPLAT(0), terms);
  EACH_VECTOR(k, vectors) {
    terms[k] = vector_of(upstream, k) - terms[k] * vector_of(norms, k);
    top = larger(vector_of(results, k), top);
  }
  if (largest_lane(top) == near_one) return;
  // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
  EACH_VECTOR(k, vectors) {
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
  const int vectors = s->block.vectors;
  const source upstream = read_operand(s, FO_SUM_UPSTREAM, room[0]);
  if (s->job->kind == FO_SOFTMAX_TERMS) {
    const source results = read_operand(s, FO_INPUT, room[1]);
    EACH_VECTOR(k, vectors) terms[k] = vector_of(upstream, k) * vector_of(results, k);
  } else {
    EACH_VECTOR(k, vectors) terms[k] = vector_of(upstream, k);
  }
}

// Those of masked elements and of lanes that don't exist become 0.
static void drop_absent(const term_strip* s, vec* restrict terms) {
  const int vectors = s->block.vectors;
  if (has(s, FO_SUM_MASK)) {
    vec room[STRIP];
    const source kept = read_operand(s, FO_SUM_MASK, room);
    EACH_VECTOR(k, vectors)
    terms[k] = CHOOSE(vector_of(kept, k) != 0, terms[k], SPLAT(0));
  }
  if (s->block.last_lanes == LANES) return;
  for (int k = s->block.lanes < LANES ? 0 : vectors - 1; k < vectors; ++k)
    terms[k] = filled(terms[k], s->block.last_lanes, 0);
}

// An entry of no weight has no gradient, even where the factor is infinite.
INLINE vec times(vec term, vec factor) { return CHOOSE(term == 0, term, term * factor); }

// By an operand, or else by the number. It may work in place.
static const vec* multiplied(const term_strip* s, const vec* terms, int operand, real number,
                             vec* products) {
  if (!has(s, operand) && number == 1) return terms;
  vec room[STRIP];
  const int vectors = s->block.vectors;
  room[0] = SPLAT(number);
  const source factors =
      has(s, operand) ? read_operand(s, operand, room) : (source){(const char*)room, 0};
  EACH_VECTOR(k, vectors) products[k] = times(terms[k], vector_of(factors, k));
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
    write_block(s->at[FO_OUTPUT], &s->steps[FO_OUTPUT], s->block,
                multiplied(s, terms, FO_SUM_SCALE, (real)s->job->scale, scaled));
  multiplied(s, terms, FO_SUM_FACTOR, 1, terms);
}

#endif
