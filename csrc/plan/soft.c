#include "plan/soft.h"

#include "core/head/tiles.h"
#include "plan/planner.h"

enum { MOST_SUMS = 4, STATE_VALUES = 8 };  // that a team reduces at once, and that a block leaves

static int itemsize_of(const fo_planner* planner, int operand) {
  return fo_itemsize(planner->operands->dtype[operand]);
}

// Whether it is dense, and its runs start at the classes at which the logits' do. With `anywhere`
// false, they must also start with each token.
static bool has_runs(const fo_planner* planner, int operand, int width, bool anywhere) {
  const fo_operands* operands = planner->operands;
  const fo_layout* layout = &operands->layout;
  const int own = itemsize_of(planner, operand);
  const int lead = itemsize_of(planner, FO_SOFT_LOGITS);
  uint64_t bits = (uintptr_t)operands->data[operand] / own -
                  (anywhere ? (uintptr_t)operands->data[FO_SOFT_LOGITS] / lead : 0);
  for (int d = 0; d < layout->kept_count; ++d) {
    const int64_t* stride = layout->kept[d].stride;
    bits |= (uint64_t)(stride[operand] / own - (anywhere ? stride[FO_SOFT_LOGITS] / lead : 0));
  }
  return fo_is_dense_along(planner, layout->reduced, operand) && bits % width == 0;
}

static bool streams_have_runs(const fo_planner* planner, int width) {
  static const int streams[] = {FO_SOFT_LOGITS, FO_SOFT_TARGET, FO_SOFT_GRADIENT};
  for (size_t i = 0; i < sizeof streams / sizeof *streams; ++i) {
    if (fo_has(planner->operands, streams[i]) && !has_runs(planner, streams[i], width, true))
      return false;
  }
  return true;
}

static bool has_usual_options(const fo_soft_job* job) {
  const fo_soft_options* o = &job->options;
  const fo_operands* operands = &job->operands;
  if (o->softcap != 0 || o->teacher_softcap != 0 || job->extras.describes) return false;
  // The fitted mixture takes logs of numbers near 1, which a lopsided one would need exactly.
  if (fo_mixes(o) && (o->beta < 0.099 || o->beta > 0.901)) return false;
  if (o->has_teacher) return o->scale == 1 && o->teacher_scale == 1;
  return !fo_has(operands, FO_SOFT_CLASS_MASK) && !fo_has(operands, FO_SOFT_CLASS_WEIGHT) &&
         !fo_has(operands, FO_SOFT_TARGET_GRADIENT) && !job->extras.scale_gradient;
}

// A run is at most 16 bytes of either input, so that neighbouring lanes fill whole sectors.
static bool choose_vectors(const fo_soft_job* job, const fo_planner* planner, fo_plan* plan) {
  const bool is_usual = has_usual_options(job) && planner->request->access != FO_SCALED;
  // Only a linear form does both at once, and mostly from fp32.
  const bool is_narrow = is_usual && !(job->extras.measures && job->extras.differentiates) &&
                         itemsize_of(planner, FO_SOFT_LOGITS) == 2 &&
                         itemsize_of(planner, FO_SOFT_TARGET) == 2 &&
                         (job->extras.measures || itemsize_of(planner, FO_SOFT_GRADIENT) == 2);
  const int width =
      is_narrow && streams_have_runs(planner, FO_SOFT_PACK) ? FO_SOFT_PACK : FO_SOFT_PACK / 2;
  if (planner->operands->wide || !fo_may_use(planner->request, FO_SCALED) ||
      !streams_have_runs(planner, width)) {
    return false;
  }
  plan->access = is_usual ? FO_VECTOR : FO_SCALED;
  plan->width = width;
  plan->spacing = 1;
  const bool is_aligned = has_runs(planner, FO_SOFT_LOGITS, width, false);
  plan->peel = is_aligned && fo_axis_length(planner) % width == 0 ? 0 : width;
  for (int operand = 0; operand < FO_SOFT_LOSS; ++operand) {
    if (has_runs(planner, operand, FO_SOFT_PACK / 2, true)) plan->form[operand] = FO_CONTIGUOUS;
  }
  return true;
}

static void choose_access(const fo_soft_job* job, const fo_planner* planner, fo_plan* plan) {
  if (plan->across || !choose_vectors(job, planner, plan)) {
    plan->access = planner->operands->wide ? FO_WIDE : FO_GENERAL;
    plan->width = 1;
    plan->spacing = FO_WARP;
  }
  plan->depth = FO_SOFT_PACK / plan->width;
  plan->units = planner->operands->layout.slices;
  plan->units_per_line = planner->operands->layout.kept[0].size;
}

static int ring_bytes_a_thread(const fo_planner* planner, const fo_plan* plan) {
  const int pair = itemsize_of(planner, FO_SOFT_LOGITS) + itemsize_of(planner, FO_SOFT_TARGET);
  return FO_MOVES_VECTORS(plan->access) ? FO_SOFT_RING * FO_SOFT_PACK * pair : 0;
}

static int64_t lanes_of_many_tokens(const fo_soft_job* job, const fo_plan* plan, int64_t packs) {
  const bool writes = job->extras.differentiates;
  const int64_t each = (writes ? FO_SOFT_PACKS_TO_WRITE : FO_SOFT_PACKS_TO_SUM)
                       << job->options.has_teacher;
  const int64_t most = writes ? FO_MOST_SOFT_WRITERS : plan->threads;
  // Shorter tokens get these lanes even so, for the sake of longer runs.
  const int64_t for_runs = fo_clamp(fo_floor_pow2(packs * 5 / 2 / each), FO_FEWEST_VECTOR_LANES,
                                    writes ? FO_FEWEST_PEELING_WRITERS : FO_FEWEST_LANES_TO_REDUCE);
  const int64_t fewest = FO_MOVES_VECTORS(plan->access) ? for_runs : FO_WARP;
  return fo_max(fo_min(fo_floor_pow2(packs / each), most), fo_min(fewest, fo_ceil_pow2(packs)));
}

static int64_t lanes_for_several_joins(const fo_planner* planner, const fo_plan* plan,
                                       int64_t lanes) {
  const int64_t most =
      plan->access == FO_VECTOR ? FO_MOST_PLAIN_HEAD_SOFT_LANES : FO_MOST_HEAD_SOFT_LANES;
  const int64_t enough = (int64_t)planner->limits->multiprocessors * FO_HEAD_SOFT_THREADS_TO_FILL;
  while (lanes > most && plan->units * lanes / 2 >= enough) lanes /= 2;
  return lanes;
}

static void size_rows(const fo_soft_job* job, const fo_planner* planner, const fo_plan* plan,
                      fo_plan_request* wanted) {
  const int64_t packs = fo_ceil_div(fo_axis_length(planner), FO_SOFT_PACK);
  const int64_t full_chip = (int64_t)planner->limits->multiprocessors * FO_THREADS_TO_FILL;
  int64_t lanes = lanes_of_many_tokens(job, plan, packs);
  while (plan->units * lanes < full_chip && lanes < packs) lanes *= 2;
  const bool fills = plan->units * lanes >= full_chip;
  if (job->extras.measures && job->extras.differentiates)
    lanes = lanes_for_several_joins(planner, plan, lanes);
  wanted->lanes = (int)fo_requested_or(wanted->lanes, fo_min(lanes, plan->threads));
  if (fills && lanes <= (int64_t)plan->threads * FO_PORTABLE_CLUSTER)
    wanted->splits = (int)fo_requested_or(wanted->splits, fo_ceil_div(lanes, plan->threads));
}

static void size_memory(const fo_planner* planner, fo_plan* plan) {
  const int real_bytes = planner->operands->wide ? 8 : 4;
  const int values = (int)fo_max((int64_t)plan->threads * MOST_SUMS,
                                 (int64_t)plan->threads / plan->lanes * STATE_VALUES);
  plan->scratch_bytes = values * real_bytes;
  plan->shared_bytes = plan->scratch_bytes + plan->threads * ring_bytes_a_thread(planner, plan);
}

// For the usual options, with no operand for each token.
static bool plan_few_classes(const fo_soft_job* job, fo_planner planner, fo_plan* plan) {
  const fo_operands* operands = &job->operands;
  const int64_t classes = fo_axis_length(&planner);
  const int64_t target_bytes = classes * itemsize_of(&planner, FO_SOFT_TARGET);
  const int64_t bytes = fo_slice_bytes(&planner) + target_bytes;
  const int64_t longest = fo_lies_across(&operands->layout) ? FO_LONGEST_WHOLE_SOFT_COLUMN
                          : fo_slice_bytes(&planner) % FO_VECTOR_BYTES == 0
                              ? FO_WHOLE_BOX_BYTES
                              : FO_LONGEST_WHOLE_TOKEN;
  const bool suits =
      operands->layout.slices * classes >= FO_FEWEST_STAGED_ELEMENTS && bytes <= longest;
  if (planner.request->strategy ? planner.request->strategy != FO_PACKED : !suits) return false;
  for (int operand = FO_SOFT_SCALE; operand < FO_SOFT_OPERANDS; ++operand) {
    if (fo_has(operands, operand)) return false;
  }
  fo_plan_request wanted = *planner.request;
  wanted.threads = fo_block_threads(
      &wanted,
      (int)fo_min((int64_t)FO_WHOLE_BOX_BYTES * FO_SMALL_BLOCK / fo_max(bytes, 1), FO_SMALL_BLOCK));
  planner.request = &wanted;
  planner.maps = job->extras.differentiates;
  planner.needs_scratch = true;
  planner.staged = 1U << FO_SOFT_LOGITS | 1U << FO_SOFT_TARGET | 1U << FO_SOFT_GRADIENT;
  planner.slice_places = (int)fo_min(target_bytes / fo_input_itemsize(&planner), INT32_MAX);
  return has_usual_options(job) && job->extras.measures != job->extras.differentiates &&
         job->extras.tiles == 0 && fo_plan_whole_slices(&planner, plan);
}

static void plan_teams(const fo_soft_job* job, const fo_planner* planner, fo_limits* usable,
                       fo_plan_request* wanted, fo_plan* plan) {
  const bool is_short = fo_slice_bytes(planner) < FO_SHORTEST_SHARED_TOKEN;
  plan->strategy = FO_HAS_TEAMS(wanted->strategy)                      ? wanted->strategy
                   : is_short || fo_lies_across(&job->operands.layout) ? FO_COLUMNS
                                                                       : FO_ROWS;
  plan->across = plan->strategy == FO_COLUMNS;
  choose_access(job, planner, plan);
  const bool takes_one_pass = fo_measures_in_one_pass(job, plan);
  usable->has_workspace &= takes_one_pass;  // a grid's second launch can only finish a sum
  const int bytes_a_thread = ring_bytes_a_thread(planner, plan) + STATE_VALUES * (int)sizeof(float);
  plan->threads = (int)fo_min(fo_block_threads(wanted, FO_MAX_THREADS),
                              fo_floor_pow2(usable->shared_per_block / bytes_a_thread));
  if (!plan->across) size_rows(job, planner, plan, wanted);
  // A lane's runs must be whole slabs apart.
  if (job->extras.slab_step != 0) wanted->lanes = (int)fo_max(wanted->lanes, FO_STEP / plan->width);
  fo_plan_teams(planner, plan);
  size_memory(planner, plan);
}

bool fo_plan_soft(const fo_soft_job* job, const fo_limits* limits, const fo_plan_request* request,
                  fo_plan* plan, fo_error* error) {
  *plan = (fo_plan)FO_SERIAL_PLAN;
  const fo_layout* layout = &job->operands.layout;
  if (limits->multiprocessors == 0 || layout->slices == 0) return true;

  fo_plan_request wanted = *request;
  fo_limits usable = *limits;
  const fo_planner planner = {.operands = &job->operands,
                              .inputs = 2,
                              .sums = true,
                              .mask = FO_NO_OPERAND,
                              .bias = FO_NO_OPERAND,
                              .state_values = STATE_VALUES,
                              .avoids_awkward_clusters = true,
                              .limits = &usable,
                              .request = &wanted};
  if (!plan_few_classes(job, planner, plan)) plan_teams(job, &planner, &usable, &wanted, plan);
  if (job->extras.total) fo_plan_totals(&planner, plan);
  return fo_finish_plan(&planner, plan, error);
}
