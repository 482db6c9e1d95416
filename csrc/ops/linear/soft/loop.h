// A loop for each model, which go through the same chunks.
#ifndef FUSEDOPS_OPS_LINEAR_SOFT_LOOP_H
#define FUSEDOPS_OPS_LINEAR_SOFT_LOOP_H

#include "ops/linear/loop.h"
#include "ops/linear/soft/soft.h"

// The values that a loss reads of each token, and then those that it writes.
enum {
  FO_FLAGS_COLUMN,
  FO_UPSTREAM_COLUMN,
  FO_SCALE_COLUMN,
  FO_TOKEN_WEIGHT_COLUMN,
  FO_LOSS_COLUMN,
  FO_SCALE_GRADIENT_COLUMN,
  FO_DETAIL_COLUMNS,
  FO_SOFT_COLUMNS = FO_DETAIL_COLUMNS + FO_DETAILS,
};

typedef struct {
  const fo_soft_linear_call* call;
  fo_linear_call student_call, teacher_call;
  fo_loop student, teacher;
  bool has_teacher;
  int stored_bands;  // on the fused head

  fo_nested_matrix probabilities;
  fo_matrix columns[FO_SOFT_COLUMNS];  // the call's
  fo_matrix staged[FO_SOFT_COLUMNS];   // for the rows whose logits are held at once
  fo_matrix stats, carried;
  fo_matrix tile_sums[2];  // of each model, if the fused head's product makes them
} fo_soft_loop;

// Tokens whose logits are held. They are `rows`, or if that is absent those from `first` on.
typedef struct {
  int64_t first, count;
  fo_matrix rows;
  fo_matrix logits, teacher_logits, gradient;
  // As in fo_soft_call.
  const int32_t* end;
  int64_t first_row, slab_step;
} fo_held_tokens;

// workspace.c. It checks the call, chooses the route, and sets every matrix.
bool fo_open_soft_loop(fo_soft_loop* loop, const fo_tensor* workspace, fo_host* host,
                       fo_error* error, int64_t* bytes);

// losses.c
bool fo_start_soft_losses(const fo_soft_loop* loop);
bool fo_take_soft_losses(const fo_soft_loop* loop, const fo_held_tokens* held);

// fused.c
bool fo_run_soft_fused(fo_soft_loop* loop);

#endif
