// Vectors to and from memory of any dtype, stride and alignment. An fp32 kernel never meets fp64.

#if FO_REAL_BYTES == 4
INLINE vec widen_16_bits(halves x, int dtype) {
  return dtype == FO_F16 ? widen_halves(x) : (vec)(__builtin_convertvector(x, bits) << 16);
}

INLINE halves narrow_to_16_bits(vec x, int dtype) {
  if (dtype == FO_F16) return narrow_halves(x);
  const bits rounded = (bits)x + 0x7fff + ((bits)x >> 16 & 1);
  return __builtin_convertvector((bits)CHOOSE(x == x, (vec)rounded, SPLAT(NAN)) >> 16, halves);
}
#endif

static vec read_converted(const char* from, int64_t step, int dtype, int count) {
  ASSUME(count <= LANES);
  if (step == 0 && count > 1) return filled(SPLAT(read_converted(from, 0, dtype, 1)[0]), count, 0);
  real items[LANES] = {0};
  if (dtype == REAL_DTYPE) {
    for (int i = 0; i < count; ++i) memcpy(&items[i], from + i * step, sizeof(real));
  } else if (dtype == FO_BOOL) {
    for (int i = 0; i < count; ++i) items[i] = (real)(from[i * step] != 0);
  } else {
#if FO_REAL_BYTES == 8
    fo_read_run(items, count, from, step, dtype);
#else
    halves narrow = {0};
    if (step == 2 && count == LANES) {
      memcpy(&narrow, from, sizeof narrow);
      return widen_16_bits(narrow, dtype);
    }
    for (int64_t i = 0; i < count; ++i) memcpy((char*)&narrow + 2 * i, from + i * step, 2);
    return widen_16_bits(narrow, dtype);
#endif
  }
  vec x;
  memcpy(&x, items, sizeof x);
  return x;
}

static void write_converted(char* to, int64_t step, int dtype, int count, vec x) {
  ASSUME(count <= LANES);
  real items[LANES];
  memcpy(items, &x, sizeof x);
  if (dtype == REAL_DTYPE) {
    for (int i = 0; i < count; ++i) memcpy(to + i * step, &items[i], sizeof(real));
    return;
  }
#if FO_REAL_BYTES == 8
  fo_write_run(items, count, to, step, dtype);
#else
  const halves narrow = narrow_to_16_bits(x, dtype);
  if (step == 2 && count == LANES) {
    memcpy(to, &narrow, sizeof narrow);
    return;
  }
  for (int64_t i = 0; i < count; ++i) memcpy(to + i * step, (const char*)&narrow + 2 * i, 2);
#endif
}

INLINE bool is_native(int64_t step, int dtype) {
  return dtype == REAL_DTYPE && step == sizeof(real);
}

INLINE vec load_whole(const char* from) {
  vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

// The lanes from `count` on are 0.
INLINE vec read_vector(const char* from, int64_t step, int dtype, int count) {
  if (!is_native(step, dtype)) return read_converted(from, step, dtype, count);
  return count == LANES ? load_whole(from) : load_some(from, count);
}

INLINE void write_vector(char* to, int64_t step, int dtype, int count, vec x) {
  if (!is_native(step, dtype)) {
    write_converted(to, step, dtype, count, x);
  } else if (count == LANES) {
    memcpy(to, &x, sizeof x);
  } else {
    store_some(to, x, count);
  }
}

// For the merge's table, and for addresses that may lie outside any array.
INLINE char* pointer(int64_t address) {
  return (char*)(intptr_t)address;  // NOLINT(performance-no-int-to-ptr)
}

// A strip is the vectors that a kernel takes at once. They follow each other along one slice, or
// `across` several: then each lane is a slice, and each vector a step along the axis.
enum { STRIP = 16 };

typedef struct {
  const fo_job* job;
  bool across;
  int64_t lane_step[FO_OPERANDS], vector_step[FO_OPERANDS];
  int64_t strip_length, strips;  // along the axis
  // Bytes to prefetch ahead, or a strip's loads and its arithmetic would take turns.
  int64_t ahead;
} walk;

typedef struct {
  int64_t offset[FO_OPERANDS];
} position;

typedef struct {
  position start;
  int vectors;
  int lanes, last_lanes;  // that exist in each vector, and in the last
} strip;

static walk start_walk(const fo_job* job) {
  const fo_dim* axis = &job->layout.reduced[0];
  const fo_dim* line = &job->layout.kept[0];
  walk w = {.job = job};
  w.across =
      line->size > 2 && (fo_is_inside(line, axis) || (axis->size < 16 && line->size > axis->size));
  for (int i = 0; i < FO_OPERANDS; ++i) {
    w.lane_step[i] = (w.across ? line : axis)->stride[i];
    w.vector_step[i] = axis->stride[i] * (w.across ? 1 : LANES);
  }
  w.strip_length = w.across ? STRIP : STRIP * LANES;
  w.ahead = w.across ? 512 : 4096;
  w.strips = fo_ceil_div(axis->size, w.strip_length);
  return w;
}

INLINE position stepped(position from, const fo_dim* dim, int64_t count) {
  // Unrolled, so that the offsets that a caller never uses are never worked out.
#pragma GCC unroll 16
  for (int i = 0; i < FO_OPERANDS; ++i) from.offset[i] += count * dim->stride[i];
  return from;
}

INLINE position sought(position from, const fo_dim* dims, int count, int64_t index) {
  for (int d = 0; d < count; ++d) {
    const int64_t outer = d + 1 < count ? index / dims[d].size : 0;
    from = stepped(from, &dims[d], index - outer * dims[d].size);
    index = outer;
  }
  return from;
}

// A unit is up to `width` neighbouring slices of one line. Returns how many this one has.
INLINE int find_unit(const fo_layout* layout, int width, int64_t unit, position* start) {
  const int64_t length = layout->kept[0].size;
  const int64_t line = layout->kept_count > 1 ? unit / fo_ceil_div(length, width) : 0;
  const int64_t first = (line > 0 ? unit % fo_ceil_div(length, width) : unit) * width;
  *start = sought((position){{0}}, layout->kept + 1, layout->kept_count - 1, line);
  *start = stepped(*start, &layout->kept[0], first);
  return (int)fo_min(length - first, width);
}

static int64_t count_units(const fo_layout* layout, int width) {
  const int64_t length = layout->kept[0].size;
  return length == 0 ? 0 : layout->slices / length * fo_ceil_div(length, width);
}

// `slices` counts the lanes of a walk across.
INLINE strip find_strip(const walk* w, position segment, int64_t index, int slices) {
  const fo_dim* axis = &w->job->layout.reduced[0];
  const int length = (int)fo_min(axis->size - index * w->strip_length, w->strip_length);
  ASSUME(length > 0 && length <= (w->across ? STRIP : STRIP * LANES));
  if (index > 0) segment = stepped(segment, axis, index * w->strip_length);
  if (w->across) return (strip){segment, length, slices, slices};
  return (strip){segment, (length + LANES - 1) / LANES, LANES, (length - 1) % LANES + 1};
}

INLINE char* address(const fo_job* job, const position* at, int operand) {
  return job->data[operand] + at->offset[operand];
}

INLINE int lanes_in(const strip* s, int vector) {
  return vector + 1 < s->vectors ? s->lanes : s->last_lanes;
}

// The usual case gets a loop of its own, with no choice in it.
INLINE void read_strip(const walk* w, const strip* s, int operand, vec* values) {
  const char* from = address(w->job, &s->start, operand);
  const int64_t lane_step = w->lane_step[operand];
  const int64_t step = w->vector_step[operand];
  const int dtype = (int)w->job->dtype[operand];
  if (is_native(lane_step, dtype) && s->last_lanes == LANES) {
    for (int k = 0; k < s->vectors; ++k) {
      values[k] = load_whole(from + k * step);
      __builtin_prefetch(pointer((intptr_t)from + k * step + w->ahead));
    }
    return;
  }
  for (int k = 0; k < s->vectors; ++k)
    values[k] = read_vector(from + k * step, lane_step, dtype, lanes_in(s, k));
}

INLINE void write_strip(const walk* w, const strip* s, const vec* values) {
  char* to = address(w->job, &s->start, FO_OUTPUT);
  const int64_t lane_step = w->lane_step[FO_OUTPUT];
  const int64_t step = w->vector_step[FO_OUTPUT];
  const int dtype = (int)w->job->dtype[FO_OUTPUT];
  if (is_native(lane_step, dtype) && s->last_lanes == LANES) {
    for (int k = 0; k < s->vectors; ++k) {
      memcpy(to + k * step, &values[k], sizeof(vec));
      __builtin_prefetch(pointer((intptr_t)to + k * step + w->ahead), 1);
    }
    return;
  }
  for (int k = 0; k < s->vectors; ++k)
    write_vector(to + k * step, lane_step, dtype, lanes_in(s, k), values[k]);
}

// Sets the lanes past the end of a slice.
INLINE void fill_strip(const strip* s, vec* values, real fill) {
  if (s->last_lanes < s->lanes)
    values[s->vectors - 1] = filled(values[s->vectors - 1], s->last_lanes, fill);
}

INLINE vec largest_of(const vec* values, int count, vec floor) {
  for (int k = 0; k < count; ++k) floor = larger(values[k], floor);
  return clamped(floor);
}

// A whole strip pairwise, and a shorter one in fours, for less error than one after another.
INLINE vec sum_of(const vec* values, int count) {
#define FOUR_FROM(k) ((values[k] + values[(k) + 1]) + (values[(k) + 2] + values[(k) + 3]))
  if (count == STRIP) return (FOUR_FROM(0) + FOUR_FROM(4)) + (FOUR_FROM(8) + FOUR_FROM(12));
  vec sum = SPLAT(0);
  int k = 0;
  for (; k + 4 <= count; k += 4) sum += FOUR_FROM(k);
  for (; k < count; ++k) sum += values[k];
  return sum;
}

typedef struct {
  fo_range_body* body;
  void* context;
} range_call;

// GCC omits vzeroupper after some calls that pass vectors, and SSE code then runs up to 20 times
// slower on that thread.
static void run_range(int64_t begin, int64_t end, void* context) {
  const range_call* call = context;
  call->body(begin, end, call->context);
  leave_vectors();
}

static void in_parallel(int64_t count, int64_t elements, fo_range_body* body, void* context) {
  range_call call = {body, context};
  fo_parallel_for(count, elements, run_range, &call);
}
