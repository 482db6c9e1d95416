// What describes a token's scores, beside its results. Part of core/token_steps.h.

// Over all of a range's classes, the target included. What no detail asks for may hold anything.
// Only a kernel that heeds a mask need count.
typedef struct {
  fo_real best;
  int64_t argmax;  // the first place that has the best score
  fo_token_sums sums;
} fo_token_details;

// A partial state's last fields. A class's number takes two, which are exact in fp32.
enum {
  FO_DETAIL_BEST,
  FO_DETAIL_HIGH_CLASS,
  FO_DETAIL_LOW_CLASS,
  FO_DETAIL_MAX,
  FO_DETAIL_SUM,
  FO_DETAIL_MOMENT,
  FO_DETAIL_SQUARES,
  FO_DETAIL_TOTAL,
  FO_DETAIL_COUNT,
};
enum { FO_LOW_CLASS_BITS = 24 };

// Scores that are all -inf or NaN leave the first place.
FO_RULE fo_token_details fo_no_details(const fo_rules* r) {
  const fo_token_details none = {-INFINITY, 0, {-r->highest, 0, 0, 0, 0, 0}};
  return none;
}

FO_RULE void fo_offer_best(fo_token_details* details, fo_real score, int64_t place) {
  if (score > details->best || (score == details->best && place < details->argmax)) {
    details->best = score;
    details->argmax = place;
  }
}

FO_RULE fo_token_details fo_merge_details(fo_token_details a, fo_token_details b) {
  fo_offer_best(&a, b.best, b.argmax);
  a.sums = fo_merge_sums(a.sums, b.sums);
  return a;
}

// For a kernel whose exponentials leave out a target that its range holds.
FO_RULE fo_token_sums fo_add_target_term(const fo_rules* r, fo_token_sums sums, fo_real score) {
  if (score == -INFINITY) return sums;
  const fo_real term = score < INFINITY ? 1 : score;
  const fo_token_sums own = {fmin(score, r->highest), term, 0, term, 0, 0};
  return fo_merge_sums(sums, own);
}

FO_RULE fo_real fo_count_of(const fo_rules* r, fo_token_sums sums) {
  return r->finishes || r->has[FO_CLASS_MASK] ? sums.count : (fo_real)r->width;
}

FO_RULE void fo_write_partial_details(const fo_rules* r, char* const* at,
                                      fo_token_details details) {
  const int64_t step = r->stats_step;
  char* const to = at[FO_TOKEN_STATS] + (FO_PARTIAL_FIELDS + r->extras.picks) * step;
  const int64_t argmax = r->first_class + details.argmax;
  const int64_t high = argmax >> FO_LOW_CLASS_BITS;
  const fo_token_sums sums = details.sums;
  fo_write(to + FO_DETAIL_BEST * step, FO_STATS_DTYPE(r), details.best);
  fo_write(to + FO_DETAIL_HIGH_CLASS * step, FO_STATS_DTYPE(r), (fo_real)high);
  fo_write(to + FO_DETAIL_LOW_CLASS * step, FO_STATS_DTYPE(r),
           (fo_real)(argmax - (high << FO_LOW_CLASS_BITS)));
  fo_write(to + FO_DETAIL_MAX * step, FO_STATS_DTYPE(r), sums.max);
  fo_write(to + FO_DETAIL_SUM * step, FO_STATS_DTYPE(r), sums.sum);
  fo_write(to + FO_DETAIL_MOMENT * step, FO_STATS_DTYPE(r), sums.moment);
  fo_write(to + FO_DETAIL_SQUARES * step, FO_STATS_DTYPE(r), sums.squares);
  fo_write(to + FO_DETAIL_TOTAL * step, FO_STATS_DTYPE(r), sums.total);
  fo_write(to + FO_DETAIL_COUNT * step, FO_STATS_DTYPE(r), fo_count_of(r, sums));
}

// Its argmax is a class of the whole vocabulary.
FO_RULE fo_token_details fo_read_partial_details(const char* from, int64_t step) {
  const fo_real high = fo_read(from + FO_DETAIL_HIGH_CLASS * step, FO_STATS_DTYPE(r));
  const fo_real low = fo_read(from + FO_DETAIL_LOW_CLASS * step, FO_STATS_DTYPE(r));
  const fo_token_details details = {
      fo_read(from + FO_DETAIL_BEST * step, FO_STATS_DTYPE(r)),
      // A rank that could not run sends NaN.
      low == low ? ((int64_t)high << FO_LOW_CLASS_BITS) + (int64_t)low : 0,
      {fo_read(from + FO_DETAIL_MAX * step, FO_STATS_DTYPE(r)),
       fo_read(from + FO_DETAIL_SUM * step, FO_STATS_DTYPE(r)),
       fo_read(from + FO_DETAIL_MOMENT * step, FO_STATS_DTYPE(r)),
       fo_read(from + FO_DETAIL_SQUARES * step, FO_STATS_DTYPE(r)),
       fo_read(from + FO_DETAIL_TOTAL * step, FO_STATS_DTYPE(r)),
       fo_read(from + FO_DETAIL_COUNT * step, FO_STATS_DTYPE(r))}};
  return details;
}

FO_RULE fo_token_details fo_merge_partial_details(const fo_rules* r, char* const* at,
                                                  fo_token token) {
  const int64_t step = r->extras.field_step;
  const char* const from = at[FO_LOGITS] + (FO_PARTIAL_FIELDS + r->extras.picks) * step;
  fo_token_details merged = fo_no_details(r);
  FO_ROLLED for (int64_t range = 0; token.counted && range < r->width; ++range) {
    merged = fo_merge_details(merged, fo_read_partial_details(from + range * r->class_step, step));
  }
  return merged;
}

// From all of the classes. It comes before fo_write_results, which needs the token's `classes`.
FO_RULE void fo_write_details(const fo_rules* r, char* const* at, fo_token* token,
                              fo_token_details details) {
  const fo_token_sums sums = details.sums;
  if (r->extras.counts_classes) {
    token->classes = sums.count;
    if (r->has[FO_TOKEN_STATS])
      fo_write(at[FO_TOKEN_STATS] + FO_STAT_CLASSES * r->stats_step, FO_STATS_DTYPE(r), sums.count);
  }
  char* const* to = r->extras.details;
  const int64_t offset = fo_stats_offset(r, at);
  if (to[FO_ARGMAX_PLACE]) {
    fo_write_index(to[FO_ARGMAX_PLACE] + offset * (int64_t)(sizeof(int64_t) / sizeof(fo_real)),
                   token->counted ? details.argmax : 0);
  }
  if (to[FO_MEAN_LOGIT_PLACE]) {
    fo_write(to[FO_MEAN_LOGIT_PLACE] + offset, FO_STATS_DTYPE(r),
             token->counted ? sums.total / fo_count_of(r, sums) : 0);
  }
  // Neither may pass 0 by a rounding, and NaN must stay.
  if (to[FO_LOG_SUM_SQ_PROBS_PLACE]) {
    const fo_real log_sum = log(sums.squares / sums.sum / sums.sum);
    fo_write(to[FO_LOG_SUM_SQ_PROBS_PLACE] + offset, FO_STATS_DTYPE(r),
             !token->counted || log_sum > 0 ? 0 : log_sum);
  }
  if (to[FO_ENTROPY_PLACE]) {
    const fo_real entropy = log(sums.sum) - sums.moment / sums.sum;
    fo_write(to[FO_ENTROPY_PLACE] + offset, FO_STATS_DTYPE(r),
             !token->counted || entropy < 0 ? 0 : entropy);
  }
}

FO_RULE void fo_deliver_details(const fo_rules* r, char* const* at, fo_token* token,
                                fo_token_details details) {
  if (r->stops_halfway) {
    fo_write_partial_details(r, at, details);
  } else {
    fo_write_details(r, at, token, details);
  }
}

// For backward.
FO_RULE void fo_recall_classes(const fo_rules* r, char* const* at, fo_token* token) {
  if (!r->extras.counts_classes) return;
  token->classes = fo_read(at[FO_TOKEN_STATS] + FO_STAT_CLASSES * r->stats_step, FO_STATS_DTYPE(r));
}
