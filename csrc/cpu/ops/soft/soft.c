// Losses against soft targets. The tokens are cut into a few tasks, whose totals are added in
// order.
#include "cpu/ops/soft/classes.h"
#include "cpu/vector/threads.h"

enum { MOST_TASKS = 512 };

typedef struct {
  const fo_soft_job* job;
  walk walk;
  fo_soft_rules rules;
  int width;  // tokens in a group
  int64_t groups, groups_a_task;
  struct {
    double loss, count;
  } totals[MOST_TASKS];
} soft_run;

static int stats_fields(const soft_group* g) {
  if (!has(g, FO_SOFT_STATS)) return 0;
  return g->job->options.has_teacher ? FO_STATS_OF_TEACHER : FO_STATS_OF_PROBABILITIES;
}

static fo_soft_stats read_stats(const soft_group* g) {
  fo_soft_stats stats = {.max = {0}};
#define READ_FIELD(place, name)  \
  if ((place) < stats_fields(g)) \
    stats.name = read_tokens(g, FO_SOFT_STATS, (place)*g->job->extras.stats_step, 0);
  FO_SOFT_STATS_FIELDS(READ_FIELD)
  return stats;
}

static void deliver_details(const soft_group* g, const fo_soft_map* map, const soft_sums* sums) {
  char* const* arrays = g->job->extras.details;
  const fo_soft_details details =
      fo_finish_details(g->rules, map,
                        (fo_soft_details){whole_sum(g, sums->entropy), whole_sum(g, sums->squares),
                                          whole_sum(g, sums->total)});
  note(g, arrays[FO_MEAN_LOGIT_PLACE], details.total);
  note(g, arrays[FO_LOG_SUM_SQ_PROBS_PLACE], details.squares);
  note(g, arrays[FO_ENTROPY_PLACE], details.entropy);
  for (int token = 0; arrays[FO_ARGMAX_PLACE] && token < g->count; ++token) {
    const int64_t best = g->counted[token] != 0 ? best_class(g, sums, token) : 0;
    memcpy(arrays[FO_ARGMAX_PLACE] + place_among_stats(g, token) * (int64_t)sizeof best, &best,
           sizeof best);
  }
}

// Completes the stats, and returns the weighted losses.
static vec deliver(const soft_group* g, fo_soft_stats* stats, const fo_soft_map* map,
                   const soft_sums* sums) {
  const fo_soft_job* job = g->job;
  const vec other = whole_sum(g, sums->other);
  vec loss = stats->pull = whole_sum(g, sums->pull);
  if (!job->options.has_teacher) loss = fo_entropy_loss(g->rules, map, loss, other);
  if (fo_mixes(&job->options)) {
    loss = fo_mixed_loss(g->rules, loss, other);
  } else if (job->options.has_teacher) {
    stats->gap += other;
  }
  loss = CHOOSE(g->counted == 0, SPLAT(0), loss * read_tokens(g, FO_SOFT_TOKEN_WEIGHT, 0, 1));
#define WRITE_FIELD(place, name)                                                      \
  if ((place) < stats_fields(g))                                                      \
    write_tokens(g, FO_SOFT_STATS,                                                    \
                 token_address(g, FO_SOFT_STATS, 0) + (place)*job->extras.stats_step, \
                 stats->name);
  FO_SOFT_STATS_FIELDS(WRITE_FIELD)
  if (has(g, FO_SOFT_LOSS) && !job->extras.differentiates)
    write_tokens(g, FO_SOFT_LOSS, token_address(g, FO_SOFT_LOSS, 0), loss);
  if (job->extras.describes) deliver_details(g, map, sums);
  return loss;
}

static vec find_factor(const soft_group* g) {
  const char* divisor = g->job->extras.divisor;
  const vec upstream = read_tokens(g, FO_SOFT_LOSS, 0, 0) *
                       read_tokens(g, FO_SOFT_TOKEN_WEIGHT, 0, 1) * g->rules->rate;
  return divisor ? upstream / read_repeated(divisor, REAL_DTYPE) : upstream;
}

static void finish_gradient(const soft_group* g, const fo_soft_map* map, const soft_sums* sums,
                            vec factor) {
  const fo_operands* operands = &g->job->operands;
  const fo_truth has_leader = fo_has_leader(map) & (g->counted != 0);
  const vec led = CHOOSE(
      has_leader,
      (map->total - whole_sum(g, sums->gradients)) * fo_soft_slope(&g->rules->student, map->max),
      SPLAT(0));
  const vec gradient = led * factor * g->scale;
  for (int token = 0; has(g, FO_SOFT_GRADIENT) && token < g->count; ++token) {
    if (!has_leader[token]) continue;
    const int64_t step = operands->layout.reduced[0].stride[FO_SOFT_GRADIENT];
    const fo_dtype dtype = operands->dtype[FO_SOFT_GRADIENT];
    write_vector(token_address(g, FO_SOFT_GRADIENT, token) + best_class(g, sums, token) * step,
                 fo_itemsize(dtype), (int)dtype, 1, SPLAT(gradient[token]));
  }
  note(g, g->job->extras.scale_gradient,
       (whole_sum(g, sums->scale_terms) + fo_weighted(led, whole_sum(g, sums->leader_logit))) *
           factor);
}

static vec skip_group(const soft_group* g) {
  const vec zeros[STRIP] = {{0}};
  for (int64_t index = 0; has(g, FO_SOFT_GRADIENT) && index < g->walk->strips; ++index) {
    const strip s = find_strip(g->walk, g->start, index, g->count);
    write_strip(g->walk, &s, zeros);
  }
  if (!g->job->extras.measures) return zeros[0];
  return deliver(g, &(fo_soft_stats){.max = {0}}, &(fo_soft_map){.max = {0}},
                 &(soft_sums){.best = {0}});
}

static vec run_group(const soft_group* g) {
  const fo_soft_job* job = g->job;
  if (largest_lane(filled(g->counted, g->count, 0)) == 0) return skip_group(g);
  fo_soft_stats stats = job->extras.measures ? find_softmaxes(g) : read_stats(g);
  const bool needs_sum = !job->options.has_teacher || job->options.beta != 0;
  const vec factor = job->extras.differentiates ? find_factor(g) : SPLAT(0);
  vec loss = SPLAT(0);
  for (bool measures = job->extras.measures;; measures = false) {
    const bool writes = job->extras.differentiates && !(measures && needs_sum);
    const fo_soft_map map = fo_make_soft_map(g->rules, stats);
    const soft_sums sums = take_classes(g, &map, measures, writes ? &factor : NULL);
    if (measures) loss = deliver(g, &stats, &map, &sums);
    if (writes) finish_gradient(g, &map, &sums, factor);
    if (writes || !job->extras.differentiates) return loss;
  }
}

static void run_soft_tasks(int64_t begin, int64_t end, void* context) {
  soft_run* run = context;
  soft_group g = {.job = run->job, .rules = &run->rules, .walk = &run->walk};
  for (int64_t task = begin; task < end; ++task) {
    double loss = 0;
    double count = 0;
    const int64_t first = task * run->groups_a_task;
    for (int64_t group = first; group < fo_min(first + run->groups_a_task, run->groups); ++group) {
      g.count = find_unit(&run->walk, run->width, group, &g.start);
      open_tokens(&g);
      const vec losses = run_group(&g);
      for (int token = 0; token < g.count; ++token)
        loss += losses[token], count += g.counted[token];
    }
    run->totals[task].loss = loss, run->totals[task].count = count;
  }
}

static void write_total(const soft_run* run, int64_t tasks) {
  const fo_soft_extras* extras = &run->job->extras;
  double loss = 0;
  double count = 0;
  for (int64_t task = 0; task < tasks; ++task)
    loss += run->totals[task].loss, count += run->totals[task].count;
  const double total = fo_carry_total(&run->rules, extras->carried, loss, &count);
  fo_write_run(&total, 1, extras->total, 0, extras->total_dtype);
  if (extras->count) fo_write_run(&count, 1, extras->count, 0, REAL_DTYPE);
}

bool KERNEL(soft)(const fo_soft_job* job) {
  soft_run run;
  run.job = job;
  run.rules = fo_make_soft_rules(job);
  start_walk(&run.walk, &job->operands);
  run.width = run.walk.across ? LANES : 1;
  run.groups = count_units(&run.walk, run.width);
  run.groups_a_task = fo_max(fo_ceil_div(run.groups, MOST_TASKS), 1);
  const int64_t tasks = fo_ceil_div(run.groups, run.groups_a_task);
  // A class takes about as long as four of a softmax's.
  const int64_t length = 4 * job->operands.layout.reduced[0].size + FO_LOGITS_FOR_A_TOKEN;
  in_parallel(tasks, run.groups_a_task * run.width * length, run_soft_tasks, &run);
  leave_vectors();
  if (job->extras.total) write_total(&run, tasks);
  return true;
}
