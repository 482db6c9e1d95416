// The arithmetic on a strip of logits, and core/token_rules.h for what happens once a token.

typedef real fo_real;
#define FO_RULE static inline
#define FO_STATS_DTYPE(r) REAL_DTYPE
#define FO_ROLLED
#define fo_exp exp
#define fo_inverse(x) (1 / (x))
#define fo_product(a, b) ((a) * (b))
#define fo_read_index fo_load_index

INLINE real fo_read(const char* from, int dtype) {
  real value;
  if (dtype != REAL_DTYPE) return read_converted(from, 0, dtype, 1)[0];
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void fo_write(char* to, int dtype, real value) {
  if (dtype == REAL_DTYPE) {
    memcpy(to, &value, sizeof value);
  } else {
    write_converted(to, 0, dtype, 1, SPLAT(value));
  }
}

#include "core/token_steps.h"

// One token, or in a walk across up to one for each lane.
typedef struct {
  const walk* walk;
  const fo_rules* rules;
  position start;
  int count;
  char* at[LANES][FO_OPERANDS];
  fo_token tokens[LANES];
  int64_t places[LANES];  // of the targets, or -1
  vec scale;
} token_group;

// fo_token_state and fo_token_map in each lane.
typedef struct {
  vec max, sum, moment, mass;
} lane_states;

typedef struct {
  vec max, flat, slope, share;
  vec counted;
} lane_maps;

typedef struct {
  strip strip;
  vec logits[STRIP], scores[STRIP];
  vec slopes[STRIP];   // only with a softcap
  vec weights[STRIP];  // only with smoothing
} token_strip;

INLINE void load_token_strip(const token_group* g, int64_t index, token_strip* x) {
  const fo_rules* r = g->rules;
  const strip* s = &x->strip;
  x->strip = find_strip(g->walk, g->start, index, g->count);
  read_strip(g->walk, s, FO_LOGITS, x->logits);
  fill_strip(s, x->logits, -INFINITY);
  for (int k = 0; k < s->vectors; ++k) {
    const vec logit = x->logits[k];
    vec score = logit * g->scale;
    if (r->softcap != 0) {
      const vec squashed = hyperbolic_tangent(score * r->inverse_softcap);
      x->slopes[k] = CHOOSE(logit == -INFINITY, SPLAT(0), fused(-squashed, squashed, SPLAT(1)));
      score = squashed * r->softcap;
    }
    x->scores[k] = CHOOSE(logit == -INFINITY, logit, score);
  }
  if (!r->smooths) return;
  for (int k = 0; k < s->vectors; ++k) x->weights[k] = SPLAT(1);
  if (r->has[FO_CLASS_WEIGHT]) read_strip(g->walk, s, FO_CLASS_WEIGHT, x->weights);
  fill_strip(s, x->weights, 0);
}

INLINE vec finite_distance(vec distance) {
  return larger(distance, SPLAT(fo_finite_distance(-INFINITY)));
}

static lane_states states_of_strip(const token_group* g, int64_t index) {
  const fo_rules* r = g->rules;
  token_strip x;
  load_token_strip(g, index, &x);
  for (int i = 0; i < g->count; ++i) {
    const uint64_t place = g->places[i] - index * g->walk->strip_length;
    if (place >= (uint64_t)g->walk->strip_length) continue;
    const uint64_t k = g->walk->across ? place : place / LANES;
    const uint64_t lane = g->walk->across ? (uint64_t)i : place % LANES;
    x.scores[k][lane] = -INFINITY;
    x.weights[k][lane] = 0;
  }
  lane_states state = {largest_of(x.scores, x.strip.vectors, SPLAT(-HIGHEST)), {0}, {0}, {0}};
  for (int k = 0; k < x.strip.vectors; ++k) {
    const vec distance = x.scores[k] - state.max;
    const vec term = exponential(distance);
    state.sum += term;
    if (r->entropy) state.moment = fused(term, finite_distance(distance), state.moment);
    if (!r->smooths) continue;
    state.moment += CHOOSE(x.weights[k] == 0, SPLAT(0), x.weights[k] * distance);
    state.mass += x.weights[k];
  }
  return state;
}

// As fo_restate.
INLINE lane_states restated(lane_states state, vec top, bool entropy) {
  const vec drop = state.max - top;
  const vec shrink = exponential(drop);
  const vec moment =
      entropy ? CHOOSE(shrink == 0, shrink, fused(state.sum, drop, state.moment) * shrink)
              : CHOOSE(state.mass == 0, state.moment, fused(state.mass, drop, state.moment));
  return (lane_states){top, state.sum * shrink, moment, state.mass};
}

// By halves, so that the error grows with the log of the length.
static lane_states states_of(const token_group* g, int64_t first, int64_t strips) {
  if (strips == 0) return (lane_states){SPLAT(-HIGHEST), {0}, {0}, {0}};
  if (strips == 1) return states_of_strip(g, first);
  lane_states low = states_of(g, first, strips / 2);
  lane_states high = states_of(g, first + strips / 2, strips - strips / 2);
  const vec top = larger(low.max, high.max);
  low = restated(low, top, g->rules->entropy);
  high = restated(high, top, g->rules->entropy);
  return (lane_states){top, low.sum + high.sum, low.moment + high.moment, low.mass + high.mass};
}

// Treats a target as any other class. Returns what the strip adds to the scale's gradient.
static vec differentiate_strip(const token_group* g, const lane_maps* map, int64_t index) {
  const fo_rules* r = g->rules;
  token_strip x;
  load_token_strip(g, index, &x);
  vec scale_gradient = SPLAT(0);
  for (int k = 0; k < x.strip.vectors; ++k) {
    const vec distance = x.scores[k] - map->max;
    vec gradient = exponential(distance) * fused(map->slope, finite_distance(distance), map->flat);
    if (r->smooths) gradient -= map->share * x.weights[k];
    if (r->softcap != 0) gradient *= x.slopes[k];
    if (r->extras.scale_gradient) {
      scale_gradient +=
          CHOOSE((gradient == 0) | (x.logits[k] == -INFINITY), SPLAT(0), gradient * x.logits[k]);
    }
    x.scores[k] = CHOOSE(map->counted != 0, gradient * g->scale, SPLAT(0));
  }
  if (r->has[FO_GRADIENT]) write_strip(g->walk, &x.strip, x.scores);
  return scale_gradient;
}
