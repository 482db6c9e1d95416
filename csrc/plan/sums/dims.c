#include "plan/sums/dims.h"

#include "core/integers.h"
#include "plan/sums/tuning.h"

fo_sum_dim fo_sum_dim_of(const fo_dim* dim) {
  fo_sum_dim copy = {.size = dim->size};
  memcpy(copy.stride, dim->stride, sizeof copy.stride);
  return copy;
}

void fo_insert_dim(fo_dim_list* list, int at, fo_sum_dim dim, bool summed) {
  for (int d = list->count++; d > at; --d) {
    list->dims[d] = list->dims[d - 1];
    list->summed[d] = list->summed[d - 1];
  }
  list->dims[at] = dim;
  list->summed[at] = summed;
}

fo_sum_dim fo_take_dim(fo_dim_list* list, int at) {
  if (at < 0) return (fo_sum_dim){.size = 1};
  const fo_sum_dim dim = list->dims[at];
  for (--list->count; at < list->count; ++at) {
    list->dims[at] = list->dims[at + 1];
    list->summed[at] = list->summed[at + 1];
  }
  return dim;
}

void fo_list_dims(const fo_layout* layout, fo_dim_list* list) {
  list->count = list->leader = 0;
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const bool summed = d >= layout->kept_count;
    const fo_dim* dim = summed ? &layout->reduced[d - layout->kept_count] : &layout->kept[d];
    if (dim->size > 1) fo_insert_dim(list, list->count, fo_sum_dim_of(dim), summed);
  }
  int64_t most = 0;
  for (int operand = 0; operand < FO_SUM_OPERANDS; ++operand) {
    int64_t elements = 1;
    for (int d = 0; d < list->count; ++d) {
      if (list->dims[d].stride[operand] != 0) elements *= list->dims[d].size;
    }
    if (elements > most) most = elements, list->leader = operand;
  }
}

int fo_innermost_dim(const fo_dim_list* list) {
  int found = list->count > 0 ? 0 : -1;
  for (int d = 1; d < list->count; ++d) {
    const int64_t step = fo_abs(list->dims[d].stride[list->leader]);
    const int64_t least = fo_abs(list->dims[found].stride[list->leader]);
    if (step != 0 && (least == 0 || step < least)) found = d;
  }
  return found;
}

int fo_longest_dim(const fo_dim_list* list, bool only_summed) {
  int found = -1;
  for (int d = 0; d < list->count; ++d) {
    if (only_summed && !list->summed[d]) continue;
    if (found < 0 || list->dims[d].size > list->dims[found].size) found = d;
  }
  return found;
}

fo_sum_dim fo_pieces_of(const fo_sum_dim* line, int64_t elements) {
  fo_sum_dim dim = {fo_ceil_div(line->size, elements), elements, {0}};
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) dim.stride[i] = line->stride[i] * elements;
  return dim;
}

int64_t fo_count_dims(const fo_dim_list* list, bool summed) {
  int64_t count = 1;
  for (int d = 0; d < list->count; ++d) count *= list->summed[d] == summed ? list->dims[d].size : 1;
  return count;
}

bool fo_can_hold_slices(const fo_sum_job* job, const fo_dim_list* list) {
  const int at = fo_innermost_dim(list);
  return (job->kind == FO_SOFTMAX_TERMS || job->kind == FO_LOG_SOFTMAX_TERMS) && at >= 0 &&
         list->dims[at].stride[FO_SUM_NORM] == 0 &&
         list->dims[at].size <= FO_LONGEST_HELD_SLICE(job->operands.wide);
}

int fo_choose_line(const fo_dim_list* list, bool holds_slices) {
  const int at = fo_innermost_dim(list);
  const bool serves = at < 0 || holds_slices || list->dims[at].size >= FO_SHORTEST_SUMMED_LINE;
  return serves ? at : fo_longest_dim(list, false);
}
