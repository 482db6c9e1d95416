// Finds the widest accesses that a job's dtypes, strides and addresses allow.
#include <math.h>

#include "core/integers.h"
#include "plan/planner.h"

// Below this many columns, rounding a line up to whole warps would idle too many threads.
enum { WARP_WEAVE_COLUMNS = 8 * FO_WARP * FO_SCALAR_WIDTH };

// The operands with a value for each element that a job without options can have.
static const fo_operand STREAMS[] = {FO_INPUT, FO_OUTPUT, FO_UPSTREAM};
enum { STREAM_COUNT = sizeof STREAMS / sizeof *STREAMS };

static bool has_many_dims(const fo_job* job) {
  return job->layout.kept_count + job->layout.reduced_count > FO_FEW_DIMS;
}

// One 16- or 32-bit dtype throughout, and no option that is a tensor, but for a mask.
static bool is_uniform(const fo_job* job) {
  if (job->wide || has_many_dims(job)) return false;
  if (fo_has(job, FO_SCALE) || fo_has(job, FO_BIAS) || fo_has(job, FO_FACTOR)) return false;
  for (int i = 0; i < STREAM_COUNT; ++i) {
    if (fo_has(job, STREAMS[i]) && job->dtype[STREAMS[i]] != job->dtype[FO_INPUT]) return false;
  }
  return true;
}

bool fo_is_plain(const fo_job* job) {
  return job->scale == 1 && job->factor == 1 && !fo_has(job, FO_MASK) && is_uniform(job);
}

// The bits in which the start of a run along `along` can differ between `operand` and `other`,
// or from zero if `other` is FO_OPERANDS.
static uint64_t start_bits(const fo_job* job, const fo_dim* along, int operand, int other) {
  const fo_layout* layout = &job->layout;
  const bool alone = other == FO_OPERANDS;
  uint64_t bits = (uintptr_t)job->data[operand] - (alone ? 0 : (uintptr_t)job->data[other]);
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const fo_dim* dim =
        d < layout->kept_count ? &layout->kept[d] : &layout->reduced[d - layout->kept_count];
    if (dim != along) bits |= (uint64_t)(dim->stride[operand] - (alone ? 0 : dim->stride[other]));
  }
  return bits;
}

static bool is_dense_along(const fo_job* job, const fo_dim* along, fo_operand operand) {
  return along->stride[operand] == fo_itemsize(job->dtype[operand]);
}

static bool has_aligned_packs(const fo_job* job, const fo_dim* along, fo_operand operand,
                              int width) {
  const int64_t bytes = fo_min((int64_t)width * fo_itemsize(job->dtype[operand]), FO_VECTOR_BYTES);
  return is_dense_along(job, along, operand) && (along->size & (width - 1)) == 0 &&
         (start_bits(job, along, operand, FO_OPERANDS) & (uint64_t)(bytes - 1)) == 0;
}

// Whether the streams are all dense and reach a 16-byte boundary at the same elements.
static bool streams_are_in_step(const fo_job* job, const fo_dim* along) {
  for (int i = 0; i < STREAM_COUNT; ++i) {
    if (!fo_has(job, STREAMS[i])) continue;
    if (!is_dense_along(job, along, STREAMS[i])) return false;
    if (start_bits(job, along, STREAMS[i], FO_INPUT) % FO_VECTOR_BYTES != 0) return false;
  }
  return true;
}

bool fo_is_one_dense_run(const fo_job* job) {
  const fo_layout* layout = &job->layout;
  if (!fo_is_plain(job) || fo_reads_stats(job) || layout->segments != 1) return false;
  const fo_dim* axis = &layout->reduced[0];
  const bool has_inner = !is_dense_along(job, axis, FO_INPUT);
  if (axis->size < 2 || layout->kept_count != 1 + has_inner) return false;
  const int64_t itemsize = fo_itemsize(job->dtype[FO_INPUT]);
  const int64_t axis_stride = has_inner ? layout->kept[0].size * itemsize : itemsize;
  for (int i = 0; i < STREAM_COUNT; ++i) {
    const fo_operand stream = STREAMS[i];
    if (!fo_has(job, stream)) continue;
    if ((uintptr_t)job->data[stream] % FO_VECTOR_BYTES != 0) return false;
    if (has_inner && !is_dense_along(job, &layout->kept[0], stream)) return false;
    if (axis->stride[stream] != axis_stride) return false;
    if (layout->kept[has_inner].stride[stream] != axis_stride * axis->size) return false;
  }
  return true;
}

static int vector_width(const fo_job* job) {
  return FO_VECTOR_BYTES / fo_itemsize(job->dtype[FO_INPUT]);
}

static bool allows(const fo_planner* planner, fo_access access) {
  return planner->request->access <= (int)access && fo_is_plain(planner->job);
}

static void set_access(fo_plan* plan, fo_access access, int width, int depth) {
  plan->access = access;
  plan->width = width;
  plan->depth = depth;
}

// Returns whether packs are made of neighbours. If not, neighbouring threads take neighbouring
// elements, which coalesces at any alignment.
static bool set_general_access(const fo_planner* planner, const fo_dim* along, fo_plan* plan) {
  const fo_job* job = planner->job;
  const bool wide = job->wide || has_many_dims(job) || planner->request->access == FO_WIDE;
  set_access(plan, wide ? FO_WIDE : FO_GENERAL, FO_SCALAR_WIDTH, FO_GENERAL_DEPTH(wide));
  if (along->size % FO_SCALAR_WIDTH != 0) return false;
  for (int i = 0; i < STREAM_COUNT; ++i) {
    if (along->stride[STREAMS[i]] == 0) continue;
    if (!has_aligned_packs(job, along, STREAMS[i], FO_SCALAR_WIDTH)) return false;
  }
  return true;
}

static void set_forms(const fo_job* job, const fo_dim* along, bool neighbours, fo_plan* plan) {
  for (int operand = 0; operand < FO_OPERANDS; ++operand) {
    if (along->stride[operand] == 0) {
      plan->form[operand] = FO_REPEATED;
    } else if (neighbours && has_aligned_packs(job, along, operand, plan->width)) {
      plan->form[operand] = FO_CONTIGUOUS;
    }
  }
}

// A positive scale keeps the order of the elements, and leaves a masked one's -inf as it is.
static bool allows_scaled(const fo_planner* planner, const fo_dim* axis) {
  const fo_job* job = planner->job;
  if (planner->request->access > FO_SCALED || !is_uniform(job)) return false;
  if (!(job->scale > 0 && isfinite(job->scale) && isfinite(job->factor))) return false;
  return !fo_has(job, FO_MASK) || (has_aligned_packs(job, axis, FO_MASK, vector_width(job)) &&
                                   has_aligned_packs(job, axis, FO_INPUT, vector_width(job)));
}

bool fo_has_vector_columns(const fo_planner* planner) {
  const fo_job* job = planner->job;
  const fo_dim* line = &job->layout.kept[0];
  return allows(planner, FO_VECTOR) && streams_are_in_step(job, line) &&
         has_aligned_packs(job, line, FO_INPUT, vector_width(job));
}

void fo_plan_row_access(const fo_planner* planner, fo_plan* plan) {
  const fo_job* job = planner->job;
  const fo_dim* axis = &job->layout.reduced[0];
  const bool plain = allows(planner, FO_VECTOR);
  bool neighbours = true;
  if ((plain || allows_scaled(planner, axis)) && streams_are_in_step(job, axis)) {
    set_access(plan, plain ? FO_VECTOR : FO_SCALED, vector_width(job), FO_VECTOR_DEPTH);
    plan->peel = has_aligned_packs(job, axis, FO_INPUT, plan->width) ? 0 : plan->width;
  } else {
    neighbours = set_general_access(planner, axis, plan);
  }
  set_forms(job, axis, neighbours, plan);
  plan->weave = neighbours ? 1 : 0;  // 0 until the team's size is known
  plan->units = job->layout.slices;
  plan->units_per_line = job->layout.kept[0].size;
}

void fo_plan_column_access(const fo_planner* planner, fo_plan* plan) {
  const fo_job* job = planner->job;
  const fo_dim* line = &job->layout.kept[0];
  bool neighbours = false;
  if (plan->access == FO_SINGLE) {
    set_access(plan, FO_SINGLE, 1, FO_REGISTER_AXIS);
    neighbours = true;
  } else if (fo_has_vector_columns(planner)) {
    set_access(plan, FO_VECTOR, vector_width(job), FO_VECTOR_DEPTH);
    neighbours = true;
  } else if (allows(planner, FO_SCALAR)) {
    set_access(plan, FO_SCALAR, FO_SCALAR_WIDTH,
               FO_SCALAR_DEPTH(fo_itemsize(job->dtype[FO_INPUT]), fo_input_count(job)));
  } else {
    neighbours = set_general_access(planner, line, plan);
  }
  set_forms(job, line, neighbours, plan);
  plan->units_per_line = fo_ceil_div(line->size, plan->width);
  plan->weave = neighbours ? 1 : plan->units_per_line;
  if (!neighbours && line->size >= WARP_WEAVE_COLUMNS) {
    plan->weave = FO_WARP;
    plan->units_per_line = fo_ceil_div(plan->units_per_line, FO_WARP) * FO_WARP;
  }
  plan->units = job->layout.slices / line->size * plan->units_per_line;
}
