// Tensors as matrices, and the uses of the back end's one copy job.
#include "ops/linear/loop.h"

fo_nested_matrix fo_nested(const fo_tensor* tensor, int first, int dims) {
  const int across = first > 0 ? 0 : dims;
  const bool has_columns = across < tensor->ndim;
  fo_nested_matrix nested = {.matrix = {.owner = tensor,
                                        .data = tensor->data,
                                        .dtype = tensor->dtype,
                                        .rows = 1,
                                        .columns = has_columns ? tensor->shape[across] : 1,
                                        .column_step = has_columns ? tensor->strides[across]
                                                                   : fo_itemsize(tensor->dtype)}};
  fo_matrix* m = &nested.matrix;
  m->row_step = m->columns * m->column_step;
  int64_t run = 1;  // rows that are m->row_step apart
  for (int d = first + dims - 1; d >= first; --d) {
    if (tensor->shape[d] == 1) continue;
    if (run > 1 && tensor->strides[d] != run * m->row_step) {
      nested.inner[nested.inner_dims].size = run;
      nested.inner[nested.inner_dims++].step = m->row_step;
      run = 1;
    }
    if (run == 1) m->row_step = tensor->strides[d];
    run *= tensor->shape[d];
    m->rows *= tensor->shape[d];
  }
  if (fo_is_empty(tensor)) nested.inner_dims = 0;
  return nested;
}

fo_matrix fo_matrix_of(const fo_tensor* tensor) {
  if (!tensor) return (fo_matrix){.owner = NULL};
  return fo_nested(tensor, 0, tensor->ndim > 0 ? tensor->ndim - 1 : 0).matrix;
}

const fo_tensor* fo_view_matrix(const fo_loop* loop, const char* name, fo_matrix m, int ndim,
                                fo_tensor* room) {
  if (!m.owner) return NULL;
  *room = (fo_tensor){.name = name,
                      .data = m.data,
                      .dtype = m.dtype,
                      .device = loop->call->input->device,
                      .ndim = ndim,
                      .shape = {m.rows, m.columns},
                      .strides = {m.row_step, m.column_step}};
  return room;
}

bool fo_sum_columns(const fo_loop* loop, const fo_column_sum_job* job) {
  const fo_launch launch = fo_start_job(loop);
  return fo_end_job(loop, loop->backend->run_column_sums(job, &launch, loop->error));
}

bool fo_run_copy(const fo_loop* loop, const fo_copy_job* job) {
  if (job->rows == 0 || job->to.columns == 0) return true;
  const fo_launch launch = fo_start_job(loop);
  return fo_end_job(loop, loop->backend->run_copy(job, &launch, loop->error));
}

static bool is_one_run(fo_matrix m) { return m.row_step == m.columns * m.column_step; }

// Every row to its own place, so the job is free to take them in the order of the memory.
static bool copy_whole(const fo_loop* loop, fo_matrix from, fo_matrix to, fo_copy_job* job) {
  if (to.columns == 1 || (to.rows > 1 && to.row_step < to.column_step)) {
    from = fo_transposed(from);
    to = fo_transposed(to);
  }
  if (is_one_run(from) && is_one_run(to)) {
    from.columns = to.columns *= to.rows;
    from.rows = to.rows = 1;
  }
  job->rows = to.rows;
  job->from.matrix = from;
  job->to = to;
  return fo_run_copy(loop, job);
}

bool fo_copy(const fo_loop* loop, fo_matrix from, fo_matrix to) {
  return from.data == to.data || copy_whole(loop, from, to, &(fo_copy_job){.first = 0});
}

bool fo_fill(const fo_loop* loop, fo_matrix to, double value) {
  return !to.owner || copy_whole(loop, fo_matrix_of(NULL), to, &(fo_copy_job){.fill = value});
}

bool fo_scale_by(const fo_loop* loop, fo_matrix factor, fo_matrix from, fo_matrix to) {
  return copy_whole(loop, from, to, &(fo_copy_job){.factor = factor});
}

bool fo_gather(const fo_loop* loop, const fo_nested_matrix* from, fo_matrix rows, fo_matrix to) {
  fo_copy_job job = {.rows = to.rows, .from = *from, .from_rows = rows, .to = to};
  return fo_run_copy(loop, &job);
}

bool fo_scatter(const fo_loop* loop, fo_matrix from, fo_matrix rows, fo_matrix to) {
  fo_copy_job job = {.rows = from.rows, .from.matrix = from, .to = to, .to_rows = rows};
  return fo_run_copy(loop, &job);
}
