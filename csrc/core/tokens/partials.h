// Partial states, to and from memory. Part of core/token_steps.h.

// The lanes of a team share out the indices, here and in fo_write_results.
FO_RULE void fo_write_partial(const fo_rules* r, char* const* at, fo_token token,
                              fo_token_state others, fo_real target_score, int lane, int lanes) {
  char* const fields = at[FO_TOKEN_STATS];
  if (lane == 0) {
    fo_write(fields + FO_PARTIAL_MAX * r->stats_step, FO_STATS_DTYPE(r), others.max);
    fo_write(fields + FO_PARTIAL_SUM * r->stats_step, FO_STATS_DTYPE(r), others.sum);
    fo_write(fields + FO_PARTIAL_MOMENT * r->stats_step, FO_STATS_DTYPE(r), others.moment);
    fo_write(fields + FO_PARTIAL_MASS * r->stats_step, FO_STATS_DTYPE(r), others.mass);
  }
  FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
    fo_write(fields + (FO_PARTIAL_FIELDS + pick) * r->stats_step, FO_STATS_DTYPE(r),
             pick == 0 ? target_score : fo_picked_score(r, at, token, pick));
  }
}

FO_RULE fo_token_state fo_read_state(const char* fields, int64_t step) {
  const fo_token_state state = {fo_read(fields + FO_PARTIAL_MAX * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_SUM * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_MOMENT * step, FO_STATS_DTYPE(r)),
                                fo_read(fields + FO_PARTIAL_MASS * step, FO_STATS_DTYPE(r))};
  return state;
}

// What fo_write_partial left, with the first index's score.
FO_RULE fo_token_state fo_read_partial(const fo_rules* r, char* const* at, fo_real* target_score) {
  *target_score =
      fo_read(at[FO_TOKEN_STATS] + FO_PARTIAL_FIELDS * r->stats_step, FO_STATS_DTYPE(r));
  return fo_read_state(at[FO_TOKEN_STATS], r->stats_step);
}

FO_RULE fo_token_state fo_merge_partials(const fo_rules* r, char* const* at, fo_token token,
                                         fo_real* target_score) {
  if (r->extras.picks > 0) *target_score = fo_picked_score(r, at, token, 0);
  fo_token_state merged = {-r->highest, 0, 0, 0};
  const int64_t step = r->extras.field_step;
  FO_ROLLED for (int64_t range = 0; range < r->width; ++range) {
    const fo_token_state part = fo_read_state(at[FO_LOGITS] + range * r->class_step, step);
    merged = fo_merge_states(merged, part, r->entropy);
  }
  return merged;
}
