#include "plan/head.h"

#include "plan/chunks.h"
#include "plan/tuning.h"

#define LIST(width) width,
static const int WIDTHS[] = {FO_GRADIENT_WIDTHS(LIST)};
enum { WIDTH_COUNT = sizeof WIDTHS / sizeof *WIDTHS, BF16_BYTES = 2 };

int64_t fo_exponentials_bytes(int64_t classes, int bands) {
  return (int64_t)bands * FO_BAND * fo_ceil_div(classes, FO_STEP) * FO_STEP * BF16_BYTES;
}

// These are all for one band.
static int64_t tiles_bytes(const fo_head_demand* d, size_t each) {
  return FO_BAND * fo_ceil_div(d->classes, FO_LOGITS_WIDTH) * (int64_t)each;
}

static int64_t pulls_bytes(const fo_head_demand* d) {
  return FO_BAND * d->hidden * (int64_t)sizeof(float);
}

static int64_t lasting_bytes(const fo_head_demand* d) {
  const int64_t numbers =
      sizeof(fo_head_row) + sizeof(fo_head_map) + sizeof(fo_head_logits) + sizeof(float);
  const int64_t states = fo_padded(fo_max(d->hidden, d->weighted_columns), BF16_BYTES);
  return fo_exponentials_bytes(d->classes, d->differentiates) +
         tiles_bytes(d, d->has_scale_terms ? sizeof(float) : 0) +
         FO_BAND * (states * BF16_BYTES + numbers);
}

// The tiles' sums, with their other fields, and the pulls take turns in one place.
static int64_t band_bytes(const fo_head_demand* d) {
  return lasting_bytes(d) +
         fo_max(tiles_bytes(d, sizeof(fo_head_sum) + d->tile_fields * sizeof(float)),
                d->differentiates ? pulls_bytes(d) : 0);
}

bool fo_head_fits(const fo_head_demand* demand) {
  fo_head_demand most = *demand;
  most.differentiates = true;
  most.tile_fields = FO_TILE_SCALE_TERM;
  most.has_scale_terms = true;
  most.weighted_columns = demand->hidden + FO_FACTOR_COLUMNS;
  // The kernels count tokens, classes and tiles in 32 bits.
  const int64_t longest = 1 << 30;
  const int64_t most_picks = fo_max(FO_HEAD_FEW_PICKS, demand->classes / FO_HEAD_CLASSES_A_PICK);
  return demand->tokens > 0 && demand->tokens < longest && demand->classes > 0 &&
         demand->classes < longest / FO_MOST_BANDS && demand->hidden > 0 &&
         demand->hidden % 8 == 0 && demand->hidden < longest / FO_MOST_BANDS / FO_BAND &&
         demand->picks > 0 && demand->picks <= most_picks && demand->limit >= band_bytes(&most);
}

// The size of as few parts as hold `count`, as even as can be.
static int64_t even_part(int64_t count, int64_t most) {
  return fo_ceil_div(count, fo_ceil_div(count, most));
}

static void cut_into_chunks(const fo_head_demand* d, fo_head_plan* plan) {
  const int64_t limit = d->differentiates ? d->limit : fo_min(d->limit, FO_HEAD_SUMS_BYTES);
  const int64_t room =
      d->kept_bytes ? d->kept_bytes / fo_exponentials_bytes(d->classes, 1) : limit / band_bytes(d);
  const int64_t fitting = fo_clamp(room, 1, FO_MOST_BANDS);
  plan->range_tokens = d->tokens;
  plan->holds_blocks = d->block_tokens && fitting * FO_BAND >= fo_min(d->tokens, d->block_tokens);
  if (plan->holds_blocks && fitting * FO_BAND < d->tokens) {
    const int64_t blocks = fo_ceil_div(d->tokens, d->block_tokens);
    plan->range_tokens = even_part(blocks, fitting * FO_BAND / d->block_tokens) * d->block_tokens;
  }
  const int64_t bands = fo_ceil_div(plan->range_tokens, FO_BAND);
  plan->chunks = fo_ceil_div(bands, fitting);
  plan->most_bands = (int)even_part(bands, fitting);
  // What is left lets the pulls be cut into more parts.
  const int64_t left = limit - plan->most_bands * lasting_bytes(d);
  plan->pull_bands = (int)fo_clamp(left / pulls_bytes(d), plan->most_bands,
                                   (int64_t)plan->most_bands * plan->most_splits);
}

static fo_head_summing summing_of(const fo_head_demand* d, const fo_head_plan* plan) {
  const int64_t chunks = plan->chunks * fo_ceil_div(d->tokens, plan->range_tokens);
  if (chunks <= FO_HEAD_CHUNKS_IN_BF16) return FO_SUM_IN_BF16;
  return chunks <= FO_HEAD_CHUNKS_RUNNING ? FO_SUM_RUNNING : FO_SUM_IN_FP32;
}

static fo_tiling pulls_of_full_chunk(const fo_head_demand* d, const fo_head_plan* plan) {
  fo_tiling tiling = fo_pull_tiling(plan, plan->most_bands, (int)d->classes, (int)d->hidden);
  tiling.splits = fo_pull_splits(plan, &tiling);
  return tiling;
}

// Both are for a full chunk. A narrower tile loads more for each sum.
static int64_t pull_cost(const fo_head_demand* d, fo_head_plan plan, int width) {
  plan.pull_width = width;
  const fo_tiling tiling = pulls_of_full_chunk(d, &plan);
  const int64_t step = fo_ceil_div(width, FO_HEAD_PULL_GRAIN) * FO_HEAD_PULL_GRAIN;
  const bool waits_for_loads = width > FO_LOGITS_WIDTH && step < FO_HEAD_NARROWEST_OF_FOUR_BOXES;
  return ((waits_for_loads ? FO_HEAD_NARROWEST_OF_FOUR_BOXES : step) + FO_HEAD_TILE_OVERHEAD) *
         fo_time_of(&tiling, plan.workers, plan.split_overhead);
}

static int64_t weight_cost(const fo_head_demand* d, fo_head_plan plan, int width) {
  const int epilogue = plan.summing == FO_SUM_IN_BF16 ? FO_HEAD_ADD_STEPS : FO_HEAD_RUNNING_STEPS;
  const int steps = plan.most_bands * FO_BAND / FO_STEP + (width > FO_LOGITS_WIDTH ? epilogue : 0);
  return (width + FO_HEAD_TILE_OVERHEAD) * fo_ceil_div(d->weighted_columns, width) * steps;
}

static int cheapest_width(const fo_head_demand* d, const fo_head_plan* plan,
                          int64_t cost(const fo_head_demand*, fo_head_plan, int)) {
  int best = 0;
  int64_t least = INT64_MAX;
  for (int i = 0; i < WIDTH_COUNT; ++i) {
    const int64_t own = cost(d, *plan, WIDTHS[i]);
    if (own < least) least = own, best = WIDTHS[i];
  }
  return best;
}

static void choose_groups(const fo_head_demand* d, fo_head_plan* plan) {
  const int64_t resident = FO_HEAD_RESIDENT_BYTES / (FO_BAND * d->hidden * BF16_BYTES);
  plan->logits_group = (int)even_part(plan->most_bands, fo_max(resident, FO_HEAD_SQUARE_GROUP));
  plan->pull_group = (int)even_part(plan->most_bands, FO_HEAD_SQUARE_GROUP * 3 / 2);
  plan->weight_group = resident >= plan->most_bands ? 1 : FO_HEAD_SQUARE_GROUP;
}

fo_head_plan fo_plan_head(const fo_head_demand* demand) {
  fo_head_plan plan = {.workers = demand->workers,
                       .most_splits = FO_HEAD_MOST_SPLITS,
                       .split_overhead = FO_HEAD_SPLIT_STEPS};
  cut_into_chunks(demand, &plan);
  choose_groups(demand, &plan);
  plan.summing = summing_of(demand, &plan);
  plan.pull_width = cheapest_width(demand, &plan, pull_cost);
  const int64_t used = (int64_t)plan.most_bands * pulls_of_full_chunk(demand, &plan).splits;
  plan.pull_bands =
      (int)fo_min(plan.pull_bands, fo_max(used, FO_HEAD_PULLS_BYTES / pulls_bytes(demand)));
  plan.pull_lead = demand->hidden > FO_HEAD_UNPACED_HIDDEN ? FO_HEAD_PULL_LEAD : 0;
  plan.weight_width = cheapest_width(demand, &plan, weight_cost);
  return plan;
}

// The weights' bytes that a call moves, for each class. A chunk adds to the weight's gradient.
static int64_t weights_traffic(const fo_head_demand* d, int64_t teacher_hidden, int64_t stored) {
  const int64_t bands = fo_ceil_div(d->tokens, FO_BAND);
  const int64_t chunk = even_part(bands, fo_clamp(d->limit / band_bytes(d), 1, FO_MOST_BANDS));
  return fo_ceil_div(bands, chunk) * (fo_ceil_div(chunk, stored) * (d->hidden + teacher_hidden) +
                                      (d->differentiates ? 3 * d->hidden : 0));
}

int fo_plan_soft_head(const fo_head_demand* demand, int64_t teacher_hidden, fo_head_plan* plan,
                      fo_head_plan* teacher_plan) {
  fo_head_demand teacher = *demand;
  teacher.hidden = teacher_hidden > 0 ? teacher_hidden : demand->hidden;
  teacher.differentiates = teacher.has_scale_terms = false;
  const int64_t logits = FO_BAND * (int64_t)sizeof(float) *
                         (fo_padded(demand->classes, sizeof(float)) +
                          2 * fo_ceil_div(demand->classes, FO_LOGITS_WIDTH));
  const int64_t each = teacher_hidden > 0 ? 2 * logits + lasting_bytes(&teacher) : logits;
  fo_head_demand left = *demand;
  int64_t best = 0;
  int64_t least = INT64_MAX;
  for (int64_t stored = 1; stored <= FO_MOST_BANDS && fo_head_fits(&teacher); ++stored) {
    left.limit = demand->limit - stored * each;
    if (!fo_head_fits(&left)) break;
    const int64_t traffic = weights_traffic(&left, teacher_hidden, stored);
    if (traffic < least) least = traffic, best = stored;
  }
  if (best == 0) return 0;
  left.limit = demand->limit - best * each;
  *plan = fo_plan_head(&left);
  *teacher_plan = (fo_head_plan){.workers = plan->workers,
                                 .most_bands = (int)even_part(plan->most_bands, best)};
  choose_groups(&teacher, teacher_plan);
  return teacher_plan->most_bands;
}
