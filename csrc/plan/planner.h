// What the planner's files share.
#ifndef FUSEDOPS_PLAN_PLANNER_H
#define FUSEDOPS_PLAN_PLANNER_H

#include "core/integers.h"
#include "plan/plan.h"
#include "plan/tuning.h"

// A job of any family, as far as its plan depends on it.
typedef struct {
  const fo_operands* operands;
  int inputs;  // streams that it reads
  bool sums;   // a team sums each slice
  bool maps;   // it writes a value for each element; after a sum, from the tiles that it has held
  bool has_options;          // only the scaled and the general tiles serve it
  bool has_general_options;  // only the general ones do
  int mask;                  // the operand, or FO_NO_OPERAND
  int state_values;          // that the blocks of a team exchange for each slice
  bool needs_scratch;        // even where a team lies within a warp, or shares no sum
  bool avoids_awkward_clusters;
  const fo_limits* limits;
  const fo_plan_request* request;
} fo_planner;

enum { FO_NO_OPERAND = -1 };

#define FO_SERIAL_PLAN \
  { .strategy = FO_SERIAL, .join = FO_UNJOINED, .lanes = 1, .splits = 1, .axis_lanes = 1 }

static inline int64_t fo_axis_length(const fo_planner* planner) {
  return planner->operands->layout.reduced[0].size;
}

static inline int64_t fo_input_itemsize(const fo_planner* planner) {
  return fo_itemsize(planner->operands->dtype[FO_INPUT]);
}

static inline int64_t fo_requested_or(int requested, int64_t otherwise) {
  return requested > 0 ? requested : otherwise;
}

static inline int fo_block_threads(const fo_plan_request* request, int otherwise) {
  return (int)fo_clamp(fo_floor_pow2(fo_requested_or(request->threads, otherwise)), FO_WARP,
                       FO_MAX_THREADS);
}

// A request for an access rules out those that are faster.
static inline bool fo_may_use(const fo_plan_request* request, fo_access access) {
  const int asked = request->access;
  return asked == 0 || asked == FO_VECTOR || asked == (int)access ||
         (access == FO_SCALAR && asked == FO_SCALED);
}

// access.c: how a thread reads and writes.
bool fo_is_plain(const fo_planner* planner);
bool fo_is_one_dense_run(const fo_planner* planner);
bool fo_has_vector_columns(const fo_planner* planner);
void fo_plan_row_access(const fo_planner* planner, fo_plan* plan);
void fo_plan_column_access(const fo_planner* planner, fo_plan* plan);

// packed.c: short slices through shared memory.
bool fo_can_pack(const fo_planner* planner);
bool fo_prefers_packed(const fo_planner* planner);
void fo_plan_packed(const fo_planner* planner, fo_plan* plan);

// teams.c: how many threads and blocks share a unit, and the last step of any plan.
void fo_plan_teams(const fo_planner* planner, fo_plan* plan);
bool fo_finish_plan(const fo_planner* planner, fo_plan* plan, fo_error* error);

#endif
