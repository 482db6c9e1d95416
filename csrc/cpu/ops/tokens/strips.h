// The way through a strip of logits.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_STRIPS_H
#define FUSEDOPS_CPU_OPS_TOKENS_STRIPS_H

#include "cpu/ops/tokens/rules.h"

#define OPERANDS FO_TOKEN_OPERANDS
#include "cpu/vector/sums.h"

// One token, or in a walk across up to one for each lane.
typedef struct {
  const walk* walk;
  const fo_rules* rules;
  position start;
  int count;
  char* at[LANES][OPERANDS];
  fo_token tokens[LANES];
  int64_t places[LANES];  // of the targets, or -1
  vec scale;
} token_group;

typedef struct {
  strip strip;
  vec logits[STRIP], scores[STRIP];
  vec slopes[STRIP];   // only with a softcap
  vec weights[STRIP];  // only with smoothing
  vec kept[STRIP];     // only with a mask
} token_strip;

INLINE void mask_strip(const token_strip* x, vec* values, real fill) {
  for (int k = 0; k < x->strip.vectors; ++k)
    values[k] = CHOOSE(x->kept[k] != 0, values[k], SPLAT(fill));
}

INLINE void load_token_strip(const token_group* g, int64_t index, token_strip* x) {
  const fo_rules* r = g->rules;
  const strip* s = &x->strip;
  x->strip = find_strip(g->walk, g->start, index, g->count);
  read_strip(g->walk, s, FO_LOGITS, x->logits);
  fill_strip(s, x->logits, -INFINITY);
  if (r->has[FO_CLASS_MASK]) {
    read_strip(g->walk, s, FO_CLASS_MASK, x->kept);
    mask_strip(x, x->logits, -INFINITY);
  }
  for (int k = 0; k < s->vectors; ++k) {
    const vec logit = x->logits[k];
    if (r->softcap != 0) {
      const vec squashed = hyperbolic_tangent(lane_cap_argument(r, g->scale, logit));
      x->scores[k] = lane_capped_score(r, logit, squashed, &x->slopes[k]);
    } else {
      x->scores[k] = lane_scaled_score(g->scale, logit);
    }
  }
  if (!r->smooths) return;
  for (int k = 0; k < s->vectors; ++k) x->weights[k] = SPLAT(1);
  if (r->has[FO_CLASS_WEIGHT]) read_strip(g->walk, s, FO_CLASS_WEIGHT, x->weights);
  fill_strip(s, x->weights, 0);
  if (r->has[FO_CLASS_MASK]) mask_strip(x, x->weights, 0);
}

// Hides the targets, and leaves each score's term in `terms`.
INLINE lane_token_state sum_strip(const token_group* g, int64_t index, token_strip* x, vec* terms) {
  const fo_rules* r = g->rules;
  for (int i = 0; i < g->count; ++i) {
    const uint64_t place = g->places[i] - index * g->walk->strip_length;
    if (place >= (uint64_t)g->walk->strip_length) continue;
    const uint64_t k = g->walk->across ? place : place / LANES;
    const uint64_t lane = g->walk->across ? (uint64_t)i : place % LANES;
    x->scores[k][lane] = -INFINITY;
    x->weights[k][lane] = 0;
  }
  lane_token_state state = {
      largest_of(x->scores, x->strip.vectors, SPLAT(-HIGHEST)), {0}, {0}, {0}};
  for (int k = 0; k < x->strip.vectors; ++k) {
    const vec distance = x->scores[k] - state.max;
    const vec term = terms[k] = exponential(distance);
    state.sum += term;
    if (r->entropy) state.moment = fused(term, lane_finite_distance(distance), state.moment);
    if (!r->smooths) continue;
    state.moment += CHOOSE(x->weights[k] == 0, SPLAT(0), x->weights[k] * distance);
    state.mass += x->weights[k];
  }
  return state;
}

static lane_token_state states_of_strip(const token_group* g, int64_t index) {
  token_strip x;
  vec terms[STRIP];
  load_token_strip(g, index, &x);
  return sum_strip(g, index, &x, terms);
}

// By halves, so that the error grows with the log of the length.
static lane_token_state states_of(const token_group* g, int64_t first, int64_t strips) {
  if (strips == 0) return (lane_token_state){SPLAT(-HIGHEST), {0}, {0}, {0}};
  if (strips == 1) return states_of_strip(g, first);
  const lane_token_state low = states_of(g, first, strips / 2);
  const lane_token_state high = states_of(g, first + strips / 2, strips - strips / 2);
  return lane_merge_states(low, high, g->rules->entropy);
}

// Treats a target as any other class. Returns what the strip adds to the scale's gradient.
static vec differentiate_strip(const token_group* g, const lane_token_map* map, vec counted,
                               int64_t index) {
  const fo_rules* r = g->rules;
  token_strip x;
  load_token_strip(g, index, &x);
  vec scale_gradient = SPLAT(0);
  for (int k = 0; k < x.strip.vectors; ++k) {
    vec gradient = lane_class_gradient(map, x.scores[k], true);
    if (r->smooths) gradient = lane_smoothed(map, gradient, x.weights[k]);
    if (r->softcap != 0) gradient *= x.slopes[k];
    if (r->extras.scale_gradient) scale_gradient += lane_scale_term(gradient, x.logits[k]);
    x.scores[k] = CHOOSE(counted != 0, gradient * g->scale, SPLAT(0));
  }
  if (r->has[FO_CLASS_MASK]) mask_strip(&x, x.scores, 0);
  if (r->has[FO_GRADIENT]) write_strip(g->walk, &x.strip, x.scores);
  return scale_gradient;
}

#endif
