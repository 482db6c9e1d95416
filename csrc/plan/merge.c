#include "plan/merge.h"

#include "plan/planner.h"

enum { WIDEST_PACK = 8 };

// The most neighbouring values, up to WIDEST_PACK, that every state can move in aligned packs.
static int64_t aligned_width(const fo_merge_job* job, const fo_states* states, int count) {
  int64_t width = job->head % WIDEST_PACK == 0       ? WIDEST_PACK
                  : job->head % FO_SCALAR_WIDTH == 0 ? FO_SCALAR_WIDTH
                                                     : 1;
  if (!states->has_values) return width;
  for (int i = 0; i < (states->pointers_step > 0 ? count : 1); ++i) {
    const int64_t* layout = &job->table[states->layout + i * states->layout_step];
    const int64_t itemsize = fo_itemsize((fo_dtype)layout[FO_VALUES_DTYPE]);
    int64_t bits = job->table[states->pointers + i * states->pointers_step] | states->values_stride;
    for (int d = 0; d < job->ndim; ++d) bits |= layout[FO_ROW_STRIDES + 2 * d];
    if (layout[FO_HEAD_STRIDE] != itemsize) return 1;
    while (bits % fo_min(width * itemsize, FO_VECTOR_BYTES) != 0 && width > 1) width /= 2;
  }
  return width;
}

static void choose_access(const fo_merge_job* job, const fo_plan_request* request,
                          fo_merge_plan* plan) {
  int64_t width =
      fo_min(aligned_width(job, &job->inputs, job->parts), aligned_width(job, &job->merged, 1));
  if (job->op.is_gradient) width = fo_min(width, aligned_width(job, &job->gradients, job->parts));
  plan->aligned = width >= FO_SCALAR_WIDTH;
  const bool uniform =
      job->inputs.layout_step == 0 && job->table[job->inputs.layout + FO_LSE_DTYPE] == FO_F32;
  if (job->wide || request->access == FO_WIDE) {
    plan->access = FO_WIDE;
  } else if (width == WIDEST_PACK && uniform && job->words <= FO_MERGE_TABLE_WORDS &&
             !FO_IS_GENERAL(request->access)) {
    plan->access = FO_VECTOR;
  } else {
    plan->access = FO_GENERAL;
  }
}

static void choose_lanes(const fo_merge_job* job, const fo_limits* limits,
                         const fo_plan_request* request, fo_merge_plan* plan) {
  const int64_t shares = fo_max(fo_ceil_div(job->head, FO_MERGE_SHARE(plan->access == FO_WIDE)), 1);
  if (job->op.is_gradient) {
    const int64_t most = fo_min(fo_ceil_pow2(shares), FO_WARP);
    const bool fills =
        job->rows * most / 2 >= (int64_t)limits->multiprocessors * FO_THREADS_TO_FILL;
    const int64_t lanes = fills && most / 2 >= FO_FEWEST_HEAD_LANES ? most / 2 : most;
    plan->head_lanes = (int)fo_min(fo_ceil_pow2(fo_requested_or(request->lanes, lanes)), FO_WARP);
    return;
  }
  const int64_t to_fill =
      (int64_t)limits->multiprocessors * FO_ENOUGH_MERGE_THREADS / (job->rows * shares);
  const int64_t lanes =
      fo_requested_or(request->lanes, fo_min(to_fill, job->parts / FO_PARTS_A_LANE));
  plan->part_lanes = (int)fo_min(fo_floor_pow2(lanes), FO_MOST_PART_LANES);
  const int64_t rounds = fo_ceil_div(shares, plan->threads / plan->part_lanes);
  plan->head_lanes = (int)fo_ceil_div(shares, rounds);
  // In place, one block must see all of a row's reads of the LSEs end before it writes one.
  if (!job->in_place) plan->splits = (int)fo_min(fo_requested_or(request->splits, rounds), 1 << 16);
}

bool fo_plan_merge(const fo_merge_job* job, const fo_limits* limits, const fo_plan_request* request,
                   fo_merge_plan* plan, fo_error* error) {
  *plan = (fo_merge_plan){.part_lanes = 1, .splits = 1};
  if (limits->multiprocessors == 0) return true;
  plan->threads = fo_block_threads(request, FO_SMALL_BLOCK);
  choose_access(job, request, plan);
  choose_lanes(job, limits, request, plan);
  plan->rows_a_block = plan->threads / plan->part_lanes / plan->head_lanes;
  plan->blocks = fo_ceil_div(job->rows, plan->rows_a_block) * plan->splits;
  if (plan->part_lanes > 1) {
    plan->shared_bytes = plan->threads * FO_MERGE_SHARE(false) * (int)sizeof(float);
  }
  if (job->words > FO_MERGE_TABLE_WORDS)
    plan->workspace_bytes = (size_t)job->words * sizeof(int64_t);
  plan->early_launch = limits->early_launch;
  return plan->blocks <= INT32_MAX ||
         fo_fail(error, FO_ERROR_ARGUMENT, "outputs has %lld rows: too many for one launch",
                 (long long)job->rows);
}
