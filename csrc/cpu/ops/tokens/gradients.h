// A group's gradients, as core/tokens/gradients.h has them for one token.
#ifndef FUSEDOPS_CPU_OPS_TOKENS_GRADIENTS_H
#define FUSEDOPS_CPU_OPS_TOKENS_GRADIENTS_H

#include <stdlib.h>

#include "cpu/ops/tokens/groups.h"

// A thread's, with several indices a token. It is all 0 between columns.
typedef struct {
  vec* sums;   // as the vectors of a column
  real* lost;  // for each class, what rounding has taken from its sum
} later_room;

// `sums` is null if there is no memory, and is what to free.
static later_room make_later_room(const walk* w) {
  const size_t vectors = w->strips * STRIP;
  const size_t bytes = (vectors + (w->across ? vectors / LANES : vectors) + 1) * sizeof(vec);
  vec* const sums = aligned_alloc(sizeof(vec), bytes);
  if (!sums) return (later_room){NULL, NULL};
  memset(sums, 0, bytes);
  return (later_room){sums, (real*)(sums + vectors)};
}

// Where these logits hold the class of one of a token's indices, or -1.
INLINE int64_t named_place(const fo_rules* r, char* const* at, int64_t pick) {
  const int64_t index = fo_index_at(r, at, pick);
  return fo_is_padding(r, index) ? -1 : fo_place_of(r, index);
}

static lane_token_stats recall_stats(token_group* g) {
  const fo_rules* r = g->rules;
  const vec extra = r->entropy || r->smooths ? read_stat(g, FO_STAT_EXTRA) : SPLAT(0);
  if (r->extras.counts_classes) g->tokens.classes = read_stat(g, FO_STAT_CLASSES);
  return (lane_token_stats){read_stat(g, FO_STAT_MAX), read_stat(g, FO_STAT_EXCESS), extra, extra};
}

INLINE lane_token_map map_of(const token_group* g, lane_token_stats stats) {
  const fo_rules* r = g->rules;
  lane_token_map map = lane_open_map(stats);
  vec first = r->extras.picks > 0 ? read_upstream(g, FO_PICKED) : SPLAT(0);
  if (r->is_loss) {
    lane_token tokens = g->tokens;
    if (r->extras.divisor) first /= fo_read(r->extras.divisor, REAL_DTYPE);
    tokens.upstream = r->has[FO_TOKEN_WEIGHT] ? first * read_tokens(g, FO_TOKEN_WEIGHT, 0) : first;
    lane_map_loss(r, tokens, stats, &map);
  } else {
    real later[LANES] = {0};
    real pulls[LANES] = {0};
    for (int i = 0; r->extras.picks > 1 && i < g->count; ++i) {
      char* at[OPERANDS];
      const fo_token token = single_token(g, i, at);
      const fo_later_picks own = fo_sum_later_picks(r, at, token, 0, 1);
      later[i] = own.upstream;
      pulls[i] = own.pulls;
    }
    lane_map_logprobs(first, load_whole((const char*)later), &map);
    lane_map_lse_and_entropy(stats, read_upstream(g, FO_LSE), read_upstream(g, FO_ENTROPY),
                             (first == 0) & (load_whole((const char*)pulls) == 0), &map);
  }
  lane_close_map(&map);
  return map;
}

INLINE lane_token_map map_of_lane(const lane_token_map* map, int i) {
  return (lane_token_map){SPLAT(map->max[i]),    SPLAT(map->flat[i]),
                          SPLAT(map->slope[i]),  SPLAT(map->share[i]),
                          SPLAT(map->first[i]),  SPLAT(map->flat_without_first[i]),
                          SPLAT(map->excess[i]), SPLAT(map->inverse_sum[i])};
}

// Adds the upstream gradients of token i's indices after the first to the room's `sums`, where its
// column's strips will find them. So they need no order. Returns the target's sum.
static real spread_later_picks(const token_group* g, int i, later_room room) {
  const fo_rules* r = g->rules;
  const int64_t spacing = g->walk->across ? LANES : 1;
  real* const sums = (real*)room.sums + (g->walk->across ? i : 0);
  char* at[OPERANDS];
  single_token(g, i, at);
  for (int64_t pick = 1; pick < r->extras.picks; ++pick) {
    const int64_t place = named_place(r, at, pick);
    if (place < 0) continue;
    fo_long_sum sum = {sums[place * spacing], room.lost[place]};
    fo_add_term(&sum, fo_upstream(r, at, FO_PICKED, pick));
    sums[place * spacing] = sum.sum;
    room.lost[place] = sum.lost;
  }
  for (int64_t pick = 1; pick < r->extras.picks; ++pick) {
    const int64_t place = named_place(r, at, pick);
    if (place < 0) continue;
    sums[place * spacing] = fo_total_of((fo_long_sum){sums[place * spacing], room.lost[place]});
    room.lost[place] = 0;
  }
  return g->targets.places[i] < 0 ? 0 : sums[g->targets.places[i] * spacing];
}

static void differentiate_group(const token_group* g, lane_token_stats stats, later_room room) {
  const fo_rules* r = g->rules;
  const bool across = g->walk->across;
  const lane_token_map map = map_of(g, stats);
  const lane_targets t = read_targets(g);  // which a gradient in place writes over
  const vec counted = if_counted(g, SPLAT(1));
  vec of_scale = SPLAT(0);
  real repeated[LANES] = {0};
  for (int i = 0; i < columns_of(g); ++i) {
    const token_column c = column_of(g, i);
    for (int k = i; room.sums && k < i + c.count; ++k) {
      if (counted[k] != 0) repeated[k] = spread_later_picks(g, k, room);
    }
    const vec added = differentiate_column(&c, across ? map : map_of_lane(&map, i),
                                           across ? counted : SPLAT(counted[i]), room.sums);
    if (across) {
      of_scale = added;
    } else if (r->extras.scale_gradient) {
      of_scale[i] = sum_of_lanes(added);
    }
  }
  if (r->has[FO_GRADIENT]) {
    vec gradients = lane_named_gradient(&map, t.score, true, load_whole((const char*)repeated));
    if (r->smooths) gradients = lane_smoothed(&map, gradients, g->tokens.weight);
    gradients = CHOOSE(t.is_kept != 0, gradients * t.slope * g->tokens.scale, SPLAT(0));
    WITH_DTYPE(r->dtype[FO_GRADIENT], write_at_targets, g, gradients);
  }
  if (!r->extras.scale_gradient) return;
  const vec added = lane_scale_term(map.first * t.slope, t.logit);
  of_scale = if_counted(g, of_scale + CHOOSE(t.is_kept != 0, added, SPLAT(0)));
  write_vector(r->extras.scale_gradient + g->start.offset[FO_TOKEN_STATS],
               g->walk->line->stride[FO_TOKEN_STATS], REAL_DTYPE, g->count, of_scale);
}

#endif
