// The packed strategy's plan. Its job is a dense run of groups, each `inner` interleaved slices.
#include "plan/planner.h"

static int64_t inner_of(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  return layout->kept_count == 2 ? layout->kept[0].size : 1;
}

static bool is_packed(const fo_planner* planner, int stream) {
  const fo_operands* operands = planner->operands;
  const fo_layout* layout = &operands->layout;
  const fo_dim* axis = &layout->reduced[0];
  const int has_inner = layout->kept_count - 1;
  const int64_t axis_stride = inner_of(planner) * fo_input_itemsize(planner);
  return !fo_has(operands, stream) ||
         ((uintptr_t)operands->data[stream] % FO_VECTOR_BYTES == 0 &&
          (!has_inner || fo_is_dense_along(planner, &layout->kept[0], stream)) &&
          axis->stride[stream] == axis_stride &&
          layout->kept[has_inner].stride[stream] == axis_stride * axis->size);
}

static bool can_transpose(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  return planner->may_transpose && layout->kept_count == 1 &&
         fo_is_dense_along(planner, &layout->kept[0], FO_INPUT);
}

static bool can_pack(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  return planner->sums && layout->segments == 1 && layout->kept_count <= 2 &&
         fo_axis_length(planner) >= 2 &&
         fo_slice_bytes(planner) * inner_of(planner) <= FO_LARGEST_GROUP &&
         fo_shares_options(planner, layout->kept_count) && is_packed(planner, FO_OUTPUT) &&
         (is_packed(planner, FO_INPUT) || can_transpose(planner)) &&
         (planner->inputs == 1 || is_packed(planner, FO_SECOND_INPUT));
}

// How many turns shared memory needs for one load of a warp, with `lanes` threads to each row.
static int bank_conflicts(const fo_planner* planner, int lanes) {
  int words_in[FO_BANKS] = {0};
  int most = 0;
  int64_t previous = -1;
  for (int thread = 0; thread < FO_WARP; ++thread) {
    const int64_t word =
        (thread / lanes * fo_slice_bytes(planner) + thread % lanes * fo_input_itemsize(planner)) /
        FO_BANK_BYTES;
    if (word != previous) most = (int)fo_max(most, ++words_in[word % FO_BANKS]);
    previous = word;
  }
  return most;
}

static int choose_lanes(const fo_planner* planner) {
  const int64_t bytes = fo_slice_bytes(planner) * planner->inputs;
  const bool is_smooth =
      fo_input_itemsize(planner) == 2 && bank_conflicts(planner, 1) <= FO_BEARABLE_CONFLICTS;
  const int64_t fewest_a_lane = is_smooth ? 2 * FO_FEWEST_A_LANE : FO_FEWEST_A_LANE;
  int lanes = (int)fo_ceil_pow2(fo_ceil_div(bytes, FO_MOST_A_LANE));
  for (; lanes < FO_WARP && bytes / 2 / lanes >= fewest_a_lane; lanes *= 2) {
    const int doubled = bank_conflicts(planner, 2 * lanes);
    const bool has_room = bytes / lanes <= FO_PLENTY_A_LANE;
    const bool is_fair =
        fo_input_itemsize(planner) == 2 && bank_conflicts(planner, lanes) < FO_BEARABLE_CONFLICTS;
    if ((is_smooth || is_fair) && has_room && !planner->maps) break;
    if (doubled >= bank_conflicts(planner, lanes) && (has_room || doubled > FO_BEARABLE_CONFLICTS))
      break;
  }
  return lanes;
}

static int64_t thread_bytes(const fo_plan* plan, int64_t length) {
  if (!plan->shifts || length <= FO_SCALAR_WIDTH) return FO_PACKED_THREAD_BYTES;
  return plan->packing.transposes && length > FO_LONG_REGISTER_AXIS ? FO_TRANSPOSED_THREAD_BYTES
                                                                    : FO_SHIFTED_THREAD_BYTES;
}

bool fo_plan_packed(const fo_planner* planner, fo_plan* plan) {
  if (!can_pack(planner)) return false;
  const fo_plan_request* request = planner->request;
  fo_packing* packing = &plan->packing;
  const int64_t inner = inner_of(planner);
  const int64_t length = fo_axis_length(planner);
  packing->transposes = !is_packed(planner, FO_INPUT);
  packing->inner = fo_divisor_of(inner);
  const int64_t group_bytes =
      fo_slice_bytes(planner) * inner * (planner->inputs + packing->transposes);
  plan->strategy = FO_PACKED;
  plan->access = FO_VECTOR;
  plan->shifts = planner->has_options || packing->transposes;
  plan->threads = fo_block_threads(request, plan->shifts ? FO_SMALL_BLOCK : FO_SMALLEST_BLOCK);
  const int64_t lane_bytes = planner->has_options ? FO_SHIFTED_LANE_BYTES : FO_PLENTY_A_LANE;
  int64_t lanes = packing->transposes ? fo_ceil_pow2(fo_ceil_div(group_bytes, lane_bytes))
                                      : choose_lanes(planner);
  if (plan->shifts && !packing->transposes && (inner == 1 || inner >= FO_WARP / 2)) {
    const int64_t fewer = fo_ceil_pow2(fo_ceil_div(group_bytes / inner, FO_SHIFTED_LANE_BYTES));
    // To map, a lane goes to shared memory three times for each element.
    const int bearable =
        planner->maps ? bank_conflicts(planner, (int)lanes) : FO_BEARABLE_CONFLICTS + 1;
    if (fewer < lanes && (inner > 1 || bank_conflicts(planner, (int)fewer) <= bearable))
      lanes = fewer;
  }
  // Neighbouring slices already spread a warp over the banks.
  if (inner > 2 && fo_slice_bytes(planner) <= FO_CACHE_LINE) lanes = 1;
  plan->lanes = (int)fo_min(fo_floor_pow2(fo_requested_or(request->lanes, lanes)), FO_WARP);
  plan->units = planner->operands->layout.slices / inner;

  // Whole rounds of the block's threads, so that none waits at the barrier with nothing done.
  const int64_t round = fo_max(plan->threads / (plan->lanes * inner), 1);
  const int64_t spread = plan->units / planner->limits->multiprocessors;
  const int64_t bytes =
      plan->threads * fo_requested_or(request->thread_bytes, thread_bytes(plan, length));
  const int64_t rounds = fo_max(fo_min(bytes / group_bytes, spread) / round, 1);
  const int64_t groups =
      fo_min(rounds * round, planner->limits->shared_per_block / 2 / group_bytes);
  // A block's run of each operand must be whole vectors.
  const int64_t multiple = fo_vector_period(packing->transposes ? fo_input_itemsize(planner)
                                                                : fo_slice_bytes(planner) * inner);
  packing->groups = (int)(fo_max(groups / multiple, 1) * multiple);
  int64_t used = packing->groups * fo_slice_bytes(planner) * inner * planner->inputs;
  if (packing->transposes) {
    const int64_t stride = planner->operands->layout.reduced[0].stride[FO_INPUT];
    packing->runs = fo_lay_out_runs(packing->groups * fo_input_itemsize(planner), stride, false);
    packing->runs.end = fo_end_of(planner, FO_INPUT);
    used += (fo_ceil_div(length * packing->runs.pitch, FO_VECTOR_BYTES) + 1) * FO_VECTOR_BYTES;
  }
  packing->shifts_offset = (int)used;
  plan->shared_bytes = (int)(used + (plan->shifts ? length * FO_SHIFT_BYTES : 0));
  plan->blocks = fo_ceil_div(plan->units, packing->groups);
  return true;
}
