#include "ops/slices/sums.h"

#include "ops/checks.h"
#include "ops/slices/frame.h"
#include "plan/sums/dims.h"

// The frame has a place for each gradient, after the operands that every job of a call shares.
enum { TO_INPUT = FO_OUTPUT, TO_SCALE = FO_SUM_TOTAL, TO_BIAS, PLACES, ABSENT = -1 };
enum { UPSTREAM = FO_SUM_UPSTREAM };
_Static_assert(PLACES <= FO_MAX_OPERANDS, "raise FO_MAX_OPERANDS");

static const fo_family FAMILY = {
    FO_SUM_OPERANDS,
    7,
    {FO_OUTPUT, FO_INPUT, FO_SUM_BIAS, FO_SUM_UPSTREAM, FO_SUM_SCALE, FO_SUM_MASK, FO_SUM_TOTAL}};

// Where a call's jobs run.
typedef struct {
  const fo_backend* backend;
  int device;
  fo_host* host;
  fo_limits limits;
  fo_error* error;
} runner;

typedef struct {
  const fo_sums_call* call;
  runner runner;
  fo_operands placed;  // without a layout
  fo_frame frame;
  bool has_norms;
} checked_call;

static bool start_runner(runner* r, const fo_backend* backend, int device, fo_host* host,
                         fo_error* error) {
  *r = (runner){backend, device, host, .error = error};
  return fo_usable_limits(host, backend, device, &r->limits, error);
}

static bool is_gpu(const runner* r) { return r->limits.multiprocessors > 0; }

// The CPU has no plan.
static bool run(const runner* r, const fo_sum_job* job, const fo_sum_plan* plan) {
  fo_launch launch;
  if (!fo_prepare_launch(r->host, r->device, plan ? plan->workspace_bytes : 0, &launch, r->error))
    return false;
  if (plan && r->host->overrides->records) {
    const bool is_product = job->kind == FO_LOG_PRODUCT || job->kind == FO_LOG_PRODUCT_GRADIENTS;
    const fo_sum_grid* grid = is_product ? &plan->product.grid : &plan->lines.grid;
    r->host->overrides->last_plan =
        (fo_plan){.threads = grid->threads,
                  .lanes = is_product ? 0 : plan->lines.lanes,
                  .splits = is_product ? plan->product.row_splits : plan->lines.splits,
                  .blocks = grid->blocks,
                  .workspace_bytes = plan->workspace_bytes};
  }
  r->host->suspend(r->host);
  const bool ran = r->backend->run_sums(job, plan, &launch, r->error);
  r->host->resume(r->host);
  return ran;
}

static fo_attempt try_product(const runner* r, const fo_sum_job* job) {
  fo_sum_plan plan;
  if (!fo_plan_log_product(job, &r->limits, &r->host->overrides->request, &plan))
    return FO_PASSED_OVER;
  return run(r, job, &plan) ? FO_RAN : FO_WENT_WRONG;
}

// Operand i of a job is number sources[i] elsewhere, or ABSENT.
static void take_operands(fo_operands* to, const fo_operands* from, const int* sources) {
  to->wide = from->wide;
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    to->data[i] = sources[i] == ABSENT ? NULL : from->data[sources[i]];
    to->dtype[i] = sources[i] == ABSENT ? FO_F32 : from->dtype[sources[i]];
  }
}

static void take_dims(fo_dim* to, const fo_dim* from, int count, const int* sources) {
  for (int d = 0; d < count; ++d) {
    to[d] = (fo_dim){.size = from[d].size};
    for (int i = 0; i < FO_SUM_OPERANDS; ++i)
      to[d].stride[i] = sources[i] == ABSENT ? 0 : from[d].stride[sources[i]];
  }
}

fo_attempt fo_try_log_product(const fo_slice_job* slices, const fo_backend* backend, int device,
                              fo_host* host, fo_error* error) {
  static const int sources[FO_SUM_OPERANDS] = {
      [FO_INPUT] = FO_INPUT,        [FO_OUTPUT] = ABSENT,     [FO_SUM_UPSTREAM] = ABSENT,
      [FO_SUM_MAX] = FO_STATS,      [FO_SUM_NORM] = FO_STATS, [FO_SUM_SCALE] = ABSENT,
      [FO_SUM_BIAS] = FO_BIAS,      [FO_SUM_MASK] = ABSENT,   [FO_SUM_FACTOR] = ABSENT,
      [FO_SUM_TOTAL] = FO_PER_SLICE};
  runner r;
  if (!start_runner(&r, backend, device, host, error)) return FO_WENT_WRONG;
  if (!is_gpu(&r)) return FO_PASSED_OVER;
  fo_sum_job job;
  job.kind = FO_LOG_PRODUCT, job.scale = slices->scale, job.factor = 1;
  take_operands(&job.operands, &slices->operands, sources);
  if (fo_has(&job.operands, FO_SUM_NORM)) job.operands.data[FO_SUM_NORM] += slices->stats_gap;
  const fo_layout* from = &slices->operands.layout;
  fo_layout* to = &job.operands.layout;
  to->family = FAMILY;
  to->kept_count = from->kept_count, to->reduced_count = from->reduced_count;
  to->slices = from->slices, to->segments = from->segments;
  take_dims(to->kept, from->kept, from->kept_count, sources);
  take_dims(to->reduced, from->reduced, from->reduced_count, sources);
  return try_product(&r, &job);
}

// The dims in which a gradient has size 1 and the frame has not.
static uint64_t summed_dims(const fo_frame* frame, const fo_tensor* gradient) {
  uint64_t dims = 0;
  for (int d = 0; gradient && d < frame->ndim && d < gradient->ndim; ++d)
    dims |= (uint64_t)(gradient->shape[d] == 1 && frame->dims[d].size != 1) << d;
  return dims;
}

static bool check_written(const fo_tensor* const* tensors, int written, fo_error* error) {
  if (!fo_check_writable(tensors[written], error)) return false;
  for (int i = 0; i < PLACES; ++i) {
    if (i != written && tensors[i] && !fo_check_apart(tensors[written], tensors[i], false, error))
      return false;
  }
  return true;
}

static bool check_call(const fo_sums_call* call, checked_call* c, fo_error* error) {
  const bool is_softmax = call->kind != FO_LOGSUMEXP_TERMS;
  const fo_tensor* tensors[PLACES] = {
      [FO_INPUT] = call->source,   [FO_SUM_UPSTREAM] = call->upstream,
      [FO_SUM_NORM] = call->stats, [FO_SUM_MAX] = is_softmax ? NULL : call->stats,
      [FO_SUM_BIAS] = call->bias,  [FO_SUM_SCALE] = call->scale.tensor,
      [FO_SUM_MASK] = call->mask,  [FO_SUM_FACTOR] = call->input,
      [TO_INPUT] = call->to_input, [TO_SCALE] = call->to_scale,
      [TO_BIAS] = call->to_bias};
  if (call->to_scale && !call->input) {
    return fo_fail(error, FO_ERROR_ARGUMENT, "input is None: expected it for the scale's gradient");
  }
  c->placed.wide = false;
  for (int i = 0; i < PLACES; ++i) {
    const fo_contents wanted = i == FO_SUM_MASK ? FO_BOOLS : FO_FLOATS;
    if (!fo_take_operand(&c->placed, i, tensors[i], call->source, wanted, error)) return false;
  }
  const uint32_t written = 1U << TO_INPUT | 1U << TO_SCALE | 1U << TO_BIAS;
  const uint32_t per_slice =
      1U << FO_SUM_MAX | 1U << FO_SUM_NORM | (uint32_t)!is_softmax << FO_SUM_UPSTREAM;
  if (!fo_check_stats_dtype(call->stats, c->placed.wide, error) ||
      !fo_build_frame(tensors, ((1U << PLACES) - 1) & ~written & ~per_slice, &c->frame, error))
    return false;
  for (int i = 0; i < PLACES; ++i) {
    if (!tensors[i] || !((written | per_slice) >> i & 1)) continue;
    const bool is_gradient = written >> i & 1;
    const uint64_t lacking = is_gradient ? summed_dims(&c->frame, tensors[i]) : call->reduced;
    const bool paired = !is_softmax && tensors[i] == call->stats;
    if (!fo_place_exact(&c->frame, tensors[i], i, lacking, paired, error)) return false;
    if ((is_gradient || (is_softmax && i == FO_SUM_NORM)) && !check_written(tensors, i, error))
      return false;
  }
  c->call = call;
  c->has_norms = !is_softmax;
  return true;
}

// The places of the operands that differ from job to job.
typedef struct {
  int upstream, output, factor, total;
} roles;

static void build_job(const checked_call* c, fo_sum_kind kind, roles places, uint64_t reduced,
                      fo_sum_job* job) {
  int sources[FO_SUM_OPERANDS];
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    const bool is_read = kind != FO_UPSTREAM_TERMS || i == FO_SUM_MASK;
    sources[i] = is_read ? i : ABSENT;
  }
  if (kind != FO_LOGSUMEXP_TERMS && places.output == ABSENT) sources[FO_SUM_SCALE] = ABSENT;
  sources[FO_SUM_UPSTREAM] = places.upstream;
  sources[FO_OUTPUT] = places.output;
  sources[FO_SUM_FACTOR] = places.factor;
  sources[FO_SUM_TOTAL] = places.total;
  fo_operands* operands = &job->operands;
  take_operands(operands, &c->placed, sources);
  if (fo_has(operands, FO_SUM_MAX)) operands->data[FO_SUM_NORM] += c->call->stats->strides[0];
  fo_dim dims[FO_MAX_DIMS];
  take_dims(dims, c->frame.dims, c->frame.ndim, sources);
  fo_build_layout(&operands->layout, &FAMILY, dims, c->frame.ndim, reduced);
  job->kind = kind;
  job->scale = operands->wide ? c->call->scale.number : (float)c->call->scale.number;
  job->factor = places.total == TO_INPUT ? job->scale : 1;
}

static bool plan_lines(const runner* r, const fo_sum_job* job, fo_sum_plan* plan) {
  return !is_gpu(r) || fo_plan_lines(job, &r->limits, &r->host->overrides->request, plan, r->error);
}

static bool sum_upstream(const checked_call* c, roles places, uint64_t reduced) {
  const runner* r = &c->runner;
  fo_sum_job job;
  fo_sum_plan plan;
  build_job(c, FO_UPSTREAM_TERMS, places, reduced, &job);
  return plan_lines(r, &job, &plan) && run(r, &job, is_gpu(r) ? &plan : NULL);
}

static bool find_norms(checked_call* c) {
  const int weights = c->call->kind == FO_SOFTMAX_TERMS ? FO_INPUT : ABSENT;
  c->has_norms = true;
  return sum_upstream(c, (roles){UPSTREAM, ABSENT, weights, FO_SUM_NORM}, c->call->reduced);
}

// A softmax's own kernel reads its operands once, where norms found beforehand take a second pass.
// That pays if the bias's gradient is the sum of the input's, and that is not rounded.
static bool can_sum_written(const checked_call* c, roles places) {
  const fo_sums_call* call = c->call;
  return call->kind == FO_SOFTMAX_TERMS && places.output == TO_INPUT && places.total == TO_BIAS &&
         !call->scale.tensor && call->scale.number == 1 &&
         call->to_input->dtype == call->stats->dtype;
}

static bool sum_written(const checked_call* c) {
  const fo_sums_call* call = c->call;
  const runner* r = &c->runner;
  const fo_slice_call whole = {.input = call->source,
                               .scale.number = 1,
                               .mask = call->mask,
                               .reduced = call->reduced,
                               .upstream = call->upstream,
                               .factor.number = 1,
                               .result = call->to_input};
  return fo_run_slice_operator(&fo_softmax_backward_op, &whole, r->host, r->error) &&
         sum_upstream(c, (roles){TO_INPUT, ABSENT, ABSENT, TO_BIAS},
                      summed_dims(&c->frame, call->to_bias));
}

static bool holds_slices(const runner* r, const fo_sum_job* job, const fo_sum_plan* plan) {
  if (is_gpu(r)) return plan->lines.holds_slices;
  fo_dim_list list;
  fo_list_dims(&job->operands.layout, &list);
  return fo_can_hold_slices(job, &list);
}

static bool sum_one(checked_call* c, roles places, const fo_tensor* gradient) {
  const runner* r = &c->runner;
  fo_sum_job job;
  fo_sum_plan plan;
  build_job(c, c->call->kind, places, summed_dims(&c->frame, gradient), &job);
  if (!plan_lines(r, &job, &plan)) return false;
  const bool needs_norms = !c->has_norms && !holds_slices(r, &job, &plan);
  if (needs_norms && can_sum_written(c, places)) return sum_written(c);
  return (!needs_norms || find_norms(c)) && run(r, &job, is_gpu(r) ? &plan : NULL);
}

static fo_attempt try_product_gradients(const checked_call* c) {
  const fo_sums_call* call = c->call;
  if (!is_gpu(&c->runner) || !call->bias || call->scale.tensor || call->mask || call->to_scale)
    return FO_PASSED_OVER;
  fo_sum_job job;
  build_job(c, FO_LOG_PRODUCT_GRADIENTS, (roles){UPSTREAM, TO_INPUT, ABSENT, TO_BIAS},
            call->reduced, &job);
  return try_product(&c->runner, &job);
}

bool fo_sum_gradients(const fo_sums_call* call, fo_host* host, fo_error* error) {
  const fo_device device = call->source->device;
  const fo_backend* backend = fo_find_backend(host, device, error);
  checked_call c;
  if (!backend || !check_call(call, &c, error) ||
      !start_runner(&c.runner, backend, device.index, host, error))
    return false;
  for (int d = 0; d < c.frame.ndim; ++d) {
    if (c.frame.dims[d].size == 0) return true;
  }
  const fo_attempt attempt = try_product_gradients(&c);
  if (attempt != FO_PASSED_OVER) return attempt == FO_RAN;

  // The input's gradient is written on the way to another, if it is no sum itself.
  const bool rides = call->to_input && (call->to_scale || call->to_bias) &&
                     summed_dims(&c.frame, call->to_input) == 0;
  const int rider = rides ? TO_INPUT : ABSENT;
  return (!call->to_scale ||
          sum_one(&c, (roles){UPSTREAM, rider, FO_SUM_FACTOR, TO_SCALE}, call->to_scale)) &&
         (!call->to_bias ||
          sum_one(&c, (roles){UPSTREAM, call->to_scale ? ABSENT : rider, ABSENT, TO_BIAS},
                  call->to_bias)) &&
         (!call->to_input || rides ||
          sum_one(&c, (roles){UPSTREAM, ABSENT, FO_SUM_SCALE, TO_INPUT}, call->to_input));
}
