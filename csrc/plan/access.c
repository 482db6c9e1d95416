// Finds the widest accesses that a job's dtypes, strides and addresses allow.
#include "plan/planner.h"

// They are the first operands: see core/layout.h.
static int stream_count(const fo_planner* planner) { return 1 + planner->inputs; }

static bool has_many_dims(const fo_operands* operands) {
  return operands->layout.kept_count + operands->layout.reduced_count > FO_FEW_DIMS;
}

// One 16- or 32-bit dtype throughout, and no option that needs the general tile.
bool fo_is_uniform(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  if (operands->wide || has_many_dims(operands) || planner->has_general_options) return false;
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (fo_has(operands, stream) && operands->dtype[stream] != operands->dtype[FO_INPUT])
      return false;
  }
  return true;
}

bool fo_is_plain(const fo_planner* planner) {
  return !planner->has_options && fo_is_uniform(planner);
}

bool fo_shares_options(const fo_planner* planner, int kept_dims) {
  const fo_layout* layout = &planner->operands->layout;
  for (int d = 0; d < fo_min(kept_dims, layout->kept_count); ++d) {
    const int64_t* stride = layout->kept[d].stride;
    if (planner->mask != FO_NO_OPERAND && stride[planner->mask] != 0) return false;
    if (planner->bias != FO_NO_OPERAND && stride[planner->bias] != 0) return false;
  }
  return fo_is_uniform(planner);
}

// Counting the kept dims, and then the reduced ones.
static const fo_dim* dim_at(const fo_layout* layout, int d) {
  return d < layout->kept_count ? &layout->kept[d] : &layout->reduced[d - layout->kept_count];
}

uint64_t fo_start_bits(const fo_planner* planner, const fo_dim* along, int operand, int other) {
  const fo_operands* operands = planner->operands;
  const fo_layout* layout = &operands->layout;
  const bool alone = other == FO_NO_OPERAND;
  uint64_t bits =
      (uintptr_t)operands->data[operand] - (alone ? 0 : (uintptr_t)operands->data[other]);
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const fo_dim* dim = dim_at(layout, d);
    if (dim != along) bits |= (uint64_t)(dim->stride[operand] - (alone ? 0 : dim->stride[other]));
  }
  return bits;
}

const char* fo_end_of(const fo_planner* planner, int operand) {
  const fo_layout* layout = &planner->operands->layout;
  int64_t bytes = fo_itemsize(planner->operands->dtype[operand]);
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const fo_dim* dim = dim_at(layout, d);
    bytes += (dim->size - 1) * fo_max(dim->stride[operand], 0);
  }
  return planner->operands->data[operand] + bytes;
}

bool fo_is_dense_along(const fo_planner* planner, const fo_dim* along, int operand) {
  return along->stride[operand] == fo_itemsize(planner->operands->dtype[operand]);
}

static bool has_aligned_packs(const fo_planner* planner, const fo_dim* along, int operand,
                              int width) {
  const int64_t bytes =
      fo_min((int64_t)width * fo_itemsize(planner->operands->dtype[operand]), FO_VECTOR_BYTES);
  return fo_is_dense_along(planner, along, operand) && (along->size & (width - 1)) == 0 &&
         (fo_start_bits(planner, along, operand, FO_NO_OPERAND) & (uint64_t)(bytes - 1)) == 0;
}

bool fo_is_in_step(const fo_planner* planner, const fo_dim* along, int operand) {
  return fo_is_dense_along(planner, along, operand) &&
         fo_start_bits(planner, along, operand, FO_INPUT) % FO_VECTOR_BYTES == 0;
}

static bool streams_are_in_step(const fo_planner* planner, const fo_dim* along) {
  for (int stream = 0; stream < stream_count(planner); ++stream) {
    if (fo_has(planner->operands, stream) && !fo_is_in_step(planner, along, stream)) return false;
  }
  return true;
}

static int vector_width(const fo_operands* operands) {
  return FO_VECTOR_BYTES / fo_itemsize(operands->dtype[FO_INPUT]);
}

// For packs across the axis.
static bool allows(const fo_planner* planner, fo_access access, const fo_plan* plan) {
  return fo_may_use(planner->request, access) && (plan->shifts || fo_is_plain(planner));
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
    if (!has_aligned_packs(planner, along, stream, FO_SCALAR_WIDTH)) return false;
  }
  return true;
}

static void set_forms(const fo_planner* planner, const fo_dim* along, bool neighbours,
                      fo_plan* plan) {
  for (int operand = 0; operand < planner->operands->layout.family.operands; ++operand) {
    if (along->stride[operand] == 0) {
      plan->form[operand] = FO_REPEATED;
    } else if (neighbours && has_aligned_packs(planner, along, operand, plan->width)) {
      plan->form[operand] = FO_CONTIGUOUS;
    }
  }
}

static bool allows_scaled(const fo_planner* planner, const fo_dim* axis) {
  const fo_operands* operands = planner->operands;
  if (!fo_may_use(planner->request, FO_SCALED) || !fo_is_uniform(planner)) return false;
  // The general tile sums 32 bits with a bias sooner than a bias can be realigned.
  if (planner->request->access == 0 && planner->bias != FO_NO_OPERAND && !planner->maps &&
      fo_input_itemsize(planner) > 2 &&
      !has_aligned_packs(planner, axis, FO_INPUT, vector_width(operands)) &&
      !fo_is_in_step(planner, axis, planner->bias)) {
    return false;
  }
  if (planner->mask != FO_NO_OPERAND && !fo_is_dense_along(planner, axis, planner->mask))
    return false;
  return planner->bias == FO_NO_OPERAND ||
         (fo_is_dense_along(planner, axis, planner->bias) &&
          operands->dtype[planner->bias] == operands->dtype[FO_INPUT]);
}

bool fo_has_vector_columns(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  const fo_dim* line = &operands->layout.kept[0];
  return fo_may_use(planner->request, FO_VECTOR) && streams_are_in_step(planner, line) &&
         has_aligned_packs(planner, line, FO_INPUT, vector_width(operands));
}

static bool is_out_of_step(const fo_plan* plan, int option) {
  return option != FO_NO_OPERAND && plan->form[option] != FO_CONTIGUOUS;
}

void fo_plan_row_access(const fo_planner* planner, fo_plan* plan) {
  const fo_operands* operands = planner->operands;
  const fo_dim* axis = &operands->layout.reduced[0];
  const bool plain = fo_may_use(planner->request, FO_VECTOR) && fo_is_plain(planner);
  bool neighbours = true;
  if ((plain || allows_scaled(planner, axis)) && streams_are_in_step(planner, axis)) {
    const fo_access with_options = planner->bias == FO_NO_OPERAND ? FO_SCALED : FO_BIASED;
    set_access(plan, plain ? FO_VECTOR : with_options, vector_width(operands), FO_VECTOR_DEPTH);
    plan->peel = has_aligned_packs(planner, axis, FO_INPUT, plan->width) ? 0 : plan->width;
  } else {
    neighbours = set_general_access(planner, axis, plan);
  }
  // After a peeled head, an operand's own alignment says nothing, unless it is the input's.
  set_forms(planner, axis, neighbours && plan->peel == 0, plan);
  if (plan->access == FO_BIASED && fo_is_in_step(planner, axis, planner->bias))
    plan->form[planner->bias] = FO_CONTIGUOUS;
  if (FO_MOVES_VECTORS(plan->access) &&
      (is_out_of_step(plan, planner->mask) || is_out_of_step(plan, planner->bias))) {
    plan->peel = plan->reserve = plan->width;
  }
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
  } else if (allows(planner, FO_VECTOR, plan) && fo_has_vector_columns(planner) &&
             (!plan->shifts || (plan->strategy == FO_REGISTERS &&
                                fo_axis_length(planner) <= FO_SHIFTED_VECTOR_AXIS))) {
    set_access(plan, FO_VECTOR, vector_width(operands), FO_VECTOR_DEPTH);
    neighbours = true;
  } else if (allows(planner, FO_SCALAR, plan)) {
    set_access(plan, FO_SCALAR, FO_SCALAR_WIDTH,
               FO_SCALAR_DEPTH(fo_input_itemsize(planner), planner->inputs));
  } else {
    neighbours = set_general_access(planner, line, plan);
  }
  set_forms(planner, line, neighbours, plan);
  plan->units_per_line = fo_ceil_div(line->size, plan->width);
  plan->spacing = neighbours ? 1 : plan->units_per_line;
  if (!neighbours && line->size >= FO_WARP_SPACED_COLUMNS) {
    plan->spacing = FO_WARP;
    plan->units_per_line = fo_ceil_div(plan->units_per_line, FO_WARP) * FO_WARP;
  }
  plan->units = operands->layout.slices / line->size * plan->units_per_line;
}
