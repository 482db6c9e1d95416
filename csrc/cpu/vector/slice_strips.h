// The arithmetic of the slice operators on one strip.

// core/max_sum.h's state in each lane, with what rounding has lost from a long sum.
typedef struct {
  vec max, sum, lost;
} lane_sums;

typedef struct {
  vec values[STRIP];    // z, or the forward result in softmax's backward
  vec upstream[STRIP];  // only there
  vec kept[STRIP];      // only with a mask
} slice_strip;

static void apply_options(const walk* w, const strip* s, slice_strip* x) {
  const fo_job* job = w->job;
  const bool backward = job->kernel == FO_SOFTMAX_BACKWARD;
  vec other[STRIP];
  if (fo_has(job, FO_SCALE)) {
    read_strip(w, s, FO_SCALE, other);
    for (int k = 0; k < s->vectors; ++k) x->values[k] *= other[k];
  }
  if (fo_has(job, FO_BIAS)) {
    read_strip(w, s, FO_BIAS, other);
    for (int k = 0; k < s->vectors; ++k)
      x->values[k] = fused(x->values[k], SPLAT(job->scale), other[k]);
  } else if (job->scale != 1) {
    for (int k = 0; k < s->vectors; ++k) x->values[k] *= (real)job->scale;
  }
  if (!fo_has(job, FO_MASK)) return;
  read_strip(w, s, FO_MASK, x->kept);
  for (int k = 0; k < s->vectors; ++k) {
    x->values[k] = CHOOSE(x->kept[k] != 0, x->values[k], SPLAT(backward ? 0 : -INFINITY));
    if (backward) x->upstream[k] = CHOOSE(x->kept[k] != 0, x->upstream[k], SPLAT(0));
  }
}

INLINE void load_slice_strip(const walk* w, const strip* s, slice_strip* x) {
  const fo_job* job = w->job;
  const bool backward = job->kernel == FO_SOFTMAX_BACKWARD;
  read_strip(w, s, FO_INPUT, x->values);
  if (backward) read_strip(w, s, FO_UPSTREAM, x->upstream);
  if (job->scale != 1 || fo_has(job, FO_SCALE) || fo_has(job, FO_BIAS) || fo_has(job, FO_MASK)) {
    apply_options(w, s, x);
  }
  if (!backward) fill_strip(s, x->values, -INFINITY);
}

// `sum` is against `top`, which is at least the state's maximum.
INLINE void add_to_sums(lane_sums* state, vec top, vec sum) {
  const vec shrink = exponential(state->max - top);
  const vec earlier = state->sum * shrink;
  const vec total = earlier + sum;
  const vec taken = total - earlier;
  const vec lost = fused(state->lost, shrink, (earlier - (total - taken)) + (sum - taken));
  *state = (lane_sums){top, total, CHOOSE(magnitude(total) < INFINITY, lost, SPLAT(0))};
}

INLINE void absorb_slice_strip(const walk* w, const strip* s, bool is_first, lane_sums* state) {
  slice_strip x;
  load_slice_strip(w, s, &x);
  vec top = SPLAT(0);
  if (w->job->kernel == FO_SOFTMAX_BACKWARD) {
    for (int k = 0; k < s->vectors; ++k)
      x.values[k] = x.upstream[k] * (w->job->log ? SPLAT(1) : x.values[k]);
  } else {
    top = largest_of(x.values, s->vectors, is_first ? SPLAT(-HIGHEST) : state->max);
    for (int k = 0; k < s->vectors; ++k) x.values[k] = exponential(x.values[k] - top);
  }
  if (is_first) {
    *state = (lane_sums){top, sum_of(x.values, s->vectors), {0}};
  } else {
    add_to_sums(state, top, sum_of(x.values, s->vectors));
  }
}

static void apply_factor_and_mask(const walk* w, const strip* s, slice_strip* x) {
  const fo_job* job = w->job;
  vec factors[STRIP];
  if (fo_has(job, FO_FACTOR)) read_strip(w, s, FO_FACTOR, factors);
  const vec dropped = SPLAT(job->kernel == FO_SOFTMAX && job->log ? -INFINITY : 0);
  for (int k = 0; k < s->vectors; ++k) {
    const vec factor = fo_has(job, FO_FACTOR) ? factors[k] : SPLAT(job->factor);
    // An entry of no weight has no gradient, even where the factor is infinite.
    x->values[k] = CHOOSE(x->values[k] == 0, x->values[k], x->values[k] * factor);
    if (fo_has(job, FO_MASK)) x->values[k] = CHOOSE(x->kept[k] != 0, x->values[k], dropped);
  }
}

INLINE void store_slice_strip(const walk* w, const strip* s, slice_strip* x) {
  const fo_job* job = w->job;
  if (job->factor != 1 || fo_has(job, FO_FACTOR) || fo_has(job, FO_MASK))
    apply_factor_and_mask(w, s, x);
  write_strip(w, s, x->values);
}

// `norm` is the sum's reciprocal or its log, or in softmax's backward the sum.
INLINE void map_slice_strip(const walk* w, const strip* s, vec max, vec norm) {
  const fo_job* job = w->job;
  slice_strip x;
  load_slice_strip(w, s, &x);
  if (job->kernel == FO_SOFTMAX_BACKWARD) {
    for (int k = 0; k < s->vectors; ++k) {
      x.values[k] = job->log ? x.upstream[k] - exponential(x.values[k]) * norm
                             : x.values[k] * (x.upstream[k] - norm);
    }
  } else if (job->log) {
    for (int k = 0; k < s->vectors; ++k) x.values[k] = (x.values[k] - max) - norm;
  } else {
    for (int k = 0; k < s->vectors; ++k) x.values[k] = exponential(x.values[k] - max) * norm;
  }
  store_slice_strip(w, s, &x);
}

// One +inf makes the whole slice NaN, as in PyTorch.
INLINE vec softmax_norm(bool log, vec sum) {
  return CHOOSE(sum == INFINITY, SPLAT(NAN), log ? logarithm(sum) : 1 / sum);
}

// The softmax of slices that fit one strip, with one load and one exponential.
INLINE void normalise_strip(const walk* w, const strip* s) {
  const bool log = w->job->log;
  slice_strip x;
  load_slice_strip(w, s, &x);
  vec top = largest_of(x.values, s->vectors, SPLAT(-HIGHEST));
  if (!w->across) top = SPLAT(largest_lane(top));
  vec terms[STRIP];
  for (int k = 0; k < s->vectors; ++k) terms[k] = exponential(x.values[k] - top);
  const vec sum = sum_of(terms, s->vectors);
  const vec norm = softmax_norm(log, w->across ? sum : SPLAT(sum_of_lanes(sum)));
  for (int k = 0; k < s->vectors; ++k)
    x.values[k] = log ? (x.values[k] - top) - norm : terms[k] * norm;
  store_slice_strip(w, s, &x);
}
