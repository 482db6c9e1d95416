// Shares a block's shared memory out between a staged box's operands and its lanes' states.
#include <string.h>

#include "plan/staged/boxes.h"

static bool is_staged(const fo_planner* planner, int operand) {
  return fo_has(planner->operands, operand) && (planner->staged >> operand & 1) != 0;
}

static bool is_stream(const fo_planner* planner, int operand) {
  return operand <= planner->inputs && is_staged(planner, operand);
}

// Pads a region until its bank conflicts are bearable. Returns them, and the padding.
static int pad(const fo_planner* planner, int operand, fo_plan* plan, int* padding) {
  const int bearable =
      plan->staging.has_vector_rows ? FO_BEARABLE_VECTOR_CONFLICTS : FO_BEARABLE_CONFLICTS;
  int fewest = INT32_MAX;
  for (int tried = 0; tried <= FO_MOST_PADDING && fewest > bearable; ++tried) {
    if (fo_lay_out_region(planner, operand, tried, plan) == 0) break;
    const int conflicts = fo_bank_conflicts(&plan->staging, operand);
    if (conflicts < fewest) fewest = conflicts, *padding = tried;
  }
  return fewest;
}

static void seat_threads(bool lanes_are_neighbours, fo_staging* staging) {
  staging->lanes_are_neighbours = lanes_are_neighbours;
  staging->neighbours = lanes_are_neighbours ? staging->lanes : fo_divisor_of(staging->slots);
}

// Chooses whether neighbouring threads take neighbouring slices or share one, and the paddings.
static void avoid_conflicts(const fo_planner* planner, fo_plan* plan, int* paddings) {
  int64_t fewest = INT64_MAX;
  bool chosen = false;
  for (int sharing = 0; sharing <= (plan->lanes > 1); ++sharing) {
    seat_threads(sharing, &plan->staging);
    int tried[FO_MAX_OPERANDS] = {0};
    int64_t conflicts = 0;
    for (int operand = 0; operand < FO_MAX_OPERANDS; ++operand) {
      if (is_stream(planner, operand)) conflicts += pad(planner, operand, plan, &tried[operand]);
    }
    if (conflicts >= fewest) continue;
    fewest = conflicts, chosen = sharing;
    memcpy(paddings, tried, sizeof tried);
  }
  seat_threads(chosen, &plan->staging);
}

static int64_t place_states(const fo_planner* planner, fo_plan* plan) {
  fo_staging* staging = &plan->staging;
  const int lane_bytes = FO_STAGED_SLICES * staging->slots * planner->staged_state_bytes;
  const bool unites = planner->sums && plan->lanes > 1;
  const int64_t scratch = planner->needs_scratch ? plan->threads * (int)sizeof(float) : 0;
  staging->totals_offset = (int)fo_max(unites ? plan->lanes * lane_bytes : 0, scratch);
  staging->offer_offset = staging->totals_offset + (unites ? lane_bytes : 0);
  staging->merger_bits = fo_floor_log2(
      fo_min(fo_min(plan->threads / (FO_STAGED_SLICES * staging->slots), plan->lanes), FO_WARP));
  if (plan->join == FO_GRID) plan->workspace_bytes = (size_t)plan->blocks * (size_t)lane_bytes;
  return staging->offer_offset + (plan->join == FO_CLUSTER ? lane_bytes : 0);
}

static bool can_replace_input(const fo_planner* planner, const fo_staging* staging) {
  const fo_region* input = &staging->region[FO_INPUT];
  const fo_region* output = &staging->region[FO_OUTPUT];
  return staging->piece == staging->extent[FO_BOX_AXIS] && fo_lies_as_input(planner) &&
         memcmp(input->step, output->step, sizeof input->step) == 0;
}

bool fo_place_regions(const fo_planner* planner, fo_plan* plan) {
  fo_staging* staging = &plan->staging;
  for (int operand = 0; operand < planner->operands->layout.family.operands; ++operand) {
    fo_region* region = &staging->region[operand];
    region->itemsize = fo_itemsize(planner->operands->dtype[operand]);
    for (int dim = 0; dim < FO_BOX_DIMS; ++dim)
      region->box_stride[dim] = staging->extent[dim] * fo_box_dim(planner, dim)->stride[operand];
  }
  int paddings[FO_MAX_OPERANDS];
  avoid_conflicts(planner, plan, paddings);
  int64_t used = place_states(planner, plan);
  staging->fetched_count = 0;
  for (int operand = 0; operand < planner->operands->layout.family.operands; ++operand) {
    if (!is_staged(planner, operand)) continue;
    fo_region* region = &staging->region[operand];
    const int64_t bytes = fo_lay_out_region(planner, operand, paddings[operand], plan);
    if (bytes == 0) return false;
    if (operand == FO_OUTPUT && can_replace_input(planner, staging)) {
      region->offset = staging->region[FO_INPUT].offset;
      region->buffer_step = staging->region[FO_INPUT].buffer_step;
      continue;
    }
    const bool alternates = operand != FO_OUTPUT && staging->chunks_a_block > 1;
    region->offset = (int)used;
    region->buffer_step = alternates ? (int)bytes : 0;
    used += bytes + region->buffer_step;
    if (used > planner->limits->shared_per_block) return false;
    if (operand != FO_OUTPUT) staging->fetched[staging->fetched_count++] = (uint8_t)operand;
  }
  plan->shared_bytes = (int)used;
  return true;
}
