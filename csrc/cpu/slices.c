// The slice operators on the CPU: one slice after another, a tile of doubles at a time.
#include <float.h>
#include <math.h>

#include "core/integers.h"
#include "core/max_sum.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"

enum { TILE = 128 };

typedef struct {
  int64_t offset[FO_OPERANDS];
} position;

typedef struct {
  const fo_job* job;
  position start;
  int count;
  double values[TILE];    // z, or the forward result in softmax's backward
  double upstream[TILE];  // only there
  double kept[TILE];      // only with a mask
} tile;

// A sum with the rounding error of its additions, which a long slice of doubles would show.
typedef struct {
  double max, sum, lost;
} state;

static position advance(position from, const fo_dim* dims, int count, int64_t index) {
  for (int d = 0; d < count; ++d) {
    const int64_t along = d + 1 < count ? index % dims[d].size : index;
    if (d + 1 < count) index /= dims[d].size;
    for (int operand = 0; operand < FO_OPERANDS; ++operand) {
      from.offset[operand] += along * dims[d].stride[operand];
    }
  }
  return from;
}

static char* address(const fo_job* job, const position* at, fo_operand operand) {
  return job->data[operand] + at->offset[operand];
}

static void read_operand(const tile* t, fo_operand operand, double* values) {
  fo_read_run(values, t->count, address(t->job, &t->start, operand),
              t->job->layout.reduced[0].stride[operand], t->job->dtype[operand]);
}

static void read_or_fill(const tile* t, fo_operand operand, double fill, double* values) {
  if (fo_has(t->job, operand)) {
    read_operand(t, operand, values);
  } else {
    for (int i = 0; i < t->count; ++i) values[i] = fill;
  }
}

static void apply_scale_and_bias(tile* t) {
  const fo_job* job = t->job;
  if (job->scale == 1 && !fo_has(job, FO_SCALE) && !fo_has(job, FO_BIAS)) return;
  double scale[TILE];
  double bias[TILE];
  read_or_fill(t, FO_SCALE, job->scale, scale);
  read_or_fill(t, FO_BIAS, 0, bias);
  for (int i = 0; i < t->count; ++i) {
    const double z = t->values[i] * scale[i] + bias[i];
    // Unless the job is wide, the stats are fp32, and must hold the maximum exactly.
    t->values[i] = job->wide ? z : (float)z;
  }
}

static void load(tile* t, const fo_job* job, const position* segment, int64_t first) {
  const bool backward = job->kernel == FO_SOFTMAX_BACKWARD;
  t->job = job;
  t->start = advance(*segment, job->layout.reduced, 1, first);
  t->count = (int)fo_min(job->layout.reduced[0].size - first, TILE);
  read_operand(t, FO_INPUT, t->values);
  if (backward) read_operand(t, FO_UPSTREAM, t->upstream);
  apply_scale_and_bias(t);
  if (!fo_has(job, FO_MASK)) return;
  read_operand(t, FO_MASK, t->kept);
  for (int i = 0; i < t->count; ++i) {
    if (t->kept[i] != 0) continue;
    t->values[i] = backward ? 0 : -INFINITY;
    t->upstream[i] = 0;
  }
}

static void add_term(state* s, double term) {
  const double sum = s->sum + term;
  if (isfinite(sum)) {
    s->lost += fabs(s->sum) >= fabs(term) ? (s->sum - sum) + term : (term - sum) + s->sum;
  }
  s->sum = sum;
}

static void absorb(state* s, const tile* t) {
  const fo_job* job = t->job;
  if (job->kernel == FO_SOFTMAX_BACKWARD) {
    for (int i = 0; i < t->count; ++i) add_term(s, t->upstream[i] * (job->log ? 1 : t->values[i]));
    return;
  }
  double top = s->max;
  for (int i = 0; i < t->count; ++i) top = t->values[i] > top ? t->values[i] : top;
  top = fmin(top, job->wide ? DBL_MAX : FLT_MAX);
  if (top != s->max && s->sum != 0) {
    s->sum += s->lost;
    s->sum = FO_SUM_AGAINST(exp, *s, top);
    s->lost = 0;
  }
  s->max = top;
  for (int i = 0; i < t->count; ++i) add_term(s, exp(t->values[i] - top));
}

// Leaves the slice's last tile in `t`.
static state reduce(const fo_job* job, const position* slice, tile* t) {
  const fo_layout* layout = &job->layout;
  state s = {job->wide ? -DBL_MAX : -FLT_MAX, 0, 0};
  for (int64_t index = 0; index < layout->segments; ++index) {
    const position segment = advance(*slice, layout->reduced + 1, layout->reduced_count - 1, index);
    for (int64_t first = 0; first < layout->reduced[0].size; first += TILE) {
      load(t, job, &segment, first);
      absorb(&s, t);
    }
  }
  s.sum += s.lost;
  return s;
}

static void write_logsumexp(const fo_job* job, const position* slice, state s) {
  const double result = s.max + log(s.sum);
  fo_write_run(&result, 1, address(job, slice, FO_PER_SLICE), 0, job->dtype[FO_PER_SLICE]);
  if (fo_has(job, FO_STATS)) {
    const double stats[] = {s.max, s.sum};
    fo_write_run(stats, 2, address(job, slice, FO_STATS), job->stats_gap, job->dtype[FO_STATS]);
  }
}

static state read_stats(const fo_job* job, const position* slice) {
  double stats[2];
  fo_read_run(stats, 2, address(job, slice, FO_STATS), job->stats_gap, job->dtype[FO_STATS]);
  return (state){stats[0], stats[1], 0};
}

// What the second pass needs of the slice's sum.
static double normaliser(const fo_job* job, const position* slice, state s) {
  if (job->kernel == FO_SOFTMAX_BACKWARD) return s.sum;
  if (fo_has(job, FO_PER_SLICE)) {
    double upstream;
    fo_read_run(&upstream, 1, address(job, slice, FO_PER_SLICE), 0, job->dtype[FO_PER_SLICE]);
    return s.sum == 0 ? 0 : upstream / s.sum;
  }
  if (isinf(s.sum)) return NAN;
  return job->log ? log(s.sum) : 1 / s.sum;
}

static void normalise(tile* t, double max, double norm) {
  const bool backward = t->job->kernel == FO_SOFTMAX_BACKWARD;
  for (int i = 0; i < t->count; ++i) {
    const double value = t->values[i];
    if (backward) {
      const double upstream = t->upstream[i];
      t->values[i] = t->job->log ? upstream - exp(value) * norm : value * (upstream - norm);
    } else {
      t->values[i] = t->job->log ? (value - max) - norm : exp(value - max) * norm;
    }
  }
}

static void store(tile* t) {
  const fo_job* job = t->job;
  if (job->factor != 1 || fo_has(job, FO_FACTOR)) {
    double factor[TILE];
    read_or_fill(t, FO_FACTOR, job->factor, factor);
    // An entry of no weight has no gradient, even where the factor is infinite.
    for (int i = 0; i < t->count; ++i) t->values[i] *= t->values[i] == 0 ? 1 : factor[i];
  }
  if (fo_has(job, FO_MASK)) {
    const double dropped = job->kernel == FO_SOFTMAX && job->log ? -INFINITY : 0;
    for (int i = 0; i < t->count; ++i) t->values[i] = t->kept[i] != 0 ? t->values[i] : dropped;
  }
  fo_write_run(t->values, t->count, address(job, &t->start, FO_OUTPUT),
               job->layout.reduced[0].stride[FO_OUTPUT], job->dtype[FO_OUTPUT]);
}

static void run_slice(const fo_job* job, const position* slice, tile* t) {
  const int64_t length = job->layout.reduced[0].size;
  const state s = fo_reads_stats(job) ? read_stats(job, slice) : reduce(job, slice, t);
  if (job->kernel == FO_LOGSUMEXP) {
    write_logsumexp(job, slice, s);
    return;
  }
  const double norm = normaliser(job, slice, s);
  const bool still_loaded = length <= TILE && !fo_reads_stats(job);
  for (int64_t first = 0; first < length; first += TILE) {
    if (!still_loaded) load(t, job, slice, first);
    normalise(t, s.max, norm);
    store(t);
  }
}

bool fo_cpu_run_slices(const fo_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch, (void)error;
  tile t = {.job = job};
  for (int64_t index = 0; index < job->layout.slices; ++index) {
    const position slice =
        advance((position){{0}}, job->layout.kept, job->layout.kept_count, index);
    run_slice(job, &slice, &t);
  }
  return true;
}
