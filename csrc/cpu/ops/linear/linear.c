// The copies and sums of a linear form: see core/linear_jobs.h.
#include "core/integers.h"
#include "core/linear_jobs.h"
#include "core/linear_rules.h"
#include "cpu/vector/access.h"
#include "cpu/vector/threads.h"

enum { COPIED_RUN = 1 << 14 };  // elements of a row that a thread takes at once

typedef struct {
  const fo_copy_job* job;
  real factor;
  int64_t runs;  // in a row
} row_copy;

static void copy_bits(const char* from, int64_t from_step, char* to, int64_t to_step, int itemsize,
                      int64_t count) {
  if (from_step == itemsize && to_step == itemsize) {
    memcpy(to, from, (size_t)(count * itemsize));
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    memcpy(to + i * to_step, from + i * from_step, (size_t)itemsize);
}

static void copy_run(const row_copy* copy, const char* from, char* to, int64_t count) {
  const fo_copy_job* job = copy->job;
  const fo_matrix* source = &job->from.matrix;
  const int64_t step = job->to.column_step;
  if (from && source->dtype == job->to.dtype && !job->factor.data) {
    copy_bits(from, source->column_step, to, step, fo_itemsize(source->dtype), count);
    return;
  }
  if (!fo_is_float(job->to.dtype)) return;  // the index of a row that does not exist
  for (int64_t i = 0; i < count; i += LANES) {
    const int lanes = (int)fo_min(count - i, LANES);
    const vec x = from ? copy->factor * read_vector(from + i * source->column_step,
                                                    source->column_step, (int)source->dtype, lanes)
                       : SPLAT(job->fill);
    write_vector(to + i * step, step, (int)job->to.dtype, lanes, x);
  }
}

static void copy_runs(int64_t begin, int64_t end, void* context) {
  const row_copy* copy = context;
  const fo_copy_job* job = copy->job;
  for (int64_t run = begin; run < end; ++run) {
    const int64_t first = run % copy->runs * COPIED_RUN;
    const char* from = fo_copy_source(job, run / copy->runs);
    char* to = fo_copy_destination(job, run / copy->runs);
    if (!to) continue;
    copy_run(copy, from ? from + first * job->from.matrix.column_step : NULL,
             to + first * job->to.column_step, fo_min(job->to.columns - first, COPIED_RUN));
  }
}

bool KERNEL(copy)(const fo_copy_job* job) {
  double factor = 1;
  if (job->factor.data) fo_read_run(&factor, 1, job->factor.data, 0, job->factor.dtype);
  if (factor == 1 && job->from.matrix.data == job->to.data) return true;
  row_copy copy = {job, (real)factor, fo_ceil_div(job->to.columns, COPIED_RUN)};
  in_parallel(job->rows * copy.runs, fo_min(job->to.columns, COPIED_RUN), copy_runs, &copy);
  return true;
}

// Of up to STRIP rows, and a vector of columns.
static vec sum_some_rows(const fo_matrix* values, int64_t row, int64_t column, int lanes) {
  const int count = (int)fo_min(values->rows - row, STRIP);
  const char* from = values->data + row * values->row_step + column * values->column_step;
  vec terms[STRIP];
  for (int k = 0; k < count; ++k) {
    terms[k] =
        read_vector(from + k * values->row_step, values->column_step, (int)values->dtype, lanes);
  }
  return sum_of(terms, count);
}

// An item is a strip of columns. Kahan's sum keeps the error from growing with the rows.
static void sum_columns(int64_t begin, int64_t end, void* context) {
  const fo_column_sum_job* job = context;
  const int64_t columns = job->values.columns;
  for (int64_t first = begin * STRIP * LANES; first < end * STRIP * LANES;
       first += (int64_t)STRIP * LANES) {
    const int width = (int)fo_min(columns - first, (int64_t)STRIP * LANES);
    vec sums[STRIP] = {{0}};
    vec lost[STRIP] = {{0}};
    for (int64_t row = 0; row < job->values.rows; row += STRIP) {
      for (int k = 0, at = 0; at < width; ++k, at += LANES) {
        const int lanes = (int)fo_min(width - at, LANES);
        const vec term = sum_some_rows(&job->values, row, first + at, lanes) + lost[k];
        const vec sum = sums[k] + term;
        lost[k] = term - (sum - sums[k]);
        sums[k] = sum;
      }
    }
    for (int k = 0, at = 0; at < width; ++k, at += LANES) {
      const int lanes = (int)fo_min(width - at, LANES);
      char* total = job->total.data + (first + at) * (int64_t)sizeof(real);
      if (job->accumulates) sums[k] += read_vector(total, sizeof(real), REAL_DTYPE, lanes);
      write_vector(total, sizeof(real), REAL_DTYPE, lanes, sums[k]);
    }
  }
}

bool KERNEL(column_sums)(const fo_column_sum_job* job) {
  fo_column_sum_job own = *job;
  const int64_t width = (int64_t)STRIP * LANES;
  in_parallel(fo_ceil_div(own.values.columns, width), own.values.rows * width, sum_columns, &own);
  return true;
}
