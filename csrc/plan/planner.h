// What the planner's files share.
#ifndef FUSEDOPS_PLAN_PLANNER_H
#define FUSEDOPS_PLAN_PLANNER_H

#include "core/integers.h"
#include "plan/plan.h"
#include "plan/tuning.h"

// A job of any family, as far as its plan depends on it.
typedef struct {
  const fo_operands* operands;
  int inputs;   // streams that it reads
  bool sums;    // a team sums each slice
  bool maps;    // it writes a value for each element; after a sum, from the tiles that it has held
  bool weighs;  // its bias holds weights, which cost a state more to absorb and to merge
  bool has_options;          // no plain tile serves it
  bool has_general_options;  // only the general ones do
  int mask, bias;            // the operands, or FO_NO_OPERAND
  bool may_transpose;        // its kernels can write along the axis what they read across it
  int state_values;          // that the blocks of a team exchange for each slice
  bool needs_scratch;        // even where a team lies within a warp, or shares no sum
  bool avoids_awkward_clusters;
  uint32_t staged;     // the set of operands that the staged strategy would copy
  bool changes_input;  // where it is staged, so no two elements may share a place there
  int staged_state_bytes, panel_state_bytes, map_bytes;
  int slice_places;  // what it copies for a whole slice is about as large as this many elements
  const fo_limits* limits;
  const fo_plan_request* request;
} fo_planner;

enum { FO_NO_OPERAND = -1 };

#define FO_SERIAL_PLAN \
  { .strategy = FO_SERIAL, .join = FO_UNJOINED, .lanes = 1, .splits = 1, .axis_lanes = 1 }

static inline bool fo_give_up(fo_plan* plan) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  return false;
}

static inline int64_t fo_axis_length(const fo_planner* planner) {
  return planner->operands->layout.reduced[0].size;
}

static inline int64_t fo_input_itemsize(const fo_planner* planner) {
  return fo_itemsize(planner->operands->dtype[FO_INPUT]);
}

static inline int64_t fo_slice_bytes(const fo_planner* planner) {
  return fo_axis_length(planner) * fo_input_itemsize(planner);
}

// The fewest steps of this many bytes that make whole vectors.
static inline int fo_vector_period(int64_t step) {
  step |= FO_VECTOR_BYTES;
  return FO_VECTOR_BYTES / (int)(step & -step);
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
         (access == FO_SCALAR && asked == FO_SCALED) || (access == FO_SCALED && asked == FO_BIASED);
}

// access.c: how a thread reads and writes.
bool fo_is_plain(const fo_planner* planner);
bool fo_is_uniform(const fo_planner* planner);
// Whether it is, with any bias and mask the same for all steps of this many kept dims.
bool fo_shares_options(const fo_planner* planner, int kept_dims);
// The address after its last byte.
const char* fo_end_of(const fo_planner* planner, int operand);
bool fo_is_dense_along(const fo_planner* planner, const fo_dim* along, int operand);
// The bits in which the start of a run along `along` can differ between `operand` and `other`,
// or from zero if `other` is FO_NO_OPERAND.
uint64_t fo_start_bits(const fo_planner* planner, const fo_dim* along, int operand, int other);
// Whether an operand of the input's dtype is dense, and reaches a 16-byte boundary at the same
// elements.
bool fo_is_in_step(const fo_planner* planner, const fo_dim* along, int operand);
bool fo_has_vector_columns(const fo_planner* planner);
void fo_plan_row_access(const fo_planner* planner, fo_plan* plan);
void fo_plan_column_access(const fo_planner* planner, fo_plan* plan);

// choice.c: the strategies that suit a slice operator's job, from the best down to one with teams.
enum { FO_MOST_RANKED = 8 };
void fo_rank_strategies(const fo_planner* planner, fo_strategy* ranking);
// Whether a job across memory, of any family, has lines long enough for panels.
bool fo_suits_panels(const fo_planner* planner);

// These return false, with the plan as it was, if their strategy can't serve the job.
bool fo_plan_packed(const fo_planner* planner, fo_plan* plan);
bool fo_plan_panels(const fo_planner* planner, fo_plan* plan);
bool fo_plan_staged(const fo_planner* planner, fo_plan* plan);
// A staged box of whole slices, which threads take one at a time.
bool fo_plan_whole_slices(const fo_planner* planner, fo_plan* plan);

// regions.c
fo_runs fo_lay_out_runs(int64_t bytes, int64_t stride, bool aligned);

// waves.c
int64_t fo_resident_blocks(const fo_limits* limits, int64_t threads, int64_t shared_bytes,
                           int by_registers);
// Up to `most` blocks for each of some long units, that leave little of the last wave idle.
int64_t fo_splits_to_fill(int64_t units, int64_t resident, int64_t most);
// At most `most`, in whole `grain`s if it can, and no more than it takes to have as few parts.
int64_t fo_even_extent(int64_t size, int64_t most, int64_t grain);

// teams.c: how many threads and blocks share a unit, and the last steps of any plan.
void fo_plan_teams(const fo_planner* planner, fo_plan* plan);
void fo_plan_totals(const fo_planner* planner, fo_plan* plan);
bool fo_finish_plan(const fo_planner* planner, fo_plan* plan, fo_error* error);

#endif
