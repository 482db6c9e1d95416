// The results, and the stats that backward reads. Part of core/token_steps.h.

FO_RULE void fo_write_stats(const fo_rules* r, char* const* at, fo_token_stats stats) {
  fo_write(at[FO_TOKEN_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r), stats.max);
  fo_write(at[FO_TOKEN_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r), stats.excess);
  if (r->entropy || r->smooths) {
    fo_write(at[FO_TOKEN_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r),
             r->entropy ? stats.moment : stats.mass);
  }
}

FO_RULE fo_token_stats fo_read_stats(const fo_rules* r, char* const* at) {
  fo_token_stats stats = {
      fo_read(at[FO_TOKEN_STATS] + FO_STAT_MAX * r->stats_step, FO_STATS_DTYPE(r)),
      fo_read(at[FO_TOKEN_STATS] + FO_STAT_EXCESS * r->stats_step, FO_STATS_DTYPE(r)), 0, 0};
  if (r->entropy || r->smooths) {
    stats.moment = stats.mass =
        fo_read(at[FO_TOKEN_STATS] + FO_STAT_EXTRA * r->stats_step, FO_STATS_DTYPE(r));
  }
  return stats;
}

// Returns what lane 0 adds to a mean or a sum.
FO_RULE fo_token_total fo_write_results(const fo_rules* r, char* const* at, fo_token token,
                                        fo_token_state others, fo_real target_score, int lane,
                                        int lanes) {
  fo_token_total total = {0, 0};
  if (lane > 0 && lane >= r->extras.picks) return total;
  const fo_token_stats stats = fo_add_target(r, token, others, target_score);
  const fo_token_logs logs = fo_take_logs(stats);
  if (lane == 0 && r->has[FO_TOKEN_STATS]) fo_write_stats(r, at, stats);
  if (!r->is_loss) {
    if (lane == 0) fo_write(at[FO_LSE], FO_STATS_DTYPE(r), token.counted ? logs.lse : 0);
    if (lane == 0 && r->entropy)
      fo_write(at[FO_ENTROPY], FO_STATS_DTYPE(r), token.counted ? fo_entropy(stats, logs) : 0);
    FO_ROLLED for (int64_t pick = lane; pick < r->extras.picks; pick += lanes) {
      fo_real logprob = 0;
      if (token.counted && pick == 0) {
        logprob = fo_logprob(stats, logs, target_score);
      } else if (token.counted && !fo_is_padding(r, fo_index_at(r, at, pick))) {
        logprob = fo_logprob(stats, logs, fo_picked_score(r, at, token, pick));
      }
      fo_write(at[FO_PICKED] + pick * r->extras.picked_step, FO_STATS_DTYPE(r), logprob);
    }
    return total;
  }
  if (token.counted) {
    total.weight = token.weight;
    total.loss = fo_loss(r, token, stats, logs, target_score);
  }
  if (r->has[FO_TOKEN_WEIGHT] && r->has[FO_TOKEN_STATS]) {
    fo_write(at[FO_TOKEN_STATS] + (r->extras.stats_fields - 1) * r->stats_step, FO_STATS_DTYPE(r),
             total.loss);
  }
  if (token.counted) total.loss = fo_times_token_weight(r, at, total.loss);
  if (r->has[FO_PICKED]) fo_write(at[FO_PICKED], r->dtype[FO_PICKED], total.loss);
  return total;
}

// With no token counted, the mean is NaN.
FO_RULE void fo_write_total(const fo_rules* r, double loss, double weight) {
  if (r->extras.divisor) fo_write(r->extras.divisor, FO_STATS_DTYPE(r), (fo_real)weight);
  fo_write(r->extras.total, r->dtype[FO_PICKED], (fo_real)(r->averages ? loss / weight : loss));
}
