// The fused head's indices after the first. Each takes a dot product for its logit, from which
// forward makes its score, and backward its class's entry of E.
#include "ops/linear/hopper/rows.cuh"

namespace fo {

// These are all for a whole warp.
FO_DEVICE float logit_of(const RowParams& p, int row, int place) {
  float dot = 0;
  for_each_pack(p, [&](int column) {
    dot +=
        dot_of_packs(load_bf16(p.job.states, row, column), load_bf16(p.job.weight, place, column));
  });
  return sum_in_warp(dot) + (p.job.bias ? p.job.bias[place] : 0);
}

FO_DEVICE void write_score(const RowParams& p, const RowToken& own, int row, int pick) {
  const int place = int(R::fo_place_of(&p.rules, R::fo_index_at(&p.rules, own.cursor.at, pick)));
  float slope;
  const float score =
      place < 0 ? NAN : R::fo_score(&p.rules, own.token.scale, logit_of(p, row, place), &slope);
  if (threadIdx.x % FO_WARP == 0)
    store(own.cursor.at[FO_TOKEN_STATS] + (FO_PARTIAL_FIELDS + pick) * p.rules.stats_step, score);
}

FO_DEVICE bool is_first_mention(const RowParams& p, const RowToken& own, int pick, int64_t index) {
  float earlier = 0;
  FO_NO_UNROLL for (int other = threadIdx.x % FO_WARP; other < pick; other += FO_WARP) earlier +=
      float(R::fo_index_at(&p.rules, own.cursor.at, other) == index);
  return sum_in_warp(earlier) == 0;
}

// Anew, since adding to a rounded entry would cancel. Returns what it adds to the scale's gradient.
FO_DEVICE float write_entry(const RowParams& p, const RowToken& own, const R::fo_token_map& map,
                            int row, int pick) {
  const int64_t index = R::fo_index_at(&p.rules, own.cursor.at, pick);
  const int place = int(R::fo_place_of(&p.rules, index));
  if (place < 0 || R::fo_is_padding(&p.rules, index) || !is_first_mention(p, own, pick, index))
    return 0;
  const float logit = logit_of(p, row, place), later = own.later_upstream(p, index);
  float slope;
  const float score = R::fo_score(&p.rules, own.token.scale, logit, &slope);
  if (threadIdx.x % FO_WARP != 0) return 0;
  const float entry = R::fo_named_gradient(&map, score, false, later) * slope;
  if (p.job.exponentials.data) store(entry_of_e(p.job, row, place), round_to<BFloat>(entry));
  return R::fo_scale_term(later * slope, logit);
}

// A block takes a row.
FO_KERNEL(3) void later_indices_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = blockIdx.x, picks = int(p.rules.extras.picks);
  const int first = 1 + threadIdx.x / FO_WARP;
  wait_for_earlier_kernels();
  if (row >= job.status->span.rows) return;
  const RowToken own(p, job.rows[row].token);
  if (job.sums) {
    FO_NO_UNROLL for (int pick = first; pick < picks; pick += kRowsABlock)
        write_score(p, own, row, pick);
    return;
  }
  const R::fo_token_map map = own.map(p);
  float scale_term = 0;
  FO_NO_UNROLL for (int pick = first; pick < picks; pick += kRowsABlock) scale_term +=
      write_entry(p, own, map, row, pick);
  scale_term = Team{1, FO_MAX_THREADS}.all_reduce(scale_term, Add());
  if (threadIdx.x == 0) job.logits[row].scale_term = scale_term;
}

bool take_later_indices(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start_rows<later_indices_kernel>(head->job.states.rows, *head, *where, error);
}

}  // namespace fo
