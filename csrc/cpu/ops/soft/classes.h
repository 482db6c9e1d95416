// The passes over a group's classes. All but the first read them from the cache.
#ifndef FUSEDOPS_CPU_OPS_SOFT_CLASSES_H
#define FUSEDOPS_CPU_OPS_SOFT_CLASSES_H

#include "cpu/ops/soft/groups.h"

typedef void strip_reader(const soft_group* g, const strip* s, vec* values);

// The largest score, and the sum of the others' terms.
static void find_softmax(const soft_group* g, strip_reader* read, vec* max, vec* rest) {
  lane_sums state = {SPLAT(-INFINITY), {0}, {0}};
  for (int64_t index = 0; index < g->walk->strips; ++index) {
    const strip s = find_strip(g->walk, g->start, index, g->count);
    vec scores[STRIP];
    read(g, &s, scores);
    absorb_at_rate(scores, s.block.vectors, false, g->rules->rate, &state);
  }
  if (!g->walk->across) state = unite_at_rate(&state, 1, g->rules->rate);
  *max = state.max;
  *rest = fo_defined_rest(state.max, state.sum + state.lost);
}

static fo_soft_stats find_softmaxes(const soft_group* g) {
  fo_soft_stats stats = {.max = {0}};
  find_softmax(g, read_scores, &stats.max, &stats.rest);
  if (!g->job->options.has_teacher) return stats;
  find_softmax(g, read_targets, &stats.teacher_max, &stats.teacher_rest);
  stats.gap = fo_gap_of_sums(stats.rest, stats.teacher_rest);
  return stats;
}

typedef struct {
  strip strip;
  vec scores[STRIP], targets[STRIP];
  vec pulls[STRIP], others[STRIP], gradients[STRIP];
} soft_strip;

// What a pass gathers. `best` numbers each lane's first vector with the largest score.
typedef struct {
  lane_sums pull, other, gradients, scale_terms, leader_logit;
  lane_sums entropy, squares, total;
  bits best;
} soft_sums;

#define NOWHERE (~(real_bits)0)

static void apply_rule(const soft_group* g, const fo_soft_map* given, soft_strip* s) {
  const fo_soft_rules rules = *g->rules;
  const fo_soft_map map = *given;
#define EACH_CLASS(rule)                                                              \
  for (int k = 0; k < s->strip.block.vectors; ++k) {                                  \
    const fo_soft_class own = rule;                                                   \
    s->pulls[k] = own.pull, s->others[k] = own.other, s->gradients[k] = own.gradient; \
  }
#define PAIR fo_pair_of(&rules, &map, s->scores[k], s->targets[k])
  if (!g->job->options.has_teacher) {
    EACH_CLASS(fo_entropy_class(&rules, &map, s->scores[k], s->targets[k]))
  } else if (fo_mixes(&g->job->options)) {
    EACH_CLASS(fo_mixed_class(&rules, &map, PAIR))
  } else if (rules.reverses) {
    EACH_CLASS(fo_reverse_class(&map, PAIR))
  } else {
    EACH_CLASS(fo_forward_class(PAIR))
  }
}

// Cross entropy's sums need no exponential.
static void measure_entropy(const fo_soft_map* map, soft_strip* s) {
  EACH_VECTOR(k, s->strip.block.vectors) {
    s->pulls[k] = s->targets[k];
    s->others[k] = fo_weighted(s->targets[k], map->max - s->scores[k]);
  }
}

static void meet_largest(const fo_soft_map* map, int64_t index, soft_strip* s, soft_sums* sums) {
  const bits has_leader = (bits)fo_has_leader(map);
  EACH_VECTOR(k, s->strip.block.vectors) {
    const bits is_largest = (bits)(s->scores[k] == map->max);
    const bits is_first = is_largest & (bits)(sums->best == NOWHERE);
    sums->best = (sums->best & ~is_first) | ((real_bits)(index * STRIP + k) & is_first);
    s->gradients[k] = choose(is_largest & has_leader, SPLAT(0), s->gradients[k]);
  }
}

static void describe(const soft_group* g, const fo_soft_map* map, const soft_strip* s,
                     soft_sums* sums) {
  const int count = s->strip.block.vectors;
  vec entropies[STRIP];
  vec squares[STRIP];
  vec totals[STRIP];
  EACH_VECTOR(k, count) {
    const fo_soft_details own = fo_describe_class(g->rules, map, s->scores[k]);
    entropies[k] = own.entropy, squares[k] = own.squares, totals[k] = own.total;
  }
  fill_strip(&s->strip, totals, 0);
  add_to_sums(&sums->entropy, sum_of(entropies, count));
  add_to_sums(&sums->squares, sum_of(squares, count));
  add_to_sums(&sums->total, sum_of(totals, count));
}

static void write_gradients(const soft_group* g, const fo_soft_map* map, vec factor, soft_strip* s,
                            soft_sums* sums) {
  const int count = s->strip.block.vectors;
  vec* const values = s->gradients;
  add_to_sums(&sums->gradients, sum_of(values, count));
  if (g->rules->student.applies || has(g, FO_SOFT_CLASS_MASK)) {
    EACH_VECTOR(k, count)
    values[k] = fo_weighted(fo_soft_slope(&g->rules->student, s->scores[k]), values[k]);
  }
  if (g->job->extras.scale_gradient) {
    vec terms[STRIP];
    read_strip(g->walk, &s->strip, FO_SOFT_LOGITS, terms);
    EACH_VECTOR(k, count) {
      sums->leader_logit.sum += CHOOSE(s->scores[k] == map->max, terms[k], SPLAT(0));
      terms[k] = fo_weighted(values[k], terms[k]);
    }
    add_to_sums(&sums->scale_terms, sum_of(terms, count));
  }
  EACH_VECTOR(k, count)
  values[k] = CHOOSE(g->counted == 0, SPLAT(0), values[k] * (factor * g->scale));
  if (has(g, FO_SOFT_GRADIENT)) write_strip(g->walk, &s->strip, values);
  if (!has(g, FO_SOFT_TARGET_GRADIENT)) return;
  EACH_VECTOR(k, count)
  values[k] =
      fo_surprisal(map, s->scores[k], s->targets[k]) * (factor * g->rules->one_less_smoothing);
  weigh(g, &s->strip, values);
  write_block(address(&g->job->operands, &s->strip.start, FO_SOFT_TARGET_GRADIENT),
              &g->walk->steps[FO_SOFT_TARGET_GRADIENT], s->strip.block, values);
}

// It writes the gradients if it has their `factor`.
static soft_sums take_classes(const soft_group* g, const fo_soft_map* map, bool measures,
                              const vec* factor) {
  const bool describes = measures && g->job->extras.describes;
  soft_sums sums = {.best = ~(bits){0}};
  soft_strip s;
  for (int64_t index = 0; index < g->walk->strips; ++index) {
    s.strip = find_strip(g->walk, g->start, index, g->count);
    read_scores(g, &s.strip, s.scores);
    read_targets(g, &s.strip, s.targets);
    if (g->job->options.has_teacher || factor || describes) {
      apply_rule(g, map, &s);
    } else {
      measure_entropy(map, &s);
    }
    if (measures) {
      add_to_sums(&sums.pull, sum_of(s.pulls, s.strip.block.vectors));
      add_to_sums(&sums.other, sum_of(s.others, s.strip.block.vectors));
    }
    if (describes || factor) meet_largest(map, index, &s, &sums);
    if (describes) describe(g, map, &s, &sums);
    if (factor) write_gradients(g, map, *factor, &s, &sums);
  }
  return sums;
}

// The first class with a token's largest score, or 0 if it has none.
static int64_t best_class(const soft_group* g, const soft_sums* sums, int token) {
  if (g->walk->across) return sums->best[token] == NOWHERE ? 0 : (int64_t)sums->best[token];
  int64_t best = INT64_MAX;
  for (int lane = 0; lane < LANES; ++lane) {
    if (sums->best[lane] != NOWHERE) best = fo_min(best, (int64_t)sums->best[lane] * LANES + lane);
  }
  return best == INT64_MAX ? 0 : best;
}

#endif
