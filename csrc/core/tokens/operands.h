// A token's options and indices, and the scores that they name. Part of core/token_steps.h.

FO_RULE int64_t fo_index_at(const fo_rules* r, char* const* at, int64_t pick) {
  return fo_read_index(at[FO_INDEX] + pick * r->extras.index_step, r->dtype[FO_INDEX]);
}

// A token whose first index is such a one is ignored. A later one is 0, and has no gradient.
FO_RULE bool fo_is_padding(const fo_rules* r, int64_t index) {
  return r->ignores && index == r->ignore_index;
}

// Where these logits hold a class, or -1.
FO_RULE int64_t fo_place_of(const fo_rules* r, int64_t index) {
  const uint64_t place = (uint64_t)index - (uint64_t)r->first_class;
  return place < (uint64_t)r->width ? (int64_t)place : -1;
}

FO_RULE bool fo_is_class(const fo_rules* r, int64_t index) {
  return (uint64_t)index < (uint64_t)r->classes;
}

FO_RULE fo_real fo_logit_at(const fo_rules* r, char* const* at, int64_t place) {
  return fo_read(at[FO_LOGITS] + place * r->class_step, r->dtype[FO_LOGITS]);
}

// Only kernels that heed a mask ask.
FO_RULE bool fo_is_masked(const fo_rules* r, char* const* at, int64_t place) {
  return r->has[FO_CLASS_MASK] && place >= 0 && at[FO_CLASS_MASK][place * r->mask_step] == 0;
}

// `index` must be a class.
FO_RULE fo_real fo_weight_of(const fo_rules* r, char* const* at, int64_t index) {
  if (!r->has[FO_CLASS_WEIGHT]) return 1;
  return fo_read(at[FO_CLASS_WEIGHT] + (index - r->first_class) * r->extras.weight_step,
                 r->dtype[FO_CLASS_WEIGHT]);
}

FO_RULE fo_real fo_upstream(const fo_rules* r, char* const* at, int operand, int64_t pick) {
  if (!r->has[operand]) return r->is_loss ? 1 : 0;
  return fo_read(at[operand] + pick * r->extras.picked_step, r->dtype[operand]);
}

FO_RULE fo_real fo_times_token_weight(const fo_rules* r, char* const* at, fo_real value) {
  if (!r->has[FO_TOKEN_WEIGHT]) return value;
  return value * fo_read(at[FO_TOKEN_WEIGHT], r->dtype[FO_TOKEN_WEIGHT]);
}

// The token's place in an array that is laid out as one field of the stats.
FO_RULE int64_t fo_stats_offset(const fo_rules* r, char* const* at) {
  return at[FO_TOKEN_STATS] - r->stats_origin;
}

FO_RULE fo_token fo_open_token(const fo_rules* r, char* const* at) {
  fo_token token = {-1, r->scale, 1, 0, true, r->class_count};
  if (r->extras.picks > 0) {
    token.target = fo_index_at(r, at, 0);
    token.counted = !fo_is_padding(r, token.target);
  }
  if (r->has[FO_TOKEN_SCALE]) token.scale = fo_read(at[FO_TOKEN_SCALE], r->dtype[FO_TOKEN_SCALE]);
  if (!r->is_loss) return token;
  if (r->differentiates) {
    const fo_real divisor = r->extras.divisor ? fo_read(r->extras.divisor, FO_STATS_DTYPE(r)) : 1;
    token.upstream = fo_times_token_weight(r, at, fo_upstream(r, at, FO_PICKED, 0) / divisor);
  }
  if (fo_is_class(r, token.target)) token.weight = fo_weight_of(r, at, token.target);
  return token;
}

FO_RULE fo_real fo_score(const fo_rules* r, fo_real scale, fo_real logit, fo_real* slope) {
  if (r->softcap != 0)
    return fo_capped_score(r, logit, tanh(fo_cap_argument(r, scale, logit)), slope);
  *slope = 1;
  return fo_scaled_score(scale, logit);
}

// The score of an index after the first, or of any when finishing. NaN if it is not here.
FO_RULE fo_real fo_picked_score(const fo_rules* r, char* const* at, fo_token token, int64_t pick) {
  fo_real score = NAN;
  if (r->finishes) {
    const char* field = at[FO_INPUT] + (FO_PARTIAL_FIELDS + pick) * r->extras.field_step;
    FO_ROLLED for (int64_t range = 0; range < r->width; ++range) {
      score = fmax(score, fo_read(field + range * r->class_step, FO_STATS_DTYPE(r)));
    }
    return score;
  }
  fo_real slope;
  const int64_t place = fo_place_of(r, fo_index_at(r, at, pick));
  return place < 0 ? score : fo_score(r, token.scale, fo_logit_at(r, at, place), &slope);
}

// Scores the target's logit. A NaN score stands for a target that is not here, so a true one
// moves to the state.
FO_RULE fo_real fo_target_score(const fo_rules* r, fo_token token, fo_real logit,
                                fo_token_state* others) {
  fo_real slope;
  if (fo_place_of(r, token.target) < 0) return NAN;
  const fo_real score = fo_score(r, token.scale, logit, &slope);
  if (score != score) others->sum = score;
  return score;
}

// In its place, for a target that is masked out. fo_add_target will count its weight.
FO_RULE fo_real fo_masked_target_score(const fo_rules* r, fo_token token, fo_token_state* others) {
  if (r->smooths) others->mass -= token.weight;
  return -INFINITY;
}
