#include "plan/head.h"

#include "plan/chunks.h"
#include "plan/tuning.h"

static const int WIDTHS[] = {256, 224, 192};  // that the gradient products are compiled for
enum { WIDTH_COUNT = sizeof WIDTHS / sizeof *WIDTHS, BF16_BYTES = 2 };

static int64_t sums_bytes(const fo_head_demand* d) {
  const int64_t each = (int64_t)(sizeof(fo_head_sum) + (d->has_entropy ? sizeof(float) : 0));
  return FO_BAND * fo_ceil_div(d->classes, FO_LOGITS_WIDTH) * each;
}

static int64_t pulls_bytes(const fo_head_demand* d) {
  return FO_BAND * d->hidden * (int64_t)sizeof(float);
}

static int64_t exponentials_bytes(const fo_head_demand* d) {
  return d->differentiates ? FO_BAND * fo_padded(d->classes, BF16_BYTES) * BF16_BYTES : 0;
}

static int64_t rows_bytes(const fo_head_demand* d) {
  const int64_t numbers = sizeof(fo_head_row) + sizeof(fo_head_logits) + 2 * sizeof(float);
  return FO_BAND * (fo_padded(d->hidden, BF16_BYTES) * BF16_BYTES + numbers);
}

// The sums and the pulls take turns in one place.
static int64_t band_bytes(const fo_head_demand* d) {
  return exponentials_bytes(d) + rows_bytes(d) +
         fo_max(sums_bytes(d), d->differentiates ? pulls_bytes(d) : 0);
}

bool fo_head_fits(const fo_head_demand* demand) {
  fo_head_demand most = *demand;
  most.differentiates = true;
  // The kernels count tokens, classes and tiles in 32 bits.
  const int64_t longest = 1 << 30;
  return demand->tokens > 0 && demand->tokens < longest && demand->classes > 0 &&
         demand->classes < longest / FO_MOST_BANDS && demand->hidden > 0 &&
         demand->hidden % 8 == 0 && demand->hidden < longest / FO_MOST_BANDS / FO_BAND &&
         demand->limit >= band_bytes(&most);
}

static void cut_into_chunks(const fo_head_demand* d, fo_head_plan* plan) {
  const int64_t limit = d->differentiates ? d->limit : fo_min(d->limit, FO_HEAD_SUMS_BYTES);
  const int64_t bands = fo_ceil_div(d->tokens, FO_BAND);
  int64_t fitting = fo_clamp(limit / band_bytes(d), 1, FO_MOST_BANDS);
  int64_t own_bytes = exponentials_bytes(d) + rows_bytes(d);
  plan->sums_in_fp32 = fo_ceil_div(bands, fitting) > FO_HEAD_CHUNKS_IN_BF16;
  if (plan->sums_in_fp32 && d->gradient_bytes > 0 && exponentials_bytes(d) > 0) {
    const int64_t beside = limit / (band_bytes(d) - exponentials_bytes(d));
    const int64_t borrowing =
        fo_min(fo_min(d->gradient_bytes / exponentials_bytes(d), beside), FO_MOST_BANDS);
    plan->borrows = borrowing > fitting;
    if (plan->borrows) fitting = borrowing, own_bytes = rows_bytes(d);
  }
  plan->chunks = fo_ceil_div(bands, fitting);
  plan->most_bands = (int)fo_ceil_div(bands, plan->chunks);
  // What is left lets the pulls be cut into more parts.
  const int64_t left = fo_min(limit - plan->most_bands * own_bytes, FO_HEAD_PULLS_BYTES);
  plan->pull_bands = (int)fo_clamp(left / pulls_bytes(d), plan->most_bands,
                                   (int64_t)plan->most_bands * plan->most_splits);
}

// For a full chunk. A narrower tile loads more for each sum, so it must save a little more than
// time.
static void choose_widths(const fo_head_demand* d, fo_head_plan* plan) {
  fo_head_plan tried = *plan;
  int64_t least_pull = INT64_MAX;
  int64_t least_weight = INT64_MAX;
  for (int i = 0; i < WIDTH_COUNT; ++i) {
    tried.pull_width = WIDTHS[i];
    const fo_tiling tiling =
        fo_pull_tiling(&tried, plan->most_bands, (int)d->classes, (int)d->hidden);
    const int64_t cost = WIDTHS[i] + FO_HEAD_TILE_OVERHEAD;
    const int64_t pull = cost * fo_time_of(&tiling, plan->workers, plan->split_overhead);
    if (pull < least_pull) least_pull = pull, plan->pull_width = WIDTHS[i];
    if (cost * tiling.columns < least_weight)
      least_weight = cost * tiling.columns, plan->weight_width = WIDTHS[i];
  }
}

fo_head_plan fo_plan_head(const fo_head_demand* demand) {
  fo_head_plan plan = {.workers = demand->workers,
                       .logits_group = FO_HEAD_LOGITS_GROUP,
                       .pull_group = FO_HEAD_PULL_GROUP,
                       .weight_group = FO_HEAD_WEIGHT_GROUP,
                       .most_splits = FO_HEAD_MOST_SPLITS,
                       .split_overhead = FO_HEAD_SPLIT_STEPS};
  cut_into_chunks(demand, &plan);
  choose_widths(demand, &plan);
  return plan;
}
