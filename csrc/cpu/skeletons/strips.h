// The arithmetic of the slice operators on one strip.

// In each lane, the largest element and the sum of the others' terms, which beside its own term of
// 1 would be lost. `lost` is what rounding has taken from a long sum.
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

INLINE void add_to_sums(lane_sums* state, vec sum) {
  const vec total = state->sum + sum;
  const vec taken = total - state->sum;
  const vec lost = state->lost + ((state->sum - (total - taken)) + (sum - taken));
  state->sum = total;
  state->lost = CHOOSE(magnitude(total) < INFINITY, lost, SPLAT(0));
}

// `sum` is against `top`, which is at least the state's maximum.
INLINE void raise_sums(lane_sums* state, vec top, vec sum) {
  const vec shrink = exponential(finite_top(state->max) - finite_top(top));
  *state = (lane_sums){top, state->sum * shrink, state->lost * shrink};
  add_to_sums(state, sum);
}

INLINE void merge_sums(lane_sums* state, lane_sums other) {
  const vec top = larger(other.max, state->max);
  const vec shrink = exponential(finite_top(other.max) - finite_top(top));
  const vec beaten = exponential(smaller(other.max, state->max) - finite_top(top));
  raise_sums(state, top, fused(other.sum + other.lost, shrink, beaten));
}

// Of one slice that lies along the lanes. Each lane gets the total.
INLINE lane_sums united_lanes(lane_sums own) {
  const vec top = SPLAT(largest_lane(own.max));
  const vec distance = own.max - finite_top(top);
  const vec sum = own.sum + own.lost;
  const real others = sum_of_lanes(CHOOSE(distance == 0, sum, (1 + sum) * exponential(distance)));
  const real holders = sum_of_lanes(CHOOSE(distance == 0, SPLAT(1), SPLAT(0)));
  return (lane_sums){top, SPLAT(holders > 1 ? others + (holders - 1) : others), {0}};
}

// Each element meets the largest so far, and the smaller of the two gives a term.
INLINE void absorb_values(const vec* values, int count, bool is_first, lane_sums* state) {
  vec terms[STRIP];
  vec top = is_first ? SPLAT(-INFINITY) : state->max;
  for (int k = 0; k < count; ++k) {
    terms[k] = smaller(values[k], top);
    top = larger(values[k], top);
  }
  // The first of all meets -inf, and needs no exponential.
  if (is_first) terms[0] = larger(SPLAT(0), terms[0]);
  const vec shift = finite_top(top);
  for (int k = is_first; k < count; ++k) terms[k] = exponential(terms[k] - shift);
  if (is_first) {
    *state = (lane_sums){top, sum_of(terms, count), {0}};
  } else {
    raise_sums(state, top, sum_of(terms, count));
  }
}

INLINE void absorb_slice_strip(const walk* w, const strip* s, bool is_first, lane_sums* state) {
  slice_strip x;
  load_slice_strip(w, s, &x);
  if (w->job->kernel != FO_SOFTMAX_BACKWARD) {
    absorb_values(x.values, s->vectors, is_first, state);
    return;
  }
  for (int k = 0; k < s->vectors; ++k)
    x.values[k] = x.upstream[k] * (w->job->log ? SPLAT(1) : x.values[k]);
  add_to_sums(state, sum_of(x.values, s->vectors));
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
      if (!job->log) {
        x.values[k] *= x.upstream[k] - norm;
        continue;
      }
      // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
      vec power;
      const vec excess = split_exponential(x.values[k], &power);
      x.values[k] = CHOOSE(x.values[k] > (real)-0.25, (x.upstream[k] - norm) - excess * norm,
                           x.upstream[k] - exponential(x.values[k]) * norm);
    }
  } else if (job->log) {
    for (int k = 0; k < s->vectors; ++k) x.values[k] = (x.values[k] - max) - norm;
  } else {
    for (int k = 0; k < s->vectors; ++k) x.values[k] = exponential(x.values[k] - max) * norm;
  }
  store_slice_strip(w, s, &x);
}

// One +inf makes the whole slice NaN, as in PyTorch.
INLINE vec softmax_norm(vec sum) { return CHOOSE(sum == INFINITY, SPLAT(NAN), 1 / sum); }

INLINE vec log_softmax_norm(vec max, vec rest) {
  return CHOOSE(magnitude(max) == INFINITY, SPLAT(NAN), log_of_one_plus(rest));
}

// The softmax of slices that fit one strip, with one load and one exponential.
INLINE void normalise_strip(const walk* w, const strip* s) {
  slice_strip x;
  load_slice_strip(w, s, &x);
  if (w->job->log) {
    lane_sums sums;
    absorb_values(x.values, s->vectors, true, &sums);
    if (!w->across) sums = united_lanes(sums);
    const vec norm = log_softmax_norm(sums.max, sums.sum);
    for (int k = 0; k < s->vectors; ++k) x.values[k] = (x.values[k] - sums.max) - norm;
  } else {
    vec top = largest_of(x.values, s->vectors, SPLAT(-HIGHEST));
    if (!w->across) top = SPLAT(largest_lane(top));
    for (int k = 0; k < s->vectors; ++k) x.values[k] = exponential(x.values[k] - top);
    const vec sum = sum_of(x.values, s->vectors);
    const vec norm = softmax_norm(w->across ? sum : SPLAT(sum_of_lanes(sum)));
    for (int k = 0; k < s->vectors; ++k) x.values[k] *= norm;
  }
  store_slice_strip(w, s, &x);
}
