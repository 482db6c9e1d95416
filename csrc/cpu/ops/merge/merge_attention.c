// merge_attention and its gradient. The weights of neighbouring rows are found together, a lane
// each.
#include <stdatomic.h>
#include <stdlib.h>

#include "core/integers.h"
#include "core/merge_job.h"
#include "cpu/vector/blocks.h"
#include "cpu/vector/threads.h"

enum { HEAD_VECTORS = 4, PARTS_ON_THE_STACK = 32 };

// One state's share of a vector of rows.
typedef struct {
  char *values, *lse;
  int64_t head_step, row_step, lse_step;
  int values_dtype, lse_dtype;
} merge_place;

typedef struct {
  merge_place place;
  vec lse, weight, dot;
} merge_part;

typedef struct {
  const fo_merge_job* job;
  int64_t index[FO_MAX_DIMS];
  int rows;
  merge_part* parts;
} merge_rows;

typedef struct {
  const fo_merge_job* job;
  int64_t line, units_a_line;
  atomic_bool has_failed;
} merge_run;

static merge_place locate(const merge_rows* r, const fo_states* states, int state) {
  const int64_t* pointers = &r->job->table[states->pointers + state * states->pointers_step];
  const int64_t* layout = &r->job->table[states->layout + state * states->layout_step];
  const int64_t* strides = layout + FO_ROW_STRIDES;
  int64_t values = pointers[0] + state * states->values_stride;
  int64_t lse = pointers[1] + state * states->lse_stride;
  for (int64_t d = 0; d < r->job->ndim; ++d) {
    values += r->index[d] * strides[2 * d];
    lse += r->index[d] * strides[2 * d + 1];
  }
  const bool has_rows = r->job->ndim > 0;
  return (merge_place){pointer(values),           pointer(lse),
                       layout[FO_HEAD_STRIDE],    has_rows ? strides[0] : 0,
                       has_rows ? strides[1] : 0, (int)layout[FO_VALUES_DTYPE],
                       (int)layout[FO_LSE_DTYPE]};
}

INLINE vec read_lses(const merge_rows* r, const merge_place* at) {
  return read_vector(at->lse, at->lse_step, at->lse_dtype, r->rows);
}

INLINE void write_lses(const merge_rows* r, const merge_place* at, vec lses) {
  write_vector(at->lse, at->lse_step, at->lse_dtype, r->rows, lses);
}

INLINE char* values_at(const merge_place* at, int row, int64_t first) {
  return at->values + row * at->row_step + first * at->head_step;
}

INLINE vec read_values(const merge_place* at, int row, int64_t first, int64_t head) {
  return read_vector(values_at(at, row, first), at->head_step, at->values_dtype,
                     (int)fo_min(head - first, LANES));
}

INLINE void write_values(const merge_place* at, int row, int64_t first, int64_t head, vec x) {
  write_vector(values_at(at, row, first), at->head_step, at->values_dtype,
               (int)fo_min(head - first, LANES), x);
}

INLINE real log_of_base(const fo_merge_job* job) {
  return (real)(job->log2_base * 0.6931471805599453);
}

// Returns the merged LSEs.
static vec weigh_parts(const merge_rows* r) {
  const fo_merge_job* job = r->job;
  merge_part* const end = r->parts + job->parts;
  vec top = SPLAT(-HIGHEST);
  vec sum = SPLAT(0);
  vec below = SPLAT(0);  // the part of it from LSEs below the largest, whose 1 would swallow it
  for (merge_part* part = r->parts; part < end; ++part) {
    part->place = locate(r, &job->inputs, (int)(part - r->parts));
    const vec lse = read_lses(r, &part->place);
    part->lse = CHOOSE(lse == INFINITY, -lse, lse);
    top = larger(part->lse, top);
  }
  for (merge_part* part = r->parts; part < end; ++part) {
    part->weight = exponential((part->lse - top) * log_of_base(job));
    sum += part->weight;
    below += CHOOSE(part->lse < top, part->weight, SPLAT(0));
  }
  for (merge_part* part = r->parts; part < end; ++part) {
    part->weight = CHOOSE(part->lse == -INFINITY, SPLAT(0), part->weight / sum);
  }
  return top + log_of_one_plus(CHOOSE((sum >= 1) & (sum < 2), below, sum - 1)) / log_of_base(job);
}

INLINE bool is_dense(const merge_place* at) {
  return at->head_step == fo_itemsize(at->values_dtype);
}

INLINE void add_dense(const char* from, int64_t ahead, block b, vec weight, vec* totals,
                      int dtype) {
  for (int k = 0; k < b.vectors; ++k) {
    const char* own = from + (int64_t)k * LANES * fo_itemsize(dtype);
    totals[k] = fused(weight, read_dense(own, lanes_in(b, k), dtype), totals[k]);
    __builtin_prefetch(pointer((intptr_t)own + ahead));
  }
}

INLINE void merge_values(const merge_rows* r, const merge_place* result, int row, int64_t first,
                         block b) {
  const int64_t head = r->job->head;
  // A short head's next row is too near to prefetch.
  const int64_t rows_ahead = head < (int64_t)HEAD_VECTORS * LANES ? LANES : 1;
  vec totals[HEAD_VECTORS] = {{0}};
  for (const merge_part* part = r->parts; part < r->parts + r->job->parts; ++part) {
    if (part->lse[row] == -INFINITY) continue;
    const merge_place* at = &part->place;
    const vec weight = SPLAT(part->weight[row]);
    if (is_dense(at)) {
      const char* from = values_at(at, row, first);
      WITH_DTYPE(at->values_dtype, add_dense, from, rows_ahead * at->row_step, b, weight, totals);
      continue;
    }
    for (int64_t k = 0; k < b.vectors; ++k) {
      totals[k] = fused(weight, read_values(at, row, first + k * LANES, head), totals[k]);
    }
  }
  for (int64_t k = 0; k < b.vectors; ++k)
    write_values(result, row, first + k * LANES, head, totals[k]);
}

static void merge_forward(const merge_rows* r) {
  const int64_t head = r->job->head;
  const int64_t at_once = (int64_t)HEAD_VECTORS * LANES;
  const vec lses = weigh_parts(r);
  const merge_place result = locate(r, &r->job->merged, 0);
  for (int row = 0; row < r->rows; ++row) {
    int64_t first = 0;
    for (; first + at_once <= head; first += at_once)
      merge_values(r, &result, row, first, (block){HEAD_VECTORS, LANES, LANES});
    for (; first + LANES <= head; first += LANES)
      merge_values(r, &result, row, first, (block){1, LANES, LANES});
    if (first < head) merge_values(r, &result, row, first, (block){1, LANES, (int)(head - first)});
  }
  write_lses(r, &result, lses);
}

INLINE block_steps steps_of(const merge_place* at) {
  return (block_steps){at->head_step, at->head_step * LANES, at->row_step, at->values_dtype,
                       fo_itemsize(at->values_dtype)};
}

// The usual case of differentiate_values. On a short head, moving blocks costs more than the rest.
INLINE void differentiate_dense(const merge_rows* r, merge_place upstream, merge_place gradient,
                                merge_part* part, int dtype) {
  const int64_t head = r->job->head;
  const merge_place values = part->place;
  real dots[LANES] = {0};
  for (int row = 0; row < r->rows; ++row) {
    const bool is_empty = part->lse[row] == -INFINITY;
    const real weight = part->weight[row];
    vec dot = SPLAT(0);
    for (int64_t first = 0; first < head; first += LANES) {
      const int count = (int)fo_min(head - first, LANES);
      const char* from = values_at(&values, row, first);
      char* to = values_at(&gradient, row, first);
      const vec pull = read_dense(values_at(&upstream, row, first), count, dtype);
      if (!is_empty) dot = fused(pull, read_dense(from, count, dtype), dot);
      write_dense(to, count, is_empty ? SPLAT(0) : pull * weight, dtype);
      __builtin_prefetch(pointer((intptr_t)from + LANES * values.row_step));
      __builtin_prefetch(pointer((intptr_t)to + LANES * gradient.row_step), 1);
    }
    dots[row] = sum_of_lanes(dot);
  }
  part->dot = load_whole((const char*)dots);
}

INLINE bool are_dense_alike(const merge_place* a, const merge_place* b) {
  return is_dense(a) && is_dense(b) && a->values_dtype == b->values_dtype;
}

// Writes the gradient of a part's values, and finds each row's product with the upstream gradient.
static void differentiate_values(const merge_rows* r, const merge_place* upstream, int index) {
  const fo_merge_job* job = r->job;
  const merge_place gradient = locate(r, &job->gradients, index);
  merge_part* part = &r->parts[index];
  if (job->gradients.has_values && job->gradients.has_lse && are_dense_alike(upstream, &gradient) &&
      are_dense_alike(upstream, &part->place)) {
    WITH_DTYPE(gradient.values_dtype, differentiate_dense, r, *upstream, gradient, part);
    return;
  }
  const block_steps of_pulls = steps_of(upstream);
  const block_steps of_values = steps_of(&part->place);
  const block_steps of_gradient = steps_of(&gradient);
  part->dot = SPLAT(0);
  for (int row = 0; row < r->rows; ++row) {
    const bool is_empty = part->lse[row] == -INFINITY;
    const real weight = part->weight[row];
    vec dot = SPLAT(0);
    for (int64_t first = 0; first < job->head; first += (int64_t)STRIP * LANES) {
      const block b = block_along(job->head - first);
      vec pulls[STRIP];
      vec values[STRIP];
      if (!is_empty) read_block(values_at(upstream, row, first), &of_pulls, b, pulls);
      if (job->gradients.has_lse && !is_empty) {
        read_block(values_at(&part->place, row, first), &of_values, b, values);
        EACH_VECTOR(k, b.vectors) dot = fused(pulls[k], values[k], dot);
      }
      if (!job->gradients.has_values) continue;
      EACH_VECTOR(k, b.vectors) values[k] = is_empty ? SPLAT(0) : pulls[k] * weight;
      write_block(values_at(&gradient, row, first), &of_gradient, b, values);
    }
    part->dot[row] = sum_of_lanes(dot);
  }
}

static void merge_backward(const merge_rows* r) {
  const fo_merge_job* job = r->job;
  const merge_place upstream = locate(r, &job->merged, 0);
  weigh_parts(r);
  vec mean = SPLAT(0);
  for (int i = 0; i < job->parts; ++i) {
    differentiate_values(r, &upstream, i);
    mean = fused(r->parts[i].weight, r->parts[i].dot, mean);
  }
  for (int i = 0; job->gradients.has_lse && i < job->parts; ++i) {
    const merge_part* part = &r->parts[i];
    const merge_place gradient = locate(r, &job->gradients, i);
    const vec pull = (part->dot - mean) * log_of_base(job) + read_lses(r, &upstream);
    write_lses(r, &gradient, CHOOSE(part->lse == -INFINITY, SPLAT(0), part->weight * pull));
  }
}

static void merge_units(int64_t begin, int64_t end, void* context) {
  merge_run* run = context;
  const fo_merge_job* job = run->job;
  merge_part few[PARTS_ON_THE_STACK];
  merge_part* many = NULL;
  if (job->parts > PARTS_ON_THE_STACK) {
    many = aligned_alloc(sizeof(vec), job->parts * sizeof(merge_part));
    if (!many) {
      atomic_store(&run->has_failed, true);
      return;
    }
  }
  merge_rows r = {.job = job, .parts = many ? many : few};
  for (int64_t unit = begin; unit < end; ++unit) {
    r.index[0] = unit % run->units_a_line * LANES;
    r.rows = (int)fo_min(run->line - r.index[0], LANES);
    int64_t outer = unit / run->units_a_line;
    for (int d = 1; d < job->ndim; outer /= job->table[d++]) r.index[d] = outer % job->table[d];
    (job->op.is_gradient ? merge_backward : merge_forward)(&r);
  }
  free(many);
}

bool KERNEL(merge)(const fo_merge_job* job) {
  if (job->rows == 0) return true;
  const int64_t line = job->ndim > 0 ? job->table[0] : 1;
  merge_run run = {job, line, fo_ceil_div(line, LANES), false};
  const int64_t elements = fo_min(line, LANES) * (job->head + 1) * job->parts;
  in_parallel(job->rows / line * run.units_a_line, elements, merge_units, &run);
  return !atomic_load(&run.has_failed);
}
