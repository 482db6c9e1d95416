// The slice operators. A unit's slices are summed, finished together a lane each, and then mapped.
// With few units, each is cut into pieces along the axis, and the sums wait in memory in between.

enum {
  UNIT_VECTORS = 32,     // of a walk across: runs this long keep the processor's prefetcher ahead
  UNIT_ELEMENTS = 4096,  // of short rows, which stay in L1 between the passes
  ENOUGH_ITEMS = 128,
};

typedef struct {
  walk walk;
  int width;       // slices in a unit
  int64_t strips;  // of a slice, over all its segments
  int64_t pieces;
  lane_sums* partials;  // by unit, piece and vector, if there are several pieces
} slice_run;

typedef struct {
  position start;
  int slices, vectors;
  int64_t first_strip, end_strip;
} slice_item;

INLINE slice_item find_item(const slice_run* run, int64_t index) {
  slice_item item = {.end_strip = run->strips};
  if (run->pieces > 1) {
    const int64_t each = fo_ceil_div(run->strips, run->pieces);
    item.first_strip = index % run->pieces * each;
    item.end_strip = fo_min(item.first_strip + each, run->strips);
    index /= run->pieces;
  }
  item.slices = find_unit(&run->walk.job->layout, run->width, index, &item.start);
  item.vectors = (item.slices + LANES - 1) / LANES;
  return item;
}

INLINE int lanes_of(const slice_item* item, int vector) {
  return (int)fo_min(item->slices - vector * LANES, LANES);
}

// Of the slice that is `slice` places along the item's line, or of those from there on.
INLINE strip strip_of(const walk* w, const slice_item* item, int slice, int64_t index) {
  const fo_layout* layout = &w->job->layout;
  position start = stepped(item->start, &layout->kept[0], slice);
  if (layout->segments > 1) {
    start = sought(start, layout->reduced + 1, layout->reduced_count - 1, index / w->strips);
    index %= w->strips;
  }
  return find_strip(w, start, index, (int)fo_min(item->slices - slice, LANES));
}

static void sum_item(const walk* w, const slice_item* item, lane_sums* sums) {
  const lane_sums empty = {SPLAT(-INFINITY), {0}, {0}};
  for (int v = 0; v < item->vectors; ++v) sums[v] = empty;
  if (w->across) {
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      for (int v = 0; v < item->vectors; ++v) {
        const strip s = strip_of(w, item, v * LANES, index);
        absorb_slice_strip(w, &s, index == item->first_strip, &sums[v]);
      }
    }
    return;
  }
  for (int slice = 0; slice < item->slices; ++slice) {
    lane_sums own = empty;
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      const strip s = strip_of(w, item, slice, index);
      absorb_slice_strip(w, &s, index == item->first_strip, &own);
    }
    if (w->job->kernel == FO_SOFTMAX_BACKWARD) {
      sums->sum[slice] = sum_of_lanes(own.sum + own.lost);
      continue;
    }
    own = united_lanes(own);
    sums->max[slice] = own.max[0];
    sums->sum[slice] = own.sum[0];
  }
}

static lane_sums* partials_of(const slice_run* run, int64_t index) {
  return run->partials + index * fo_ceil_div(run->width, LANES);
}

static void sum_pieces(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    sum_item(&run->walk, &item, partials_of(run, index));
  }
}

static lane_sums merged_pieces(const slice_run* run, int64_t index, int vector) {
  const int64_t first = index - index % run->pieces;
  lane_sums merged = partials_of(run, first)[vector];
  for (int64_t piece = 1; piece < run->pieces; ++piece) {
    // Plain sums have no maximum, and are merged by the same rule.
    merge_sums(&merged, partials_of(run, first + piece)[vector]);
  }
  return merged;
}

// One value for each slice of the item's vector, from or to an operand or `gap` bytes past it.
INLINE char* per_slice(const fo_job* job, const slice_item* item, int operand, int vector) {
  return address(job, &item->start, operand) +
         (int64_t)vector * LANES * job->layout.kept[0].stride[operand];
}

INLINE vec read_per_slice(const fo_job* job, const slice_item* item, int operand, int vector,
                          int64_t gap) {
  return read_vector(per_slice(job, item, operand, vector) + gap,
                     job->layout.kept[0].stride[operand], (int)job->dtype[operand],
                     lanes_of(item, vector));
}

INLINE void write_per_slice(const fo_job* job, const slice_item* item, int operand, int vector,
                            int64_t gap, vec x) {
  write_vector(per_slice(job, item, operand, vector) + gap, job->layout.kept[0].stride[operand],
               (int)job->dtype[operand], lanes_of(item, vector), x);
}

// Writes logsumexp's results, or turns the sums into what map_slice_strip takes.
INLINE lane_sums finish_sums(const fo_job* job, const slice_item* item, int vector,
                             lane_sums sums) {
  const vec rest = sums.sum + sums.lost;
  if (job->kernel == FO_SOFTMAX_BACKWARD) return (lane_sums){.sum = rest};
  if (job->log) return (lane_sums){sums.max, log_softmax_norm(sums.max, rest), {0}};
  vec max = finite_top(sums.max);
  vec sum = rest + CHOOSE(sums.max == max, SPLAT(1), larger(sums.max, SPLAT(0)));
  if (job->kernel == FO_LOGSUMEXP) {
    write_per_slice(job, item, FO_PER_SLICE, vector, 0, sums.max + log_of_one_plus(rest));
    if (fo_has(job, FO_STATS)) {
      write_per_slice(job, item, FO_STATS, vector, 0, max);
      write_per_slice(job, item, FO_STATS, vector, job->stats_gap, sum);
    }
    return sums;
  }
  if (fo_reads_stats(job)) {
    max = read_per_slice(job, item, FO_STATS, vector, 0);
    sum = read_per_slice(job, item, FO_STATS, vector, job->stats_gap);
  }
  if (!fo_has(job, FO_PER_SLICE)) return (lane_sums){max, softmax_norm(sum), {0}};
  const vec upstream = read_per_slice(job, item, FO_PER_SLICE, vector, 0);
  return (lane_sums){max, CHOOSE(sum == 0, sum, upstream / sum), {0}};
}

static void map_item(const walk* w, const slice_item* item, const lane_sums* norms) {
  for (int slice = 0; slice < (w->across ? 1 : item->slices); ++slice) {
    for (int64_t index = item->first_strip; index < item->end_strip; ++index) {
      for (int v = 0; v < item->vectors; ++v) {
        const strip s = strip_of(w, item, slice + v * LANES, index);
        map_slice_strip(w, &s, w->across ? norms[v].max : SPLAT(norms->max[slice]),
                        w->across ? norms[v].sum : SPLAT(norms->sum[slice]));
      }
    }
  }
}

static void finish_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  const fo_job* job = run->walk.job;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    if (job->kernel == FO_LOGSUMEXP && item.first_strip > 0) continue;
    lane_sums sums[UNIT_VECTORS];
    if (!run->partials && !fo_reads_stats(job)) sum_item(&run->walk, &item, sums);
    for (int v = 0; v < item.vectors; ++v) {
      if (run->partials) sums[v] = merged_pieces(run, index, v);
      sums[v] = finish_sums(job, &item, v, fo_reads_stats(job) ? (lane_sums){.sum = {0}} : sums[v]);
    }
    if (job->kernel != FO_LOGSUMEXP) map_item(&run->walk, &item, sums);
  }
}

static void normalise_items(int64_t begin, int64_t end, void* context) {
  const slice_run* run = context;
  for (int64_t index = begin; index < end; ++index) {
    const slice_item item = find_item(run, index);
    for (int slice = 0; slice < item.slices; slice += run->walk.across ? LANES : 1) {
      const strip s = strip_of(&run->walk, &item, slice, 0);
      normalise_strip(&run->walk, &s);
    }
  }
}

static bool run_slices(const fo_job* job) {
  const fo_layout* layout = &job->layout;
  const int64_t length = fo_max(layout->reduced[0].size * layout->segments, 1);
  slice_run run = {.walk = start_walk(job), .pieces = 1};
  run.width =
      run.walk.across ? UNIT_VECTORS * LANES : (int)fo_clamp(UNIT_ELEMENTS / length, 1, LANES);
  run.strips = run.walk.strips * layout->segments;
  const int64_t units = count_units(layout, run.width);
  const int64_t elements = fo_min(run.width, layout->kept[0].size) * length;
  if (units < ENOUGH_ITEMS && elements / FO_PARALLEL_GRAIN >= 2) {
    run.pieces =
        fo_min(fo_min(fo_ceil_div(ENOUGH_ITEMS, units), elements / FO_PARALLEL_GRAIN), run.strips);
  }
  const int64_t items = units * run.pieces;
  if (run.pieces > 1 && !fo_reads_stats(job)) {
    run.partials =
        aligned_alloc(sizeof(vec), items * fo_ceil_div(run.width, LANES) * sizeof(lane_sums));
    if (!run.partials) return false;
    in_parallel(items, elements / run.pieces, sum_pieces, &run);
  }
  const bool at_once = job->kernel == FO_SOFTMAX && run.strips == 1 && !fo_has(job, FO_PER_SLICE);
  in_parallel(items, elements / run.pieces, at_once ? normalise_items : finish_items, &run);
  free(run.partials);
  return true;
}
