// The passes over logits on the CPU: one token after another, a tile of doubles at a time.
#include <float.h>
#include <math.h>

#include "core/integers.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"

typedef double fo_real;
#define FO_RULE static inline
#define FO_STATS_DTYPE(r) ((r)->highest == DBL_MAX ? FO_F64 : FO_F32)
#define FO_ROLLED
#define fo_exp exp
#define fo_inverse(x) (1 / (x))
#define fo_product(a, b) (r->highest == DBL_MAX ? (a) * (b) : (float)((a) * (b)))
#define fo_read_index fo_load_index

static double fo_read(const char* from, int dtype) {
  double value;
  fo_read_run(&value, 1, from, 0, dtype);
  return value;
}

static void fo_write(char* to, int dtype, double value) { fo_write_run(&value, 1, to, 0, dtype); }

#include "core/token_rules.h"

enum { TILE = 128 };

typedef struct {
  const fo_rules* rules;
  char* at[FO_OPERANDS];
  fo_token token;
} row;

typedef struct {
  int count;
  double logits[TILE], scores[TILE], slopes[TILE], weights[TILE];
} tile;

static void find_row(const fo_job* job, int64_t index, row* x) {
  const fo_layout* layout = &job->layout;
  for (int operand = 0; operand < FO_OPERANDS; ++operand) x->at[operand] = job->data[operand];
  for (int d = 0; d < layout->kept_count; ++d) {
    const int64_t along = index % layout->kept[d].size;
    index /= layout->kept[d].size;
    for (int operand = 0; operand < FO_OPERANDS; ++operand) {
      if (x->at[operand]) x->at[operand] += along * layout->kept[d].stride[operand];
    }
  }
  x->token = fo_open_token(x->rules, x->at);
}

static void load(const row* x, int64_t first, tile* t) {
  const fo_rules* r = x->rules;
  t->count = (int)fo_min(r->width - first, TILE);
  fo_read_run(t->logits, t->count, x->at[FO_LOGITS] + first * r->class_step, r->class_step,
              r->dtype[FO_LOGITS]);
  for (int i = 0; i < t->count; ++i) {
    t->scores[i] = fo_score(r, x->token.scale, t->logits[i], &t->slopes[i]);
    t->weights[i] = r->smooths ? fo_weight_of(r, x->at, r->first_class + first + i) : 0;
  }
}

static fo_token_state state_of_tile(const row* x, int64_t first) {
  const fo_rules* r = x->rules;
  tile t;
  load(x, first, &t);
  const int64_t target = fo_place_of(r, x->token.target) - first;
  fo_token_state state = {-r->highest, 0, 0, 0};
  for (int i = 0; i < t.count; ++i) {
    if (i != target && t.scores[i] > state.max) state.max = fmin(t.scores[i], r->highest);
  }
  for (int i = 0; i < t.count; ++i) {
    if (i == target) continue;
    const double distance = t.scores[i] - state.max;
    const double term = exp(distance);
    state.sum += term;
    state.mass += t.weights[i];
    if (r->entropy) state.moment += term * fo_finite_distance(distance);
    if (r->smooths) state.moment += t.weights[i] * distance;
  }
  return state;
}

// By halves, so that the error grows with the log of the length.
static fo_token_state state_of(const row* x, int64_t first, int64_t tiles) {
  if (tiles <= 1) return state_of_tile(x, first);
  const fo_token_state low = state_of(x, first, tiles / 2);
  return fo_merge_states(low, state_of(x, first + tiles / 2 * TILE, tiles - tiles / 2),
                         x->rules->entropy);
}

static fo_token_state first_half(const row* x, double* target_score) {
  const fo_rules* r = x->rules;
  fo_token_state others = {-r->highest, 0, 0, 0};
  *target_score = NAN;
  if (!x->token.counted) return others;
  if (r->finishes) return fo_merge_partials(r, x->at, x->token, target_score);
  others = state_of(x, 0, fo_ceil_div(r->width, TILE));
  const int64_t place = fo_place_of(r, x->token.target);
  if (place >= 0)
    *target_score = fo_target_score(r, x->token, fo_logit_at(r, x->at, place), &others);
  return others;
}

static void write_gradient(const row* x, fo_token_stats stats) {
  const fo_rules* r = x->rules;
  const fo_token_map map = fo_make_map(r, x->at, x->token, stats);
  const int64_t place = x->token.counted ? fo_place_of(r, x->token.target) : -1;
  const double target_logit = place >= 0 ? fo_logit_at(r, x->at, place) : 0;
  double scale_gradient = 0;
  for (int64_t first = 0; first < r->width; first += TILE) {
    tile t;
    double gradients[TILE] = {0};
    load(x, first, &t);
    for (int i = 0; x->token.counted && i < t.count; ++i) {
      const double distance = t.scores[i] - map.max;
      const double gradient =
          exp(distance) * (map.flat + map.slope * fo_finite_distance(distance)) -
          map.share * t.weights[i];
      scale_gradient += fo_scale_term(gradient * t.slopes[i], t.logits[i]);
      gradients[i] = gradient * t.slopes[i] * x->token.scale;
    }
    if (!r->has[FO_GRADIENT]) continue;
    fo_write_run(gradients, t.count, x->at[FO_GRADIENT] + first * r->gradient_step,
                 r->gradient_step, r->dtype[FO_GRADIENT]);
  }
  if (r->extras.picks > 1) {
    scale_gradient += fo_write_picked_gradients(r, x->at, x->token, &map, 0, 1);
  } else if (place >= 0) {
    scale_gradient +=
        fo_write_picked_gradient(r, x->at, x->token, &map, x->token.target, target_logit, 0);
  }
  if (r->extras.scale_gradient) fo_write_scale_gradient(r, x->at, scale_gradient);
}

static fo_token_total run_token(fo_token_pass pass, const row* x) {
  const fo_rules* r = x->rules;
  const fo_token_total nothing = {0, 0};
  if (pass == FO_TOKENS_GRADIENT) {
    write_gradient(x, fo_read_stats(r, x->at));
    return nothing;
  }
  double score;
  const fo_token_state others = first_half(x, &score);
  if (fo_makes_results(pass)) return fo_write_results(r, x->at, x->token, others, score, 0, 1);
  fo_write_partial(r, x->at, x->token, others, score, 0, 1);
  if (pass == FO_TOKENS_FUSED) {
    write_gradient(x, fo_add_target(r, x->token, others, score));
  }
  return nothing;
}

// By halves too.
static fo_token_total run_range(const fo_token_job* job, const fo_rules* rules, int64_t first,
                                int64_t count) {
  if (count == 0) return (fo_token_total){0, 0};
  if (count == 1) {
    row x = {.rules = rules};
    find_row(&job->slices, first, &x);
    return run_token(job->options.pass, &x);
  }
  const fo_token_total low = run_range(job, rules, first, count / 2);
  const fo_token_total high = run_range(job, rules, first + count / 2, count - count / 2);
  return (fo_token_total){low.loss + high.loss, low.weight + high.weight};
}

bool fo_cpu_run_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch, (void)error;
  const fo_rules rules = fo_make_rules(job);
  const fo_token_total total = run_range(job, &rules, 0, job->slices.layout.slices);
  if (job->extras.total) fo_write_total(&rules, total.loss, total.weight);
  return true;
}
