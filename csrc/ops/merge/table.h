// Writes a merge's table from tensors whose shapes have been checked.
#ifndef FUSEDOPS_OPS_MERGE_TABLE_H
#define FUSEDOPS_OPS_MERGE_TABLE_H

#include "ops/merge/merge_attention.h"

// Inputs, merged and, in backward, gradients: as in fo_merge_job.
typedef struct {
  int count;
  const fo_attention_states* states[3];
} fo_merge_roles;

int64_t fo_most_table_words(const fo_merge_roles* roles);

// Fills in the job's table, dims and states.
void fo_write_merge_table(const fo_merge_roles* roles, int64_t* table, fo_merge_job* job);

#endif
