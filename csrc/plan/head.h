// How a linear form on the fused head is cut into chunks, and its products into tiles.
#ifndef FUSEDOPS_PLAN_HEAD_H
#define FUSEDOPS_PLAN_HEAD_H

#include "core/head/job.h"

typedef struct {
  int64_t tokens, classes, hidden, picks;
  bool differentiates;  // so E is stored
  int tile_fields;      // that are wanted, of those before FO_TILE_SCALE_TERM
  bool has_scale_terms;
  int64_t weighted_columns;  // see fo_head_job
  int64_t limit;             // in bytes
  int64_t block_tokens;      // for chunks to end with if they can, or 0
  int64_t kept_bytes;        // if E's place is given
  int workers;
} fo_head_demand;

// Whether the sizes suit it, and the limit holds a band of tokens with all that any pass needs.
bool fo_head_fits(const fo_head_demand* demand);

fo_head_plan fo_plan_head(const fo_head_demand* demand);

// Against soft targets, each model's fp32 logits are stored too, for fewer bands at a time than a
// chunk has. `teacher_hidden` is 0 with no teacher. Returns those bands, or 0 if not even one fits.
int fo_plan_soft_head(const fo_head_demand* demand, int64_t teacher_hidden, fo_head_plan* plan,
                      fo_head_plan* teacher_plan);

// Of E, for that many bands.
int64_t fo_exponentials_bytes(int64_t classes, int bands);

#endif
