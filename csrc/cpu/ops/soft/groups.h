// A group of tokens against soft targets: one token along the lanes, or across them one in each.
// Whatever belongs to a token is a vector either way, so one set of rules serves both.
#ifndef FUSEDOPS_CPU_OPS_SOFT_GROUPS_H
#define FUSEDOPS_CPU_OPS_SOFT_GROUPS_H

#include "core/soft/job.h"

enum { OPERANDS = FO_SOFT_OPERANDS };
#include "cpu/vector/sums.h"

typedef vec fo_real;
typedef real fo_number;
typedef __typeof__((vec){0} == 0) fo_truth;
#define FO_RULE INLINE
#define FO_UNROLLED _Pragma("GCC unroll 24")
#define FO_ALL SPLAT
#define FO_SELECT CHOOSE
#define fo_abs_of magnitude
#define fo_tanh hyperbolic_tangent
#define fo_exp_at_rate(r, x) exponential((x) * (r)->rate)
#define fo_log1p log_of_one_plus
#define fo_rough_log1p log_of_one_plus
#define fo_inverse(x) (1 / (x))
#define fo_larger larger
#define fo_smaller smaller
#define fo_product(a, b) ((a) * (b))
#define fo_fma fused
#define fo_multiply_add fused
#include "core/soft/rules.h"

typedef struct {
  const fo_soft_job* job;
  const fo_soft_rules* rules;
  const walk* walk;
  position start;
  int count;
  vec counted;       // 1 or 0
  vec scale, share;  // the second is smoothing's, of each class
} soft_group;

INLINE bool has(const soft_group* g, int operand) { return fo_has(&g->job->operands, operand); }

// Of a token, in a group's lane.
INLINE char* token_address(const soft_group* g, int operand, int lane) {
  const int64_t step = g->walk->across ? g->walk->line->stride[operand] : 0;
  return address(&g->job->operands, &g->start, operand) + lane * step;
}

// `offset` is in bytes, to a field of the stats.
static vec read_tokens(const soft_group* g, int operand, int64_t offset, real otherwise) {
  if (!has(g, operand)) return SPLAT(otherwise);
  const vec values =
      read_vector(token_address(g, operand, 0) + offset, g->walk->line->stride[operand],
                  (int)g->job->operands.dtype[operand], g->count);
  return g->walk->across ? values : SPLAT(values[0]);
}

static void write_tokens(const soft_group* g, int operand, char* to, vec values) {
  write_vector(to, g->walk->line->stride[operand], (int)g->job->operands.dtype[operand], g->count,
               values);
}

// The place in an array that is laid out as the stats.
INLINE int64_t place_among_stats(const soft_group* g, int lane) {
  return (token_address(g, FO_SOFT_STATS, lane) - g->job->operands.data[FO_SOFT_STATS]) /
         (int64_t)sizeof(real);
}

static void note(const soft_group* g, char* array, vec values) {
  if (array)
    write_tokens(g, FO_SOFT_STATS, array + place_among_stats(g, 0) * (int64_t)sizeof(real),
                 CHOOSE(g->counted == 0, SPLAT(0), values));
}

static void open_tokens(soft_group* g) {
  g->counted = SPLAT(1);
  for (int lane = 0; has(g, FO_SOFT_TOKEN_MASK) && lane < (g->walk->across ? g->count : LANES);
       ++lane) {
    const char* flag = token_address(g, FO_SOFT_TOKEN_MASK, lane);
    const bool is_bool = g->job->operands.dtype[FO_SOFT_TOKEN_MASK] == FO_BOOL;
    g->counted[lane] = (real)((is_bool ? *flag : fo_load_index(flag, FO_I32)) != 0);
  }
  g->scale = read_tokens(g, FO_SOFT_SCALE, 0, g->rules->student.scale);
  g->share = g->rules->smoothing /
             larger(read_tokens(g, FO_SOFT_CLASS_COUNT, 0, g->rules->classes), SPLAT(1));
}

// Each lane gets its token's whole sum.
INLINE vec whole_sum(const soft_group* g, lane_sums own) {
  return g->walk->across ? own.sum + own.lost : SPLAT(sum_of_lanes(own.sum + own.lost));
}

static void transform(const fo_soft_transform* by, vec scale, const strip* s, vec* scores) {
  if (by->softcap != 0) {
    EACH_VECTOR(k, s->block.vectors) scores[k] = fo_soft_capped(by, scale, scores[k]);
  } else if (by->applies) {
    EACH_VECTOR(k, s->block.vectors) scores[k] = fo_soft_scaled(scale, scores[k]);
  }
  fill_strip(s, scores, -INFINITY);
}

// A class that is absent or masked out has a score of -inf.
static void read_scores(const soft_group* g, const strip* s, vec* scores) {
  read_strip(g->walk, s, FO_SOFT_LOGITS, scores);
  transform(&g->rules->student, g->scale, s, scores);
  if (!has(g, FO_SOFT_CLASS_MASK)) return;
  vec kept[STRIP];
  read_strip(g->walk, s, FO_SOFT_CLASS_MASK, kept);
  EACH_VECTOR(k, s->block.vectors) scores[k] = CHOOSE(kept[k] == 0, SPLAT(-INFINITY), scores[k]);
}

static void weigh(const soft_group* g, const strip* s, vec* values) {
  if (!has(g, FO_SOFT_CLASS_WEIGHT)) return;
  vec weights[STRIP];
  read_strip(g->walk, s, FO_SOFT_CLASS_WEIGHT, weights);
  EACH_VECTOR(k, s->block.vectors) values[k] *= weights[k];
}

// A teacher's scores, or the probabilities after smoothing and class weights.
static void read_targets(const soft_group* g, const strip* s, vec* targets) {
  read_strip(g->walk, s, FO_SOFT_TARGET, targets);
  if (g->job->options.has_teacher) {
    transform(&g->rules->teacher, SPLAT(g->rules->teacher.scale), s, targets);
    return;
  }
  if (g->rules->smoothing != 0) {
    vec kept[STRIP];
    EACH_VECTOR(k, s->block.vectors) kept[k] = SPLAT(1);
    if (has(g, FO_SOFT_CLASS_MASK)) read_strip(g->walk, s, FO_SOFT_CLASS_MASK, kept);
    EACH_VECTOR(k, s->block.vectors)
    targets[k] = fo_smoothed_target(g->rules, g->share * kept[k], targets[k]);
  }
  weigh(g, s, targets);
  fill_strip(s, targets, 0);
}

#endif
