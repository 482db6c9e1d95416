// What the planner's files share.
#ifndef FUSEDOPS_PLAN_PLANNER_H
#define FUSEDOPS_PLAN_PLANNER_H

#include "plan/plan.h"

// Where nothing asks for more, since a multiprocessor refills sooner with small blocks.
enum { FO_SMALL_BLOCK = 128 };

typedef struct {
  const fo_job* job;
  const fo_limits* limits;
  const fo_plan_request* request;
  int state_values;    // that the blocks of a team exchange for each slice
  bool needs_scratch;  // even where a team lies within a warp, or shares no sum
} fo_planner;

#define FO_SERIAL_PLAN \
  { .strategy = FO_SERIAL, .join = FO_UNJOINED, .lanes = 1, .splits = 1, .axis_lanes = 1 }

static inline int fo_input_count(const fo_job* job) {
  return job->kernel == FO_SOFTMAX_BACKWARD ? 2 : 1;
}

static inline int64_t fo_requested_or(int requested, int64_t otherwise) {
  return requested > 0 ? requested : otherwise;
}

// plan.c: the first and the last step of any plan.
int fo_block_threads(const fo_plan_request* request, int otherwise);
bool fo_finish_plan(const fo_planner* planner, fo_plan* plan, fo_error* error);

// plan_access.c: how a thread reads and writes.
bool fo_is_plain(const fo_job* job);
bool fo_is_one_dense_run(const fo_job* job);
bool fo_has_vector_columns(const fo_planner* planner);
void fo_plan_row_access(const fo_planner* planner, fo_plan* plan);
void fo_plan_column_access(const fo_planner* planner, fo_plan* plan);

// plan_packed.c: short slices through shared memory.
bool fo_can_pack(const fo_job* job);
bool fo_prefers_packed(const fo_job* job);
void fo_plan_packed(const fo_planner* planner, fo_plan* plan);

// plan_teams.c: how many threads and blocks share a unit.
void fo_plan_teams(const fo_planner* planner, fo_plan* plan);

#endif
