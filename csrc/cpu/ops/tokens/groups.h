// A group is up to one token for each lane, however their logits are walked. With few classes, a
// token's own arithmetic would else take ten times as long as its logits.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_GROUPS_H
#define FUSEDOPS_CPU_OPS_TOKENS_GROUPS_H

#include "cpu/ops/tokens/indices.h"
#include "cpu/ops/tokens/strips.h"

typedef struct {
  const walk* walk;
  const fo_rules* rules;
  position start;
  int count;
  lane_token tokens;
  lane_indices targets;
} token_group;

#define EACH_GROUP _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i)

INLINE char* token_address(const token_group* g, int operand) {
  return address(g->walk->operands, &g->start, operand);
}

// A value for each token, `gap` bytes after the operand's own.
INLINE vec read_tokens(const token_group* g, int operand, int64_t gap) {
  return read_vector(token_address(g, operand) + gap, g->walk->line->stride[operand],
                     g->rules->dtype[operand], g->count);
}

INLINE void write_tokens(const token_group* g, int operand, int64_t gap, vec x) {
  write_vector(token_address(g, operand) + gap, g->walk->line->stride[operand],
               g->rules->dtype[operand], g->count, x);
}

INLINE vec read_stat(const token_group* g, int field) {
  return read_tokens(g, FO_TOKEN_STATS, field * g->rules->stats_step);
}

INLINE void write_stat(const token_group* g, int field, vec x) {
  write_tokens(g, FO_TOKEN_STATS, field * g->rules->stats_step, x);
}

INLINE vec read_upstream(const token_group* g, int operand) {
  return g->rules->has[operand] ? read_tokens(g, operand, 0) : SPLAT(g->rules->is_loss);
}

INLINE vec if_counted(const token_group* g, vec x) {
  return CHOOSE(g->tokens.counted, x, SPLAT(0));
}

// Token i alone, for the steps of core/token_steps.h.
INLINE fo_token single_token(const token_group* g, int i, char** at) {
  const position own = stepped(g->start, g->walk->line, i);
  // An absent operand's strides are 0.
  for (int operand = 0; operand < OPERANDS; ++operand)
    at[operand] = pointer((intptr_t)g->walk->operands->data[operand] + own.offset[operand]);
  return fo_open_token(g->rules, at);
}

// As fo_open_token.
static void open_tokens(token_group* g) {
  const fo_rules* r = g->rules;
  read_indices(r, token_address(g, FO_INDEX), g->walk->line->stride[FO_INDEX],
               r->extras.picks > 0 ? g->count : 0, &g->targets);
  // Field by field: to clear a whole struct first takes as long as a few classes do.
  g->tokens.scale = r->has[FO_TOKEN_SCALE] ? read_tokens(g, FO_TOKEN_SCALE, 0) : SPLAT(r->scale);
  g->tokens.weight = SPLAT(1);
  g->tokens.counted = (g->targets.is_padding == 0) & (lane_numbers() < (real)g->count);
  g->tokens.classes = SPLAT(r->class_count);
  if (!r->is_loss || !r->has[FO_CLASS_WEIGHT]) return;
  real weights[LANES];
  for (int i = 0; i < LANES; ++i) {
    const int64_t target = g->targets.classes[i];
    weights[i] = fo_is_class(r, target) ? fo_weight_of(r, g->walk->operands->data, target) : 1;
  }
  g->tokens.weight = load_whole((const char*)weights);
}

// With a vector for each of a few classes, the targets are chosen from those, not moved one by one.
INLINE bool chooses_targets(const token_group* g, int operand, int dtype) {
  return g->rules->width <= LANES / 2 && g->walk->line->stride[operand] == fo_itemsize(dtype);
}

INLINE vec read_at_targets_of(const token_group* g, int operand, int dtype) {
  const char* from = token_address(g, operand);
  const int64_t step = g->walk->operands->layout.reduced[0].stride[operand];
  if (!chooses_targets(g, operand, dtype))
    return read_places(from, g->walk->line->stride[operand], step, g->targets.places, g->count,
                       dtype);
  vec x = SPLAT(0);
  for (int k = 0; k < g->rules->width; ++k, from += step)
    x = CHOOSE(g->targets.low_places == (real_bits)k, read_dense(from, g->count, dtype), x);
  return x;
}

// Over a gradient that is otherwise whole.
INLINE void write_at_targets(const token_group* g, vec x, int dtype) {
  char* to = token_address(g, FO_GRADIENT);
  const int64_t step = g->rules->gradient_step;
  if (!chooses_targets(g, FO_GRADIENT, dtype)) {
    write_places(to, g->walk->line->stride[FO_GRADIENT], step, g->targets.places, g->count, x,
                 dtype);
    return;
  }
  for (int k = 0; k < g->rules->width; ++k, to += step) {
    const vec others = read_dense(to, g->count, dtype);
    write_dense(to, g->count, CHOOSE(g->targets.low_places == (real_bits)k, x, others), dtype);
  }
}

typedef struct {
  vec logit, score, slope;
  vec is_kept;  // 1 where it is here and not masked out, else 0
} lane_targets;

INLINE lane_targets read_targets(const token_group* g) {
  const fo_rules* r = g->rules;
  lane_targets t = {.logit = WITH_DTYPE(r->dtype[FO_LOGITS], read_at_targets_of, g, FO_LOGITS),
                    .is_kept = g->targets.is_here};
  if (r->has[FO_CLASS_MASK]) t.is_kept = read_at_targets_of(g, FO_CLASS_MASK, FO_BOOL);
  t.score = scores_of(r, g->tokens.scale, t.logit, &t.slope);
  return t;
}

INLINE int columns_of(const token_group* g) { return g->walk->across ? 1 : g->count; }

INLINE token_column column_of(const token_group* g, int i) {
  token_column c;
  c.walk = g->walk;
  c.rules = g->rules;
  c.start = g->walk->across ? g->start : stepped(g->start, g->walk->line, i);
  c.count = g->walk->across ? g->count : 1;
  c.target_strip = c.target_vector = (bits){0};
  c.scale = g->walk->across ? g->tokens.scale : SPLAT(g->tokens.scale[i]);
  return c;
}

// The same, for a sum that leaves the targets out.
INLINE token_column summed_column(const token_group* g, int i) {
  token_column c = column_of(g, i);
  c.target_vector += STRIP;
  if (g->walk->across) {
    real_bits strips[LANES];
    for (int lane = 0; lane < LANES; ++lane)
      strips[lane] = (real_bits)((uint64_t)g->targets.places[lane] / STRIP);
    c.target_strip = (bits)load_whole((const char*)strips);
    c.target_vector = (bits)CHOOSE(g->targets.is_here != 0, (vec)(g->targets.low_places % STRIP),
                                   (vec)c.target_vector);
  } else if (g->targets.places[i] >= 0) {
    const uint64_t vector = (uint64_t)g->targets.places[i] / LANES;
    const bits is_target = (bits)(lane_numbers() == (real)(g->targets.places[i] % LANES));
    c.target_strip += (real_bits)(vector / STRIP);
    c.target_vector = (is_target & (real_bits)(vector % STRIP)) | (~is_target & STRIP);
  }
  return c;
}

// A column that is one ignored token is not read.
INLINE int64_t strips_to_sum(const token_group* g, int i) {
  return g->walk->across || g->tokens.counted[i] ? g->walk->strips : 0;
}

// From a state for each column to one with a lane for each token.
static lane_token_state unite_states(const token_group* g, const lane_token_state* own) {
  if (g->walk->across) return *own;
  const int count = g->count;
  vec maxima[LANES];
  vec sums[LANES];
  vec moments[LANES];
  vec masses[LANES];
  EACH_VECTOR(k, count) maxima[k] = own[k].max;
  lane_token_state all = {.max = largest_of_each(maxima, count)};
  EACH_VECTOR(k, count) {
    const lane_token_state state = lane_restate(own[k], SPLAT(all.max[k]), g->rules->entropy);
    sums[k] = state.sum;
    moments[k] = state.moment;
    masses[k] = state.mass;
  }
  all.sum = sum_of_each(sums, count);
  if (!g->rules->entropy && !g->rules->smooths) return all;
  all.moment = sum_of_each(moments, count);
  all.mass = sum_of_each(masses, count);
  return all;
}

// Over all classes but the targets.
static lane_token_state sum_group(const token_group* g) {
  lane_token_state own[LANES];
  for (int i = 0; i < columns_of(g); ++i) {
    const token_column c = summed_column(g, i);
    own[i] = states_of(&c, 0, strips_to_sum(g, i));
  }
  return unite_states(g, own);
}

#endif
