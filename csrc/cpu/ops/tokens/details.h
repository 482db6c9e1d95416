// The same way through the strips, for a job that also describes their scores.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_DETAILS_H
#define FUSEDOPS_CPU_OPS_TOKENS_DETAILS_H

#include "cpu/ops/tokens/groups.h"

// The exponentials of both leave the targets out.
typedef struct {
  lane_token_state state;
  lane_token_sums sums;
} described_state;

// Strips come in order, so only a better score counts.
INLINE void find_best(const token_column* c, int64_t index, const token_strip* x,
                      fo_token_details* details) {
  const bool across = c->walk->across;
  vec best = SPLAT(-INFINITY);
  for (int k = 0; k < x->strip.block.vectors; ++k) best = larger(x->scores[k], best);
  for (int i = 0; i < c->count; ++i) {
    const real score = across ? best[i] : largest_lane(best);
    if (!(score > details[i].best)) continue;
    int place = 0;
    while ((across ? x->scores[place][i] : x->scores[place / LANES][place % LANES]) != score)
      ++place;
    fo_offer_best(&details[i], score, index * c->walk->strip_length + place);
  }
}

static described_state describe_strip(const token_column* c, int64_t index,
                                      fo_token_details* details) {
  const fo_rules* r = c->rules;
  token_strip x;
  vec terms[STRIP];
  load_token_strip(c, index, &x);
  const int vectors = x.strip.block.vectors;
  if (r->details & FO_ARGMAX) find_best(c, index, &x, details);
  lane_token_sums sums = {.max = {0}};
  if (r->has[FO_CLASS_MASK]) sums.count = sum_of(x.kept, vectors);
  if (r->details & FO_MEAN_LOGIT) {
    memcpy(terms, x.scores, vectors * sizeof *terms);
    fill_strip(&x.strip, terms, 0);
    sums.total = sum_of(terms, vectors);
  }
  const lane_token_state state = sum_strip(c, index, &x, SPLAT(-HIGHEST), terms);
  sums.max = state.max;
  sums.sum = state.sum;
  EACH_VECTOR(k, vectors) {
    sums.moment = fused(terms[k], lane_finite_distance(x.scores[k] - state.max), sums.moment);
    sums.squares = fused(terms[k], terms[k], sums.squares);
  }
  return (described_state){state, sums};
}

// As states_of. The best scores go straight to `details`.
static described_state describe_strips(const token_column* c, int64_t first, int64_t strips,
                                       fo_token_details* details) {
  if (strips == 0) return (described_state){{.max = SPLAT(-HIGHEST)}, {.max = SPLAT(-HIGHEST)}};
  if (strips == 1) return describe_strip(c, first, details);
  const described_state low = describe_strips(c, first, strips / 2, details);
  const described_state high = describe_strips(c, first + strips / 2, strips - strips / 2, details);
  return (described_state){lane_merge_states(low.state, high.state, c->rules->entropy),
                           lane_merge_sums(low.sums, high.sums)};
}

// Gives each token its details, but for its target's term. Returns what sum_group does.
static lane_token_state describe_group(const token_group* g, fo_token_details* details) {
  lane_token_state states[LANES];
  for (int i = 0; i < g->count; ++i) details[i] = fo_no_details(g->rules);
  for (int i = 0; i < columns_of(g); ++i) {
    const token_column c = summed_column(g, i);
    const described_state all = describe_strips(&c, 0, strips_to_sum(g, i), details + i);
    states[i] = all.state;
    if (g->walk->across) {
      const lane_token_sums s = all.sums;
      for (int k = 0; k < g->count; ++k) {
        details[k].sums =
            (fo_token_sums){s.max[k], s.sum[k], s.moment[k], s.squares[k], s.total[k], s.count[k]};
      }
    } else {
      const lane_token_sums s = lane_restate_sums(all.sums, SPLAT(largest_lane(all.sums.max)));
      details[i].sums = (fo_token_sums){s.max[0],
                                        sum_of_lanes(s.sum),
                                        sum_of_lanes(s.moment),
                                        sum_of_lanes(s.squares),
                                        sum_of_lanes(s.total),
                                        sum_of_lanes(s.count)};
    }
  }
  return unite_states(g, states);
}

#endif
