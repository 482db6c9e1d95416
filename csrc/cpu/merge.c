// merge_attention on the CPU: one row after another, a tile of doubles at a time.
#include <math.h>

#include "core/integers.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"

enum { TILE = 256 };

typedef struct {
  const fo_merge_job* job;
  int64_t index[FO_MAX_DIMS];
  double max, sum;  // of the parts' weights
} row;

// One state's share of a row.
typedef struct {
  char* values;
  char* lse;
  int64_t head_stride;
  fo_dtype values_dtype, lse_dtype;
} place;

static char* pointer(int64_t word) {
  return (char*)(intptr_t)word;  // NOLINT(performance-no-int-to-ptr): the table holds addresses
}

static place locate(const row* r, const fo_states* states, int state) {
  const int64_t* pointers = &r->job->table[states->pointers + state * states->pointers_step];
  const int64_t* layout = &r->job->table[states->layout + state * states->layout_step];
  int64_t values = pointers[0] + state * states->values_stride;
  int64_t lse = pointers[1] + state * states->lse_stride;
  for (int d = 0; d < r->job->ndim; ++d) {
    values += r->index[d] * layout[FO_ROW_STRIDES + 2 * d];
    lse += r->index[d] * layout[FO_ROW_STRIDES + 2 * d + 1];
  }
  return (place){pointer(values), pointer(lse), layout[FO_HEAD_STRIDE],
                 (fo_dtype)layout[FO_VALUES_DTYPE], (fo_dtype)layout[FO_LSE_DTYPE]};
}

static double read_lse(place at) {
  double lse;
  fo_read_run(&lse, 1, at.lse, 0, at.lse_dtype);
  return lse;
}

static void write_lse(place at, double lse) { fo_write_run(&lse, 1, at.lse, 0, at.lse_dtype); }

static int tile_size(const row* r, int64_t first) {
  return (int)fo_min(r->job->head - first, TILE);
}

static void read_tile(const row* r, place at, int64_t first, double* values) {
  fo_read_run(values, tile_size(r, first), at.values + first * at.head_stride, at.head_stride,
              at.values_dtype);
}

static void write_tile(const row* r, place at, int64_t first, const double* values) {
  fo_write_run(values, tile_size(r, first), at.values + first * at.head_stride, at.head_stride,
               at.values_dtype);
}

static double term_of(const row* r, double lse) { return exp2((lse - r->max) * r->job->log2_base); }

static void sum_weights(row* r) {
  const fo_merge_job* job = r->job;
  r->max = -INFINITY;
  r->sum = 0;
  for (int part = 0; part < job->parts; ++part) {
    const double lse = read_lse(locate(r, &job->inputs, part));
    if (!isinf(lse)) r->max = fmax(r->max, lse);
  }
  for (int part = 0; part < job->parts; ++part) {
    const double lse = read_lse(locate(r, &job->inputs, part));
    if (!isinf(lse)) r->sum += term_of(r, lse);
  }
}

static void merge_row(const row* r) {
  const fo_merge_job* job = r->job;
  const place result = locate(r, &job->merged, 0);
  for (int64_t first = 0; first < job->head; first += TILE) {
    double total[TILE] = {0};
    double values[TILE];
    for (int part = 0; part < job->parts; ++part) {
      const place input = locate(r, &job->inputs, part);
      const double lse = read_lse(input);
      if (isinf(lse)) continue;
      const double weight = term_of(r, lse) / r->sum;
      read_tile(r, input, first, values);
      for (int i = 0; i < tile_size(r, first); ++i) total[i] += weight * values[i];
    }
    write_tile(r, result, first, total);
  }
  write_lse(result, r->max + log2(r->sum) / job->log2_base);  // last, since it may be a part's
}

static double dot(const row* r, place a, place b) {
  double total = 0;
  for (int64_t first = 0; first < r->job->head; first += TILE) {
    double left[TILE];
    double right[TILE];
    read_tile(r, a, first, left);
    read_tile(r, b, first, right);
    for (int i = 0; i < tile_size(r, first); ++i) total += left[i] * right[i];
  }
  return total;
}

static void write_scaled(const row* r, place to, place from, bool empty, double weight) {
  for (int64_t first = 0; first < r->job->head; first += TILE) {
    double values[TILE];
    read_tile(r, from, first, values);
    for (int i = 0; i < tile_size(r, first); ++i) values[i] = empty ? 0 : values[i] * weight;
    write_tile(r, to, first, values);
  }
}

static void differentiate_row(const row* r) {
  const fo_merge_job* job = r->job;
  const place upstream = locate(r, &job->merged, 0);
  double mean = 0;
  for (int part = 0; job->gradients.has_lse && part < job->parts; ++part) {
    const place input = locate(r, &job->inputs, part);
    const double lse = read_lse(input);
    if (!isinf(lse)) mean += term_of(r, lse) / r->sum * dot(r, upstream, input);
  }
  for (int part = 0; part < job->parts; ++part) {
    const place input = locate(r, &job->inputs, part);
    const place gradient = locate(r, &job->gradients, part);
    const double lse = read_lse(input);
    const double weight = term_of(r, lse) / r->sum;
    if (job->gradients.has_values) write_scaled(r, gradient, upstream, isinf(lse), weight);
    if (!job->gradients.has_lse) continue;
    const double pull = (dot(r, upstream, input) - mean) * job->log2_base * log(2);
    write_lse(gradient, isinf(lse) ? 0 : weight * (pull + read_lse(upstream)));
  }
}

bool fo_cpu_run_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                      fo_error* error) {
  (void)plan, (void)launch, (void)error;
  row r = {.job = job};
  for (int64_t left = job->rows; left > 0; --left) {
    sum_weights(&r);
    (job->backward ? differentiate_row : merge_row)(&r);
    for (int d = 0; d < job->ndim && ++r.index[d] == job->table[d]; ++d) r.index[d] = 0;
  }
  return true;
}
