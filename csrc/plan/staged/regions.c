// Lays each operand's part of a staged box out in shared memory: see plan/staged/staging.h.
#include "plan/staged/boxes.h"

enum { IN_VECTOR = FO_VECTOR_BYTES - 1 };

static int64_t round_up(int64_t bytes) { return (bytes + IN_VECTOR) & ~(int64_t)IN_VECTOR; }

static int64_t stride_of(const fo_planner* planner, int dim, int operand) {
  return fo_box_dim(planner, dim)->stride[operand];
}

// The box's dims that the operand moves along, from the innermost. Returns their number.
static int moving_dims(const fo_planner* planner, int operand, const int* extent, int* dims) {
  int count = 0;
  for (int dim = 0; dim < FO_BOX_DIMS; ++dim) {
    const int64_t stride = stride_of(planner, dim, operand);
    if (stride == 0 || extent[dim] == 1) continue;
    int at = count++;
    for (; at > 0 && stride < stride_of(planner, dims[at - 1], operand); --at)
      dims[at] = dims[at - 1];
    dims[at] = dim;
  }
  return count;
}

// Whether every run of the operand starts on a vector.
static bool is_aligned(const fo_planner* planner, int operand, const fo_region* region,
                       const fo_staging* staging) {
  const fo_layout* layout = &planner->operands->layout;
  uint64_t bits = (uintptr_t)planner->operands->data[operand] | (uint64_t)region->runs.stride;
  for (int dim = 0; dim < FO_BOX_DIMS; ++dim) {
    if (staging->boxes[dim] > 1) bits |= (uint64_t)region->box_stride[dim];
  }
  if (operand == FO_OUTPUT && staging->piece < staging->extent[FO_BOX_AXIS])
    bits |= (uint64_t)(staging->piece * stride_of(planner, FO_BOX_AXIS, operand));
  for (int d = FO_BOX_GROUPS; d < layout->kept_count; ++d)
    bits |= (uint64_t)layout->kept[d].stride[operand];
  for (int d = 1; d < layout->reduced_count; ++d)
    bits |= (uint64_t)layout->reduced[d].stride[operand];
  return bits % FO_VECTOR_BYTES == 0;
}

fo_runs fo_lay_out_runs(int64_t bytes, int64_t stride, bool aligned) {
  // No two may share a vector.
  const int64_t least = aligned ? round_up(bytes) : bytes + IN_VECTOR;
  return (fo_runs){.stride = stride,
                   .pitch = (int)(least + ((stride - least) & IN_VECTOR)),
                   .vectors = fo_divisor_of(fo_ceil_div(least, FO_VECTOR_BYTES))};
}

int64_t fo_lay_out_region(const fo_planner* planner, int operand, int padding, fo_plan* plan) {
  fo_staging* staging = &plan->staging;
  fo_region* region = &staging->region[operand];
  const bool is_written = operand == FO_OUTPUT;
  const int extent[] = {is_written ? staging->piece : staging->extent[FO_BOX_AXIS],
                        staging->extent[FO_BOX_LINE], staging->extent[FO_BOX_GROUPS]};
  int dims[FO_BOX_DIMS];
  const int count = moving_dims(planner, operand, extent, dims);
  const bool is_changed = operand == FO_INPUT && planner->changes_input;
  if (is_changed && count < (extent[0] > 1) + (extent[1] > 1) + (extent[2] > 1)) return 0;
  int64_t bytes = region->itemsize;
  region->runs_dim = FO_BOX_DIMS;
  region->runs.stride = 0;
  for (int dim = 0; dim < FO_BOX_DIMS; ++dim) region->step[dim] = region->run_step[dim] = 0;
  for (int i = 0; i < count; ++i) {
    const int dim = dims[i];
    const int64_t stride = stride_of(planner, dim, operand);
    if (stride < 0) return 0;
    // A run that is read may hold small gaps.
    const bool continues =
        is_written ? stride == bytes
                   : stride < bytes + FO_VECTOR_BYTES && (stride >= bytes || !is_changed);
    const bool is_last = i + 1 == count;
    if (continues && !(is_last && padding > 0 && i > 0)) {
      region->step[dim] = region->run_step[dim] = (int)stride;
      bytes += (extent[dim] - 1) * stride;
      if (bytes > planner->limits->shared_per_block) return 0;
    } else if (is_last) {
      region->runs_dim = dim;
      region->runs.stride = stride;
    } else {
      return 0;
    }
  }
  const bool aligned = is_aligned(planner, operand, region, staging);
  const int64_t runs = region->runs_dim == FO_BOX_DIMS ? 1 : extent[region->runs_dim];
  region->runs = fo_lay_out_runs(bytes, region->runs.stride, aligned);
  region->runs.end = fo_end_of(planner, operand);
  region->runs.pitch += (int)fo_max(padding - 1, 0) * FO_VECTOR_BYTES;
  if (runs > 1) region->step[region->runs_dim] = region->runs.pitch;
  region->slice_step = staging->spacing * region->step[staging->spaced_dim];
  return round_up((runs - 1) * region->runs.pitch + bytes + (aligned ? 0 : IN_VECTOR));
}

int fo_bank_conflicts(const fo_staging* staging, int operand) {
  const fo_region* region = &staging->region[operand];
  int words[FO_BANKS][FO_WARP];
  int counts[FO_BANKS] = {0};
  int most = 0;
  for (int thread = 0; thread < FO_WARP; ++thread) {
    const int major = thread / staging->neighbours.count;
    const int minor = thread % staging->neighbours.count;
    const int slot = staging->lanes_are_neighbours ? major : minor;
    const int word = ((staging->lanes_are_neighbours ? minor : major) * region->step[FO_BOX_AXIS] +
                      slot % staging->line_slots.count * region->step[FO_BOX_LINE] +
                      slot / staging->line_slots.count * region->step[FO_BOX_GROUPS]) /
                     FO_BANK_BYTES;
    const int bank = word % FO_BANKS;
    int seen = 0;
    while (seen < counts[bank] && words[bank][seen] != word) ++seen;
    if (seen == counts[bank]) words[bank][counts[bank]++] = word;
    most = (int)fo_max(most, counts[bank]);
  }
  return most;
}

bool fo_lies_as_input(const fo_planner* planner) {
  const fo_operands* operands = planner->operands;
  const fo_layout* layout = &operands->layout;
  if (fo_itemsize(operands->dtype[FO_OUTPUT]) != fo_input_itemsize(planner)) return false;
  uint64_t bits = (uintptr_t)operands->data[FO_OUTPUT] - (uintptr_t)operands->data[FO_INPUT];
  for (int d = 0; d < layout->kept_count; ++d)
    bits |= (uint64_t)(layout->kept[d].stride[FO_OUTPUT] - layout->kept[d].stride[FO_INPUT]);
  bits |= (uint64_t)(layout->reduced[0].stride[FO_OUTPUT] - layout->reduced[0].stride[FO_INPUT]);
  return bits % FO_VECTOR_BYTES == 0;
}
