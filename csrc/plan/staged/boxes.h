// What the staged strategy's files share.
#ifndef FUSEDOPS_PLAN_STAGED_BOXES_H
#define FUSEDOPS_PLAN_STAGED_BOXES_H

#include "plan/planner.h"

static inline const fo_dim* fo_box_dim(const fo_planner* planner, int dim) {
  static const fo_dim none = {.size = 1};
  const fo_layout* layout = &planner->operands->layout;
  if (dim == FO_BOX_AXIS) return &layout->reduced[0];
  return dim - FO_BOX_LINE < layout->kept_count ? &layout->kept[dim - FO_BOX_LINE] : &none;
}

// regions.c. The first returns the bytes that the region takes, or 0 if it is no row of runs.
// With `padding`, runs that could be one are kept apart, and each step of it adds a vector between.
int64_t fo_lay_out_region(const fo_planner* planner, int operand, int padding, fo_plan* plan);
// How many turns shared memory needs for one access of a warp.
int fo_bank_conflicts(const fo_staging* staging, int operand);
// Whether each of the output's elements has the size and the address modulo 16 of the input's.
bool fo_lies_as_input(const fo_planner* planner);
// placing.c: false if the box can't be staged.
bool fo_place_regions(const fo_planner* planner, fo_plan* plan);

#endif
