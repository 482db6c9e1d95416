// The packed strategy's plan. Its job is a dense run of groups, each `inner` interleaved slices.
#include "core/integers.h"
#include "plan/planner.h"

enum {
  LARGEST_GROUP = 2048,  // bytes
  // Short rows that end inside a pack go faster here, and so do shorter ones that are written and
  // end inside a 32-byte sector. Unaligned writes gain up to the largest group.
  LONGEST_UNALIGNED_ROW = 1024,
  LONGEST_ROW_OFF_SECTOR = 400,
  SECTOR = 32,
  // Lines of fewer bytes than this waste most of each load in the columns strategy.
  SHORTEST_LINE = 64,
  BLOCK_BYTES = 10 << 10,
  // A lane's bytes: more than the first leaves too few warps, and fewer than the last too little
  // work.
  MOST_A_LANE = 520,
  PLENTY_A_LANE = 260,
  FEWEST_A_LANE = 24,
  // This many groups of any size make a whole number of 16-byte vectors.
  GROUP_MULTIPLE = 8,
  BANKS = 32,
  BANK_BYTES = 4,
};

static int64_t itemsize_of(const fo_job* job) { return fo_itemsize(job->dtype[FO_INPUT]); }

static int64_t inner_of(const fo_job* job) {
  return job->layout.kept_count == 2 ? job->layout.kept[0].size : 1;
}

static int64_t slice_bytes(const fo_job* job) {
  return job->layout.reduced[0].size * itemsize_of(job);
}

bool fo_can_pack(const fo_job* job) {
  return slice_bytes(job) * inner_of(job) <= LARGEST_GROUP && fo_is_one_dense_run(job);
}

bool fo_prefers_packed(const fo_job* job) {
  if (inner_of(job) > 1) return inner_of(job) * itemsize_of(job) < SHORTEST_LINE;
  const int64_t bytes = slice_bytes(job);
  const bool writes = job->kernel != FO_LOGSUMEXP;
  if (bytes % FO_VECTOR_BYTES != 0) return writes || bytes <= LONGEST_UNALIGNED_ROW;
  return writes && bytes % SECTOR != 0 && bytes > FO_VECTOR_BYTES &&
         bytes <= LONGEST_ROW_OFF_SECTOR;
}

// How many turns shared memory needs for one load of a warp, with `lanes` threads to each row.
static int bank_conflicts(const fo_job* job, int lanes) {
  int words_in[BANKS] = {0};
  int most = 0;
  int64_t previous = -1;
  for (int thread = 0; thread < FO_WARP; ++thread) {
    const int64_t word =
        (thread / lanes * slice_bytes(job) + thread % lanes * itemsize_of(job)) / BANK_BYTES;
    if (word != previous) most = (int)fo_max(most, ++words_in[word % BANKS]);
    previous = word;
  }
  return most;
}

static int choose_lanes(const fo_job* job) {
  const int64_t bytes = slice_bytes(job) * fo_input_count(job);
  const bool is_smooth = itemsize_of(job) == 2 && bank_conflicts(job, 1) < 4;
  const int64_t fewest_a_lane = is_smooth ? 2 * FEWEST_A_LANE : FEWEST_A_LANE;
  int lanes = (int)fo_ceil_pow2(fo_ceil_div(bytes, MOST_A_LANE));
  for (; lanes < FO_WARP && bytes / 2 / lanes >= fewest_a_lane; lanes *= 2) {
    const int doubled = bank_conflicts(job, 2 * lanes);
    if (doubled >= bank_conflicts(job, lanes) && (bytes / lanes <= PLENTY_A_LANE || doubled > 3))
      break;
  }
  return lanes;
}

void fo_plan_packed(const fo_planner* planner, fo_plan* plan) {
  const fo_job* job = planner->job;
  const fo_plan_request* request = planner->request;
  const int64_t inner = inner_of(job);
  const int64_t group_bytes = slice_bytes(job) * inner * fo_input_count(job);
  plan->access = FO_VECTOR;
  plan->lanes =
      (int)fo_min(fo_floor_pow2(fo_requested_or(request->lanes, choose_lanes(job))), FO_WARP);
  plan->units_per_line = inner;
  plan->units = job->layout.slices / inner;

  // Whole rounds of the block's threads, so that none waits at the barrier with nothing done.
  const int64_t round = fo_max(plan->threads / (plan->lanes * inner), 1);
  const int64_t spread = plan->units / planner->limits->multiprocessors;
  const int64_t rounds = fo_max(fo_min(BLOCK_BYTES / group_bytes, spread) / round, 1);
  const int64_t groups = fo_min(fo_requested_or(request->groups, rounds * round),
                                planner->limits->shared_per_block / group_bytes);
  plan->groups = (int)fo_max(groups / GROUP_MULTIPLE, 1) * GROUP_MULTIPLE;
  plan->shared_bytes = (int)(plan->groups * group_bytes);
  plan->blocks = fo_ceil_div(plan->units, plan->groups);
}
