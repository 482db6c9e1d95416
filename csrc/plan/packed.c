// The packed strategy's plan. Its job is a dense run of groups, each `inner` interleaved slices.
#include "plan/planner.h"

// This many groups of any size make a whole number of 16-byte vectors.
enum { GROUP_MULTIPLE = 8 };

static int64_t inner_of(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  return layout->kept_count == 2 ? layout->kept[0].size : 1;
}

static int64_t slice_bytes(const fo_planner* planner) {
  return fo_axis_length(planner) * fo_input_itemsize(planner);
}

bool fo_can_pack(const fo_planner* planner) {
  return slice_bytes(planner) * inner_of(planner) <= FO_LARGEST_GROUP &&
         fo_is_one_dense_run(planner);
}

bool fo_prefers_packed(const fo_planner* planner) {
  if (inner_of(planner) > 1)
    return inner_of(planner) * fo_input_itemsize(planner) < FO_SHORTEST_LINE;
  const int64_t bytes = slice_bytes(planner);
  if (bytes % FO_VECTOR_BYTES != 0) return planner->maps || bytes <= FO_LONGEST_UNALIGNED_ROW;
  return planner->maps && bytes % FO_SECTOR != 0 && bytes > FO_VECTOR_BYTES &&
         bytes <= FO_LONGEST_ROW_OFF_SECTOR;
}

// How many turns shared memory needs for one load of a warp, with `lanes` threads to each row.
static int bank_conflicts(const fo_planner* planner, int lanes) {
  int words_in[FO_BANKS] = {0};
  int most = 0;
  int64_t previous = -1;
  for (int thread = 0; thread < FO_WARP; ++thread) {
    const int64_t word =
        (thread / lanes * slice_bytes(planner) + thread % lanes * fo_input_itemsize(planner)) /
        FO_BANK_BYTES;
    if (word != previous) most = (int)fo_max(most, ++words_in[word % FO_BANKS]);
    previous = word;
  }
  return most;
}

static int choose_lanes(const fo_planner* planner) {
  const int64_t bytes = slice_bytes(planner) * planner->inputs;
  const bool is_smooth =
      fo_input_itemsize(planner) == 2 && bank_conflicts(planner, 1) <= FO_BEARABLE_CONFLICTS;
  const int64_t fewest_a_lane = is_smooth ? 2 * FO_FEWEST_A_LANE : FO_FEWEST_A_LANE;
  int lanes = (int)fo_ceil_pow2(fo_ceil_div(bytes, FO_MOST_A_LANE));
  for (; lanes < FO_WARP && bytes / 2 / lanes >= fewest_a_lane; lanes *= 2) {
    const int doubled = bank_conflicts(planner, 2 * lanes);
    if (doubled >= bank_conflicts(planner, lanes) &&
        (bytes / lanes <= FO_PLENTY_A_LANE || doubled > FO_BEARABLE_CONFLICTS))
      break;
  }
  return lanes;
}

void fo_plan_packed(const fo_planner* planner, fo_plan* plan) {
  const fo_plan_request* request = planner->request;
  const int64_t inner = inner_of(planner);
  const int64_t group_bytes = slice_bytes(planner) * inner * planner->inputs;
  plan->access = FO_VECTOR;
  plan->lanes =
      (int)fo_min(fo_floor_pow2(fo_requested_or(request->lanes, choose_lanes(planner))), FO_WARP);
  plan->units_per_line = inner;
  plan->units = planner->operands->layout.slices / inner;

  // Whole rounds of the block's threads, so that none waits at the barrier with nothing done.
  const int64_t round = fo_max(plan->threads / (plan->lanes * inner), 1);
  const int64_t spread = plan->units / planner->limits->multiprocessors;
  const int64_t rounds = fo_max(fo_min(FO_PACKED_BLOCK_BYTES / group_bytes, spread) / round, 1);
  const int64_t groups = fo_min(fo_requested_or(request->groups, rounds * round),
                                planner->limits->shared_per_block / group_bytes);
  plan->groups = (int)fo_max(groups / GROUP_MULTIPLE, 1) * GROUP_MULTIPLE;
  plan->shared_bytes = (int)(plan->groups * group_bytes);
  plan->blocks = fo_ceil_div(plan->units, plan->groups);
}
