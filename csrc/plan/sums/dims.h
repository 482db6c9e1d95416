// A sum's dims, as a back end gives them out. An index of -1 stands for a dim of one element.
#ifndef FUSEDOPS_PLAN_SUMS_DIMS_H
#define FUSEDOPS_PLAN_SUMS_DIMS_H

#include "plan/sums/plan.h"

#define FO_LONGEST_HELD_SLICE(wide) ((int64_t)FO_MAX_THREADS * FO_LINE_PACK(wide))

typedef struct {
  int count;
  int leader;  // the operand with the most elements, whose order in memory counts
  bool summed[FO_MAX_DIMS];
  fo_sum_dim dims[FO_MAX_DIMS];
} fo_dim_list;

fo_sum_dim fo_sum_dim_of(const fo_dim* dim);

// Those of more than one element.
void fo_list_dims(const fo_layout* layout, fo_dim_list* list);

void fo_insert_dim(fo_dim_list* list, int at, fo_sum_dim dim, bool summed);
fo_sum_dim fo_take_dim(fo_dim_list* list, int at);
int fo_innermost_dim(const fo_dim_list* list);
int fo_longest_dim(const fo_dim_list* list, bool only_summed);

// The elements of all the summed dims, or of all the others.
int64_t fo_count_dims(const fo_dim_list* list, bool summed);

// The dim that steps along a line by so many elements.
fo_sum_dim fo_pieces_of(const fo_sum_dim* line, int64_t elements);

// Whether a softmax's slices lie along memory, and are short enough to find their norms on the way.
bool fo_can_hold_slices(const fo_sum_job* job, const fo_dim_list* list);

// The dim that packs and vectors lie along.
int fo_choose_line(const fo_dim_list* list, bool holds_slices);

#endif
