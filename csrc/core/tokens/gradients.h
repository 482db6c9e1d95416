// From the upstream gradients to those of the logits that indices name, and of the scale. Part of
// core/token_steps.h.

// `lost` is what rounding has taken from the sum.
typedef struct {
  fo_real sum, lost;
} fo_long_sum;

FO_RULE void fo_add_term(fo_long_sum* to, fo_real term) {
  const fo_real sum = to->sum + term;
  const fo_real taken = sum - to->sum;
  to->lost += (to->sum - (sum - taken)) + (term - taken);
  to->sum = sum;
}

FO_RULE fo_real fo_total_of(fo_long_sum of) {
  return of.lost == of.lost ? of.sum + of.lost : of.sum;
}

// Of the indices after the first, as numbers that a team's lanes add up: their upstream gradients,
// and whether any of those is not 0, and whether any names the target again.
typedef struct {
  fo_real upstream, pulls, repeats;
} fo_later_picks;

FO_RULE fo_later_picks fo_sum_later_picks(const fo_rules* r, char* const* at, fo_token token,
                                          int lane, int lanes) {
  fo_later_picks later = {0, 0, 0};
  fo_long_sum sum = {0, 0};
  FO_ROLLED for (int64_t pick = 1 + lane; pick < r->extras.picks; pick += lanes) {
    const int64_t index = fo_index_at(r, at, pick);
    const fo_real upstream = fo_upstream(r, at, FO_PICKED, pick);
    if (fo_is_padding(r, index)) continue;
    fo_add_term(&sum, upstream);
    if (upstream != 0) later.pulls = 1;
    if (index == token.target) later.repeats = 1;
  }
  later.upstream = fo_total_of(sum);
  return later;
}

FO_RULE fo_token_map fo_make_map_with(const fo_rules* r, char* const* at, fo_token token,
                                      fo_token_stats stats, fo_later_picks later) {
  fo_token_map map = fo_open_map(stats);
  if (r->is_loss) {
    fo_map_loss(r, token, stats, &map);
  } else {
    const fo_real first = r->extras.picks > 0 ? fo_upstream(r, at, FO_PICKED, 0) : 0;
    fo_map_logprobs(first, later.upstream, &map);
    const fo_real lse_upstream = fo_upstream(r, at, FO_LSE, 0);
    fo_map_lse_and_entropy(stats, lse_upstream, fo_upstream(r, at, FO_ENTROPY, 0),
                           first == 0 && later.pulls == 0, &map);
  }
  fo_close_map(&map);
  return map;
}

// For a kernel that knows that there is one index at most.
FO_RULE fo_token_map fo_make_map_of_one(const fo_rules* r, char* const* at, fo_token token,
                                        fo_token_stats stats) {
  const fo_later_picks none = {0, 0, 0};
  return fo_make_map_with(r, at, token, stats, none);
}

FO_RULE fo_token_map fo_make_map(const fo_rules* r, char* const* at, fo_token token,
                                 fo_token_stats stats) {
  return fo_make_map_with(r, at, token, stats, fo_sum_later_picks(r, at, token, 0, 1));
}

// The whole gradient of a logit that indices name. `later` sums the upstream gradients of those
// after the first.
FO_RULE fo_real fo_picked_gradient(const fo_rules* r, char* const* at, fo_token token,
                                   const fo_token_map* map, int64_t index, fo_real logit,
                                   fo_real later, fo_real* slope) {
  const fo_real score = fo_score(r, token.scale, logit, slope);
  fo_real gradient = fo_named_gradient(map, score, index == token.target, later);
  if (r->smooths) gradient = fo_smoothed(map, gradient, fo_weight_of(r, at, index));
  return gradient * *slope * token.scale;
}

// Writes it over the one that knew nothing of the indices. Returns what they add to the scale's.
FO_RULE fo_real fo_write_picked_gradient(const fo_rules* r, char* const* at, fo_token token,
                                         const fo_token_map* map, int64_t index, fo_real logit,
                                         fo_real later) {
  fo_real slope;
  const fo_real gradient = fo_picked_gradient(r, at, token, map, index, logit, later, &slope);
  if (r->has[FO_GRADIENT]) {
    fo_write(at[FO_GRADIENT] + (index - r->first_class) * r->gradient_step, r->dtype[FO_GRADIENT],
             gradient);
  }
  return fo_scale_term((later + (index == token.target ? map->first : 0)) * slope, logit);
}

// Whether a later index is the first of those to name its class. If so, sums their upstream
// gradients. Many indices are sorted, so only its neighbours matter.
FO_RULE bool fo_leads_mentions(const fo_rules* r, char* const* at, int64_t pick, int64_t index,
                               fo_real* upstream) {
  const bool sorted = r->extras.picks > FO_MOST_UNSORTED_PICKS;
  fo_long_sum sum = {0, 0};
  FO_ROLLED for (int64_t other = sorted && pick > 1 ? pick - 1 : 1; other < r->extras.picks;
                 ++other) {
    if (fo_index_at(r, at, other) == index) {
      if (other < pick) return false;
      fo_add_term(&sum, fo_upstream(r, at, FO_PICKED, other));
    } else if (sorted && other > pick) {
      break;
    }
  }
  *upstream = fo_total_of(sum);
  return true;
}

// fo_write_picked_gradient for all of a counted token's indices, which the lanes share out. Each
// class is written once. The logits must still be there.
FO_RULE fo_real fo_write_picked_gradients(const fo_rules* r, char* const* at, fo_token token,
                                          const fo_token_map* map, bool repeats_target, int lane,
                                          int lanes) {
  fo_long_sum scale_gradient = {0, 0};
  FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
    const int64_t index = fo_index_at(r, at, pick);
    const int64_t place = fo_place_of(r, index);
    if (place < 0 || fo_is_padding(r, index)) continue;
    const fo_real logit = fo_logit_at(r, at, place);
    fo_real later = 0;
    if (pick == 0 ? repeats_target : !fo_leads_mentions(r, at, pick, index, &later)) continue;
    fo_add_term(&scale_gradient, fo_write_picked_gradient(r, at, token, map, index, logit, later));
  }
  return fo_total_of(scale_gradient);
}

FO_RULE void fo_write_scale_gradient(const fo_rules* r, char* const* at, fo_real gradient) {
  fo_write(r->extras.scale_gradient + fo_stats_offset(r, at), FO_STATS_DTYPE(r), gradient);
}
