// Plans a sum along lines: any dims, strides and dtypes.
#include "core/integers.h"
#include "plan/sums/dims.h"
#include "plan/sums/join.h"
#include "plan/sums/tuning.h"

static fo_line_form form_of(const fo_operands* operands, int operand, const fo_sum_dim* line,
                            const fo_dim_list* others) {
  const int itemsize = fo_itemsize(operands->dtype[operand]);
  const int pack = FO_LINE_PACK(operands->wide);
  if (line->stride[operand] == 0) return FO_ONE_ELEMENT;
  uintptr_t starts = (uintptr_t)operands->data[operand];
  for (int d = 0; d < others->count; ++d) starts |= (uintptr_t)others->dims[d].stride[operand];
  const bool is_whole = !operands->wide && line->stride[operand] == itemsize &&
                        line->size % pack == 0 &&
                        starts % (uintptr_t)fo_min(FO_VECTOR_BYTES, (int64_t)pack * itemsize) == 0;
  return is_whole ? FO_WHOLE_PACK : FO_SPACED_PACK;
}

static int choose_lanes(const fo_line_plan* p, int pack, int64_t steps, int requested) {
  const int64_t packs = fo_ceil_div(p->length, pack);
  if (requested > 0 && !p->holds_slices)
    return (int)fo_min(fo_ceil_pow2(requested), FO_MAX_THREADS);
  if (packs <= FO_WARP) return (int)fo_ceil_pow2(packs);
  if (p->holds_slices) return (int)fo_ceil_div(packs, FO_WARP) * FO_WARP;
  // Teams that share their totals leave fewer partial sums, but need steps to share.
  if (p->sums_line || steps >= FO_FEWEST_ROUNDS) return FO_WARP;
  return (int)fo_min(fo_floor_pow2(packs), FO_MAX_THREADS);
}

// The dim along memory if it is long enough to share out, since its steps are the shortest.
static int choose_axis(const fo_dim_list* list, int teams) {
  const int inner = fo_innermost_dim(list);
  const bool serves = inner >= 0 && list->summed[inner] &&
                      list->dims[inner].size >= (int64_t)teams * FO_FEWEST_ROUNDS;
  return serves ? inner : fo_longest_dim(list, true);
}

static void place_dims(fo_line_plan* p, fo_dim_list* list, int teams) {
  const fo_sum_dim axis = fo_take_dim(list, choose_axis(list, teams));
  p->dim_count = 0;
  for (int d = 0; d < list->count; ++d) {
    if (!list->summed[d]) p->dims[p->dim_count++] = list->dims[d];
  }
  p->axis = p->dim_count;
  p->dims[p->dim_count++] = axis;
  for (int d = 0; d < list->count; ++d) {
    if (list->summed[d]) p->dims[p->dim_count++] = list->dims[d];
  }
}

static void share_out(fo_line_plan* p, fo_dim_list* list, int64_t resident,
                      const fo_plan_request* request) {
  const bool is_in_slice = p->operand[FO_SUM_NORM].form == FO_ONE_ELEMENT;
  const int usual = is_in_slice ? FO_THREADS_ALONG_SLICES : FO_MAX_THREADS;
  const int64_t threads = fo_clamp(request->threads ? request->threads : usual,
                                   fo_max(p->lanes, FO_WARP), FO_MAX_THREADS);
  const int teams = (int)fo_floor_pow2(threads / p->lanes);
  const int inner = fo_innermost_dim(list);
  p->slots_first = p->length < FO_SHORTEST_LONE_LINE && inner >= 0 && !list->summed[inner];
  const int64_t neighbours = p->slots_first ? fo_ceil_pow2(list->dims[inner].size) : 1;
  const int64_t steps = fo_count_dims(list, true);
  p->items = fo_count_dims(list, false);
  place_dims(p, list, teams);

  const int64_t axis = p->dims[p->axis].size;
  const int64_t fewest = fo_clamp(p->items * steps / (resident * teams), 1, FO_FEWEST_ROUNDS);
  int64_t shares = fo_min(fo_floor_pow2(axis / fewest), fo_max(teams / neighbours, 1));
  shares = fo_max(shares, teams / fo_ceil_pow2(p->items));
  if (request->groups > 0) shares = fo_min(request->groups, teams);
  p->share_bits = fo_floor_log2(shares);
  p->slot_bits = fo_floor_log2(teams) - p->share_bits;
  p->rounds_a_segment = fo_ceil_div(axis, (int64_t)1 << p->share_bits);
  p->rounds = steps / axis * p->rounds_a_segment;

  const int64_t groups = fo_ceil_div(p->items, (int64_t)1 << p->slot_bits);
  int64_t splits =
      fo_max(fo_min(resident / groups, p->rounds / fewest),
             fo_min(FO_SPLIT_WAVES * resident / groups, p->rounds / FO_LONG_SPLIT_ROUNDS));
  if (p->rounds <= FO_ROUNDS_WORTH_A_JOIN) splits = 1;
  if (request->splits > 0) splits = request->splits;
  p->rounds_a_split = fo_ceil_div(p->rounds, fo_max(splits, 1));
  p->splits = (int)fo_ceil_div(p->rounds, p->rounds_a_split);
  p->groups = (int)groups;
  p->grid.blocks = groups * p->splits;
  p->grid.threads = teams * p->lanes;
}

// Points the total's strides into the workspace.
static void plan_join(fo_sum_plan* plan, fo_sum_dim* line, int itemsize, const fo_limits* limits) {
  fo_line_plan* p = &plan->lines;
  fo_join_plan* join = &plan->joins[0];
  fo_line_operand* total = &p->operand[FO_SUM_TOTAL];
  fo_start_join(join, total->data, total->dtype, 1);
  int64_t* along_line = &line->stride[FO_SUM_TOTAL];
  if (!p->sums_line) *along_line = fo_add_joined_dim(join, line->size, *along_line, itemsize);
  for (int d = 0; d < p->axis; ++d) {
    fo_sum_dim* dim = &p->dims[d];
    int64_t* stride = &dim->stride[FO_SUM_TOTAL];
    *stride = dim->advance > 0 ? dim->advance * *along_line
                               : fo_add_joined_dim(join, dim->size, *stride, itemsize);
  }
  p->split_bytes = join->count * itemsize;
  total->dtype = itemsize == sizeof(double) ? FO_F64 : FO_F32;
  if (total->form != FO_WHOLE_PACK) total->form = FO_SPACED_PACK;
  fo_finish_join(plan, join, p->splits, itemsize, limits);
}

static void set_steps(fo_line_plan* p, const fo_sum_dim* line, bool is_packed, int pack) {
  p->lane = fo_pieces_of(line, is_packed ? pack : 1);
  p->spacing = is_packed ? 1 : p->lanes;
  p->lane_reciprocal = (uint32_t)fo_ceil_div(1 << 16, p->lanes);
  p->round_advance = p->dims[p->axis].advance << p->share_bits;
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    fo_line_operand* operand = &p->operand[i];
    if (!is_packed && operand->form == FO_WHOLE_PACK) operand->form = FO_SPACED_PACK;
    operand->element_step = line->stride[i] * p->spacing;
    operand->round_step = p->dims[p->axis].stride[i] * ((int64_t)1 << p->share_bits);
    operand->ahead = operand->round_step * p->ahead;
    operand->skew = is_packed ? 0 : (int)(line->stride[i] % FO_VECTOR_BYTES) * (pack - 1);
  }
  if (p->holds_slices) p->operand[FO_SUM_NORM].ahead = 0;
}

static bool is_like_input(const fo_line_plan* p, int operand) {
  const fo_line_operand* own = &p->operand[operand];
  const fo_line_operand* input = &p->operand[FO_INPUT];
  return !own->data || (own->dtype == input->dtype && own->form == input->form &&
                        own->element_step == input->element_step);
}

static bool is_plain(const fo_sum_job* job, const fo_line_plan* p) {
  const fo_line_operand* operand = p->operand;

  if (job->operands.wide || job->kind == FO_UPSTREAM_TERMS ||
      operand[FO_INPUT].form == FO_ONE_ELEMENT ||
      fo_abs(operand[FO_INPUT].element_step) >> 28 != 0 || !is_like_input(p, FO_OUTPUT) ||
      !is_like_input(p, FO_SUM_FACTOR) || operand[FO_SUM_SCALE].form != FO_ONE_ELEMENT ||
      operand[FO_SUM_SCALE].round_step != 0)
    return false;
  if (job->kind != FO_LOGSUMEXP_TERMS)
    return is_like_input(p, FO_SUM_UPSTREAM) && operand[FO_SUM_NORM].form == FO_ONE_ELEMENT;
  return p->within_slice && operand[FO_SUM_BIAS].round_step == 0;
}

bool fo_plan_lines(const fo_sum_job* job, const fo_limits* limits, const fo_plan_request* request,
                   fo_sum_plan* plan, fo_error* error) {
  const fo_operands* operands = &job->operands;
  const int dim_count = operands->layout.kept_count + operands->layout.reduced_count;
  if (dim_count >= FO_SUM_DIMS) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "input has %d dims that can't be merged: on CUDA, expected fewer than %d",
                   dim_count, FO_SUM_DIMS);
  }
  *plan = (fo_sum_plan){.lines = {.scale = job->scale, .factor = job->factor},
                        .early_launch = limits->early_launch};
  fo_line_plan* p = &plan->lines;
  const int pack = FO_LINE_PACK(operands->wide);
  const int itemsize = operands->wide ? sizeof(double) : sizeof(float);
  fo_dim_list list;
  fo_list_dims(&operands->layout, &list);

  p->holds_slices = !request->access && fo_can_hold_slices(job, &list);
  const int at = fo_choose_line(&list, p->holds_slices);
  p->sums_line = at >= 0 && list.summed[at];
  fo_sum_dim line = fo_take_dim(&list, at);
  p->length = line.size;
  p->within_slice = line.stride[FO_SUM_NORM] == 0 && line.stride[FO_SUM_MAX] == 0 &&
                    line.stride[FO_SUM_UPSTREAM] == 0;
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    p->operand[i] = (fo_line_operand){.data = operands->data[i],
                                      .dtype = operands->dtype[i],
                                      .form = form_of(operands, i, &line, &list)};
  }
  const bool is_packed = p->operand[list.leader].form == FO_WHOLE_PACK;
  p->lanes = choose_lanes(p, pack, fo_count_dims(&list, true), request->lanes);

  const fo_sum_dim pieces = fo_pieces_of(&line, (int64_t)p->lanes * pack);
  // At the front, so that neighbouring slots and blocks take neighbouring pieces.
  if (pieces.size > 1) fo_insert_dim(&list, 0, pieces, p->sums_line);
  share_out(p, &list, (int64_t)limits->multiprocessors * FO_LINE_BLOCKS(operands->wide), request);
  if (p->grid.blocks > INT32_MAX) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "a gradient needs 2^31 blocks or more: expected fewer");
  }
  p->grid.shared_bytes = (p->grid.threads * pack + 2 * FO_MAX_THREADS / FO_WARP) * itemsize;
  p->ahead = FO_ROUNDS_AHEAD;
  if (p->splits > 1) plan_join(plan, &line, itemsize, limits);
  set_steps(p, &line, is_packed, pack);
  p->is_plain = !request->access && is_plain(job, p);
  p->is_log = job->kind == FO_LOG_SOFTMAX_TERMS;
  return true;
}
