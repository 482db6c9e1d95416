#include "ops/merge/table.h"

#include <string.h>

// The merged LSE's dims are the rows' dims.
static const fo_tensor* row_shape(const fo_merge_roles* roles) { return roles->states[1]->lses; }

static int64_t row_stride(const fo_attention_states* states, const fo_tensor* tensors, int i,
                          int dim) {
  return tensors ? tensors[i].strides[dim + (states->dim >= 0 && dim >= states->dim)] : 0;
}

// Whether every tensor steps evenly from dim `inner`, by now of `size`, into dim `outer`.
static bool continues(const fo_merge_roles* roles, int inner, int64_t size, int outer) {
  for (int role = 0; role < roles->count; ++role) {
    const fo_attention_states* s = roles->states[role];
    for (int i = 0; i < s->count; ++i) {
      if (row_stride(s, s->values, i, outer) != row_stride(s, s->values, i, inner) * size ||
          row_stride(s, s->lses, i, outer) != row_stride(s, s->lses, i, inner) * size) {
        return false;
      }
    }
  }
  return true;
}

// Writes the sizes, and for each the tensors' dim that has its stride. Returns how many.
static int coalesce(const fo_merge_roles* roles, int64_t* sizes, int* dims) {
  const fo_tensor* rows = row_shape(roles);
  int count = 0;
  for (int d = rows->ndim - 1; d >= 0; --d) {
    if (rows->shape[d] == 1) continue;
    if (count > 0 && continues(roles, dims[count - 1], sizes[count - 1], d)) {
      sizes[count - 1] *= rows->shape[d];
    } else {
      dims[count] = d;
      sizes[count++] = rows->shape[d];
    }
  }
  return count;
}

static void write_layout(const fo_attention_states* s, int i, const int* dims, int ndim,
                         int64_t* layout) {
  const fo_tensor* values = s->values ? &s->values[i] : NULL;
  layout[FO_VALUES_DTYPE] = values ? values->dtype : FO_F32;
  layout[FO_LSE_DTYPE] = s->lses ? s->lses[i].dtype : FO_F32;
  layout[FO_HEAD_STRIDE] = values ? values->strides[values->ndim - 1] : 0;
  for (int d = 0; d < ndim; ++d) {
    layout[FO_ROW_STRIDES + 2 * d] = row_stride(s, s->values, i, dims[d]);
    layout[FO_ROW_STRIDES + 2 * d + 1] = row_stride(s, s->lses, i, dims[d]);
  }
}

static fo_states write_states(const fo_attention_states* s, const int* dims, int64_t* table,
                              fo_merge_job* job) {
  fo_states states = {.pointers = job->words, .has_values = s->values, .has_lse = s->lses};
  if (s->dim >= 0) {
    states.values_stride = s->values ? s->values->strides[s->dim] : 0;
    states.lse_stride = s->lses ? s->lses->strides[s->dim] : 0;
  } else {
    states.pointers_step = 2;
  }
  for (int i = 0; i < s->count; ++i) {
    table[job->words++] = s->values ? (intptr_t)s->values[i].data : 0;
    table[job->words++] = s->lses ? (intptr_t)s->lses[i].data : 0;
  }
  states.layout = job->words;
  const int step = FO_ROW_STRIDES + 2 * job->ndim;
  for (int i = 0; i < s->count; ++i) {
    int64_t* layout = &table[states.layout + i * step];
    write_layout(s, i, dims, job->ndim, layout);
    if (memcmp(layout, &table[states.layout], step * sizeof *layout) != 0)
      states.layout_step = step;
  }
  job->words += states.layout_step > 0 ? s->count * step : step;
  return states;
}

int64_t fo_most_table_words(const fo_merge_roles* roles) {
  const int64_t ndim = row_shape(roles)->ndim;
  int64_t words = ndim;
  for (int role = 0; role < roles->count; ++role) {
    words += roles->states[role]->count * (2 + FO_ROW_STRIDES + 2 * ndim);
  }
  return words;
}

void fo_write_merge_table(const fo_merge_roles* roles, int64_t* table, fo_merge_job* job) {
  int dims[FO_MAX_DIMS];
  job->table = table;
  job->words = job->ndim = coalesce(roles, table, dims);
  job->rows = 1;
  for (int d = 0; d < job->ndim; ++d) job->rows *= table[d];
  job->inputs = write_states(roles->states[0], dims, table, job);
  job->merged = write_states(roles->states[1], dims, table, job);
  if (job->op.is_gradient) job->gradients = write_states(roles->states[2], dims, table, job);
}
