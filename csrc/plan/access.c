// Finds the widest accesses that a job's dtypes, strides and addresses allow.
#include "plan/planner.h"

// They are the first operands: see core/layout.h.
static int stream_count(const fo_planner* planner) { return 1 + planner->inputs; }

static bool has_many_dims(const fo_operands* operands) {
  return operands->layout.kept_count + operands->layout.reduced_count > FO_FEW_DIMS;
}

// One 16- or 32-bit dtype throughout, and no option that needs the general tile.
static bool is_uniform(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  if (operands->wide || has_many_dims(operands) || planner->has_general_options) return false;
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (fo_has(operands, stream) && operands->dtype[stream] != operands->dtype[FO_INPUT])
      return false;
  }
  return true;
}

bool fo_is_plain(const fo_planner* planner) { return !planner->has_options && is_uniform(planner); }

// The bits in which the start of a run along `along` can differ between `operand` and `other`,
// or from zero if `other` is FO_NO_OPERAND.
static uint64_t start_bits(const fo_operands* operands, const fo_dim* along, int operand,
                           int other) {
  const fo_layout* layout = &operands->layout;
  const bool alone = other == FO_NO_OPERAND;
  uint64_t bits =
      (uintptr_t)operands->data[operand] - (alone ? 0 : (uintptr_t)operands->data[other]);
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const fo_dim* dim =
        d < layout->kept_count ? &layout->kept[d] : &layout->reduced[d - layout->kept_count];
    if (dim != along) bits |= (uint64_t)(dim->stride[operand] - (alone ? 0 : dim->stride[other]));
  }
  return bits;
}

static bool is_dense_along(const fo_operands* operands, const fo_dim* along, int operand) {
  return along->stride[operand] == fo_itemsize(operands->dtype[operand]);
}

static bool has_aligned_packs(const fo_operands* operands, const fo_dim* along, int operand,
                              int width) {
  const int64_t bytes =
      fo_min((int64_t)width * fo_itemsize(operands->dtype[operand]), FO_VECTOR_BYTES);
  return is_dense_along(operands, along, operand) && (along->size & (width - 1)) == 0 &&
         (start_bits(operands, along, operand, FO_NO_OPERAND) & (uint64_t)(bytes - 1)) == 0;
}

// Whether the streams are all dense and reach a 16-byte boundary at the same elements.
static bool streams_are_in_step(const fo_planner* planner, const fo_dim* along) {
  const fo_operands* operands = planner->operands;
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (!fo_has(operands, stream)) continue;
    if (!is_dense_along(operands, along, stream)) return false;
    if (start_bits(operands, along, stream, FO_INPUT) % FO_VECTOR_BYTES != 0) return false;
  }
  return true;
}

bool fo_is_one_dense_run(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  const fo_layout* layout = &operands->layout;
  if (!fo_is_plain(planner) || layout->segments != 1) return false;
  const fo_dim* axis = &layout->reduced[0];
  const bool has_inner = !is_dense_along(operands, axis, FO_INPUT);
  if (axis->size < 2 || layout->kept_count != 1 + has_inner) return false;
  const int64_t itemsize = fo_itemsize(operands->dtype[FO_INPUT]);
  const int64_t axis_stride = has_inner ? layout->kept[0].size * itemsize : itemsize;
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (!fo_has(operands, stream)) continue;
    if ((uintptr_t)operands->data[stream] % FO_VECTOR_BYTES != 0) return false;
    if (has_inner && !is_dense_along(operands, &layout->kept[0], stream)) return false;
    if (axis->stride[stream] != axis_stride) return false;
    if (layout->kept[has_inner].stride[stream] != axis_stride * axis->size) return false;
  }
  return true;
}

static int vector_width(const fo_operands* operands) {
  return FO_VECTOR_BYTES / fo_itemsize(operands->dtype[FO_INPUT]);
}

static bool allows(const fo_planner* planner, fo_access access) {
  return fo_may_use(planner->request, access) && fo_is_plain(planner);
}

static void set_access(fo_plan* plan, fo_access access, int width, int depth) {
  plan->access = access;
  plan->width = width;
  plan->depth = depth;
}

// Returns whether packs are made of neighbours. If not, neighbouring threads take neighbouring
// elements, which coalesces at any alignment.
static bool set_general_access(const fo_planner* planner, const fo_dim* along, fo_plan* plan) {
  const fo_operands* operands = planner->operands;
  const bool wide =
      operands->wide || has_many_dims(operands) || planner->request->access == FO_WIDE;
  set_access(plan, wide ? FO_WIDE : FO_GENERAL, FO_SCALAR_WIDTH, FO_GENERAL_DEPTH(wide));
  if (along->size % FO_SCALAR_WIDTH != 0) return false;
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (along->stride[stream] == 0) continue;
    if (!has_aligned_packs(operands, along, stream, FO_SCALAR_WIDTH)) return false;
  }
  return true;
}

static void set_forms(const fo_operands* operands, const fo_dim* along, bool neighbours,
                      fo_plan* plan) {
  for (int operand = 0; operand < operands->layout.family.operands; ++operand) {
    if (along->stride[operand] == 0) {
      plan->form[operand] = FO_REPEATED;
    } else if (neighbours && has_aligned_packs(operands, along, operand, plan->width)) {
      plan->form[operand] = FO_CONTIGUOUS;
    }
  }
}

static bool allows_scaled(const fo_planner* planner, const fo_dim* axis) {
  const fo_operands* operands = planner->operands;
  if (!fo_may_use(planner->request, FO_SCALED) || !is_uniform(planner)) return false;
  return planner->mask == FO_NO_OPERAND ||
         (has_aligned_packs(operands, axis, planner->mask, vector_width(operands)) &&
          has_aligned_packs(operands, axis, FO_INPUT, vector_width(operands)));
}

bool fo_has_vector_columns(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  const fo_dim* line = &operands->layout.kept[0];
  return allows(planner, FO_VECTOR) && streams_are_in_step(planner, line) &&
         has_aligned_packs(operands, line, FO_INPUT, vector_width(operands));
}

void fo_plan_row_access(const fo_planner* planner, fo_plan* plan) {
  const fo_operands* operands = planner->operands;
  const fo_dim* axis = &operands->layout.reduced[0];
  const bool plain = allows(planner, FO_VECTOR);
  bool neighbours = true;
  if ((plain || allows_scaled(planner, axis)) && streams_are_in_step(planner, axis)) {
    set_access(plan, plain ? FO_VECTOR : FO_SCALED, vector_width(operands), FO_VECTOR_DEPTH);
    plan->peel = has_aligned_packs(operands, axis, FO_INPUT, plan->width) ? 0 : plan->width;
  } else {
    neighbours = set_general_access(planner, axis, plan);
  }
  set_forms(operands, axis, neighbours, plan);
  plan->spacing = neighbours ? 1 : 0;  // 0 until the team's size is known
  plan->units = operands->layout.slices;
  plan->units_per_line = operands->layout.kept[0].size;
}

void fo_plan_column_access(const fo_planner* planner, fo_plan* plan) {
  const fo_operands* operands = planner->operands;
  const fo_dim* line = &operands->layout.kept[0];
  bool neighbours = false;
  if (plan->access == FO_SINGLE) {
    set_access(plan, FO_SINGLE, 1, FO_REGISTER_AXIS);
    neighbours = true;
  } else if (fo_has_vector_columns(planner)) {
    set_access(plan, FO_VECTOR, vector_width(operands), FO_VECTOR_DEPTH);
    neighbours = true;
  } else if (allows(planner, FO_SCALAR)) {
    set_access(plan, FO_SCALAR, FO_SCALAR_WIDTH,
               FO_SCALAR_DEPTH(fo_input_itemsize(planner), planner->inputs));
  } else {
    neighbours = set_general_access(planner, line, plan);
  }
  set_forms(operands, line, neighbours, plan);
  plan->units_per_line = fo_ceil_div(line->size, plan->width);
  plan->spacing = neighbours ? 1 : plan->units_per_line;
  if (!neighbours && line->size >= FO_WARP_SPACED_COLUMNS) {
    plan->spacing = FO_WARP;
    plan->units_per_line = fo_ceil_div(plan->units_per_line, FO_WARP) * FO_WARP;
  }
  plan->units = operands->layout.slices / line->size * plan->units_per_line;
}
