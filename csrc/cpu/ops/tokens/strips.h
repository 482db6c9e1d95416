// The way through a strip of logits.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_STRIPS_H
#define FUSEDOPS_CPU_OPS_TOKENS_STRIPS_H

#include "cpu/ops/tokens/rules.h"

#define OPERANDS FO_TOKEN_OPERANDS
#include "cpu/vector/sums.h"

// What one run of strips covers: a token, or in a walk across up to one for each lane.
typedef struct {
  const walk* walk;
  const fo_rules* rules;
  position start;
  int count;
  // The strip and the vector that hold each lane's target. A lane with none has STRIP as its
  // vector.
  bits target_strip, target_vector;
  vec scale;
} token_column;

typedef struct {
  strip strip;
  vec scores[STRIP];
  vec logits[STRIP];   // only for the scale's gradient
  vec slopes[STRIP];   // only with a softcap
  vec weights[STRIP];  // only with smoothing
  vec kept[STRIP];     // only with a mask
} token_strip;

INLINE void mask_strip(const token_strip* x, vec* values, real fill) {
  const int vectors = x->strip.block.vectors;
  EACH_VECTOR(k, vectors) values[k] = CHOOSE(x->kept[k] == 0, SPLAT(fill), values[k]);
}

INLINE bool is_scaled(const fo_rules* r) { return r->scale != 1 || r->has[FO_TOKEN_SCALE]; }

INLINE vec scores_of(const fo_rules* r, vec scale, vec logits, vec* slopes) {
  *slopes = SPLAT(1);
  if (r->softcap == 0) return lane_scaled_score(scale, logits);
  return lane_capped_score(r, logits, hyperbolic_tangent(lane_cap_argument(r, scale, logits)),
                           slopes);
}

INLINE void load_token_strip(const token_column* c, int64_t index, token_strip* x) {
  const fo_rules* r = c->rules;
  const strip s = x->strip = find_strip(c->walk, c->start, index, c->count);
  const int vectors = s.block.vectors;
  const vec scale = c->scale;
  read_strip(c->walk, &s, FO_LOGITS, x->scores);
  fill_strip(&s, x->scores, -INFINITY);
  if (r->has[FO_CLASS_MASK]) {
    read_strip(c->walk, &s, FO_CLASS_MASK, x->kept);
    mask_strip(x, x->scores, -INFINITY);
  }
  if (r->extras.scale_gradient) memcpy(x->logits, x->scores, vectors * sizeof(vec));
  if (r->softcap != 0) {
    EACH_VECTOR(k, vectors) { x->scores[k] = scores_of(r, scale, x->scores[k], &x->slopes[k]); }
  } else if (is_scaled(r)) {
    EACH_VECTOR(k, vectors) x->scores[k] = lane_scaled_score(scale, x->scores[k]);
  }
  if (!r->smooths) return;
  if (r->has[FO_CLASS_WEIGHT]) {
    read_strip(c->walk, &s, FO_CLASS_WEIGHT, x->weights);
  } else {
    EACH_VECTOR(k, vectors) x->weights[k] = SPLAT(1);
    fill_strip(&s, x->weights, 0);
  }
  if (r->has[FO_CLASS_MASK]) mask_strip(x, x->weights, 0);
}

INLINE void hide_targets(const token_column* c, int64_t index, token_strip* x) {
  if (!c->walk->across && c->target_strip[0] != (real_bits)index) return;
  const int vectors = x->strip.block.vectors;
  const bool smooths = c->rules->smooths;
  bits ahead = c->target_vector | (bits)(c->target_strip != (real_bits)index);
  for (int k = 0; k < vectors; ++k, ahead -= 1) {
    x->scores[k] = CHOOSE(ahead == 0, SPLAT(-INFINITY), x->scores[k]);
    if (smooths) x->weights[k] = CHOOSE(ahead == 0, SPLAT(0), x->weights[k]);
  }
}

// Hides the targets, and leaves each score's term in `terms`. Its maximum is at least `floor`.
INLINE lane_token_state sum_strip(const token_column* c, int64_t index, token_strip* x, vec floor,
                                  vec* terms) {
  const int vectors = x->strip.block.vectors;
  hide_targets(c, index, x);
  lane_token_state state = {.max = clamped(largest_of(x->scores, vectors, floor))};
  exponentials(x->scores, vectors, state.max, terms);
  state.sum = sum_of(terms, vectors);
  if (c->rules->entropy) {
    EACH_VECTOR(k, vectors) {
      state.moment = fused(terms[k], lane_finite_distance(x->scores[k] - state.max), state.moment);
    }
  } else if (c->rules->smooths) {
    EACH_VECTOR(k, vectors) {
      const vec distance = x->scores[k] - state.max;
      state.moment += CHOOSE(x->weights[k] == 0, SPLAT(0), x->weights[k] * distance);
    }
    state.mass = sum_of(x->weights, vectors);
  }
  return state;
}

enum { STRIPS_IN_TURN = 4 };

static lane_token_state states_in_turn(const token_column* c, int64_t first, int64_t strips) {
  lane_token_state all = {.max = SPLAT(-HIGHEST)};
  for (int64_t index = first; index < first + strips; ++index) {
    token_strip x;
    vec terms[STRIP];
    load_token_strip(c, index, &x);
    const lane_token_state own = sum_strip(c, index, &x, all.max, terms);
    if (index > first) all = lane_restate(all, own.max, c->rules->entropy);
    all = (lane_token_state){own.max, all.sum + own.sum, all.moment + own.moment,
                             all.mass + own.mass};
  }
  return all;
}

// By halves, so that the error grows with the log of the length.
static lane_token_state states_of(const token_column* c, int64_t first, int64_t strips) {
  if (strips <= STRIPS_IN_TURN) return states_in_turn(c, first, strips);
  const int64_t half = fo_ceil_div(strips / 2, STRIPS_IN_TURN) * STRIPS_IN_TURN;
  const lane_token_state low = states_of(c, first, half);
  const lane_token_state high = states_of(c, first + half, strips - half);
  return lane_merge_states(low, high, c->rules->entropy);
}

// Treats a target as any other class. Takes what `later` holds, unless it is null, and leaves 0.
// Returns what the column adds to the scale's gradient.
static vec differentiate_column(const token_column* c, lane_token_map map, vec counted,
                                vec* later) {
  const fo_rules* r = c->rules;
  const vec scale = c->scale;
  lane_sums of_scale = {.sum = {0}};
  for (int64_t index = 0; index < c->walk->strips; ++index) {
    token_strip x;
    load_token_strip(c, index, &x);
    const int vectors = x.strip.block.vectors;
    vec* const gradients = x.scores;
    if (r->has[FO_ENTROPY]) {
      EACH_VECTOR(k, vectors) gradients[k] = lane_class_gradient(&map, x.scores[k], true);
    } else {
      exponentials(x.scores, vectors, map.max, gradients);
      EACH_VECTOR(k, vectors) gradients[k] *= map.flat;
    }
    EACH_VECTOR(k, later ? vectors : 0) {
      gradients[k] += later[index * STRIP + k];
      later[index * STRIP + k] = SPLAT(0);
    }
    EACH_VECTOR(k, r->smooths ? vectors : 0) {
      gradients[k] = lane_smoothed(&map, gradients[k], x.weights[k]);
    }
    EACH_VECTOR(k, r->softcap != 0 ? vectors : 0) gradients[k] *= x.slopes[k];
    if (r->extras.scale_gradient) {
      vec sum = SPLAT(0);
      EACH_VECTOR(k, vectors) sum += lane_scale_term(gradients[k], x.logits[k]);
      add_to_sums(&of_scale, sum);
    }
    EACH_VECTOR(k, vectors) { gradients[k] = CHOOSE(counted == 0, SPLAT(0), gradients[k] * scale); }
    if (r->has[FO_CLASS_MASK]) mask_strip(&x, gradients, 0);
    if (r->has[FO_GRADIENT]) write_strip(c->walk, &x.strip, gradients);
  }
  return of_scale.sum + of_scale.lost;
}

#endif
