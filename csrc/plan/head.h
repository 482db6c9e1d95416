// How a linear form on the fused head is cut into chunks, and its products into tiles.
#ifndef FUSEDOPS_PLAN_HEAD_H
#define FUSEDOPS_PLAN_HEAD_H

#include "core/head/job.h"

typedef struct {
  int64_t tokens, classes, hidden;
  bool differentiates;  // so E is stored
  bool has_entropy;
  int64_t limit;           // in bytes
  int64_t gradient_bytes;  // of the weight's, if E may lie in it
  int workers;
} fo_head_demand;

// Whether the sizes suit it, and the limit holds a band of tokens with all that any pass needs.
bool fo_head_fits(const fo_head_demand* demand);

fo_head_plan fo_plan_head(const fo_head_demand* demand);

#endif
