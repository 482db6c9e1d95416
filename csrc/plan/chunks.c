#include "plan/chunks.h"

#include "core/integers.h"
#include "plan/plan.h"
#include "plan/tuning.h"

static int64_t round_up(int64_t value, int64_t multiple) {
  return fo_ceil_div(value, multiple) * multiple;
}

int64_t fo_padded(int64_t columns, int itemsize) {
  return round_up(columns, FO_ROW_ALIGNMENT / itemsize);
}

int64_t fo_aligned_classes(int64_t classes, int itemsize) {
  const int64_t rounded = classes - classes % (FO_ROW_ALIGNMENT / itemsize);
  return rounded > 0 && classes * itemsize % FO_VECTOR_BYTES != 0 ? rounded : classes;
}

bool fo_sums_in_place(const fo_chunk_plan* plan, fo_dtype dtype) {
  if (dtype == FO_BF16) return plan->count <= FO_MOST_CHUNKS_SUMMED_IN_BF16;
  return dtype != FO_F16 || plan->count <= 1;
}

int64_t fo_product_depth(int64_t depth, fo_dtype dtype, bool tf32) {
  return dtype == FO_F32 && !tf32 ? fo_min(depth, FO_DEEPEST_FP32_SUM) : depth;
}

int64_t fo_count_blocks(const fo_blocks* blocks) {
  return fo_max(fo_ceil_div(blocks->tokens, blocks->size), 1);
}

static int64_t block_end(const fo_blocks* blocks, int64_t block) {
  return blocks->ends ? blocks->ends[block] : fo_min((block + 1) * blocks->size, blocks->tokens);
}

int64_t fo_blocks_within(const fo_blocks* blocks, int64_t taken) {
  int64_t low = 0;
  int64_t high = fo_count_blocks(blocks);
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (block_end(blocks, middle) <= taken) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

int64_t fo_chunk_end(const fo_chunk_plan* plan, int64_t start) {
  if (!plan->blocks) return fo_min(start + plan->size, plan->tokens);
  return block_end(plan->blocks, fo_blocks_within(plan->blocks, start + plan->fitting) - 1);
}

static int64_t bytes_a_token(const fo_chunk_job* job) {
  const int rows = 1 + job->widens_logits + job->keeps_logits;  // in the products' dtype
  const int64_t logits = fo_padded(job->classes, job->itemsize) * rows;
  const int64_t bytes = (logits + fo_padded(job->hidden, job->itemsize)) * job->itemsize;
  // A product may write the input's gradient in fp32.
  return job->teacher_bytes + bytes +
         (job->stages_input_gradient ? job->hidden * fo_max(job->itemsize, 4) : 0);
}

static void cut_evenly(fo_chunk_plan* plan) {
  const int64_t tiles = FO_FEWEST_ROUNDED_TILES;
  const int64_t tile = plan->fitting >= tiles * FO_PRODUCT_TILE         ? FO_PRODUCT_TILE
                       : plan->fitting >= tiles * FO_SMALL_PRODUCT_TILE ? FO_SMALL_PRODUCT_TILE
                                                                        : 1;
  plan->count = fo_ceil_div(plan->tokens, plan->fitting / tile * tile);
  const int64_t even = fo_ceil_div(plan->tokens, fo_max(plan->count, 1));
  plan->size = fo_min(round_up(even, tile), plan->tokens);
}

// Each chunk has as many whole blocks as fit.
static void cut_at_blocks(fo_chunk_plan* plan) {
  for (int64_t start = 0; start < plan->tokens; ++plan->count) {
    const int64_t end = fo_chunk_end(plan, start);
    plan->size = fo_max(plan->size, end - start);
    start = end;
  }
}

fo_chunk_plan fo_plan_chunks(const fo_chunk_job* job) {
  fo_chunk_plan plan = {.bytes_a_token = bytes_a_token(job), .tokens = job->tokens};
  const int64_t limit = fo_max(job->limit, plan.bytes_a_token);
  const int64_t spare = fo_min(limit / FO_PRODUCT_SHARE, limit - plan.bytes_a_token);
  plan.product_bytes = fo_min(spare, FO_MOST_PRODUCT_BYTES) / 1024 * 1024;
  plan.fitting = fo_max((limit - plan.product_bytes) / fo_max(plan.bytes_a_token, 1), 1);
  if (job->blocks && plan.fitting >= fo_min(job->tokens, job->blocks->size)) {
    plan.blocks = job->blocks;
    cut_at_blocks(&plan);
  } else {
    cut_evenly(&plan);
  }
  return plan;
}
