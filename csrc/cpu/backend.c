// The CPU back end's table, and the choice of instruction set.
#include <stdatomic.h>

#include "core/soft/job.h"
#include "core/sums/job.h"
#include "cpu/linear.h"
#include "cpu/pages.h"
#include "plan/plan.h"

// A processor that has one has all that follow. The build has the same list.
#if defined(__x86_64__)
#define SETS(X, name) X(name, avx512) X(name, avx2) X(name, portable)
#elif defined(__aarch64__)
#define SETS(X, name) X(name, neon) X(name, portable)
#else
#define SETS(X, name) X(name, portable)
#endif

#define NAME_OF(unused, set) #set,
static const char* const NAMES[] = {SETS(NAME_OF, )};

// Defines NAME_kernels[set][wide], from KERNEL(NAME) in each build of a file of cpu/ops. They
// return false if they have no memory to work in.
#define DECLARE(name, set) name##_kernel fo_##name##_##set##_fp32, fo_##name##_##set##_fp64;
#define LIST(name, set) {fo_##name##_##set##_fp32, fo_##name##_##set##_fp64},
#define KERNELS(name, job_type)                \
  typedef bool name##_kernel(const job_type*); \
  SETS(DECLARE, name)                          \
  static name##_kernel* const name##_kernels[][2] = {SETS(LIST, name)};

#define SLICE_KERNELS(name, ...) KERNELS(name, fo_slice_job)
FO_SLICE_OPERATORS(SLICE_KERNELS)
KERNELS(merge, fo_merge_job)
KERNELS(tokens, fo_token_job)
KERNELS(sums, fo_sum_job)
KERNELS(soft, fo_soft_job)
KERNELS(copy, fo_copy_job)
KERNELS(column_sums, fo_column_sum_job)

static atomic_int chosen_rank;

static int best_set(void) {
#if defined(__x86_64__)
  // These also ask whether the system saves the registers. F16C is older than AVX2.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 2;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq")) return 1;
#endif
  return 0;
}

const char* fo_cpu_instruction_set(int rank) {
  const int count = (int)(sizeof NAMES / sizeof *NAMES) - best_set();
  return rank >= 0 && rank < count ? NAMES[best_set() + rank] : NULL;
}

void fo_cpu_choose(int rank) { atomic_store(&chosen_rank, rank); }

static int chosen_set(void) {
  return best_set() + atomic_load_explicit(&chosen_rank, memory_order_relaxed);
}

static bool get_limits(int device, fo_limits* limits, fo_error* error) {
  (void)device, (void)error;
  *limits = (fo_limits){.multiprocessors = 0};
  return true;
}

static bool no_memory(fo_error* error) {
  return fo_fail(error, FO_ERROR_MEMORY, "there is no memory for this call's partial sums");
}

#define RUN_SLICES(name, ...) \
  case FO_ID_##name:          \
    return name##_kernels[chosen_set()][job->operands.wide](job) || no_memory(error);

static bool run_slices(const fo_slice_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch;
  fo_advise_written(&job->operands, job->op.maps ? FO_OUTPUT : FO_PER_SLICE);
  switch (job->op.id) {
    FO_SLICE_OPERATORS(RUN_SLICES)
    default:
      return fo_no_such_operator(job->op.id, error);
  }
}

// In the other families one kernel serves all, by their traits.
#define CASE(name, ...) case FO_ID_##name:

static bool run_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                      fo_error* error) {
  (void)plan, (void)launch;
  switch (job->op.id) {
    FO_MERGE_OPERATORS(CASE)
    return merge_kernels[chosen_set()][job->wide](job) || no_memory(error);
    default:
      return fo_no_such_operator(job->op.id, error);
  }
}

static bool run_tokens(const fo_token_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch;
  fo_advise_written(&job->operands, FO_GRADIENT);
  switch (job->pass.id) {
    FO_TOKEN_PASSES(CASE)
    return tokens_kernels[chosen_set()][job->operands.wide](job) || no_memory(error);
    default:
      return fo_no_such_operator(job->pass.id, error);
  }
}

static bool run_sums(const fo_sum_job* job, const fo_sum_plan* plan, const fo_launch* launch,
                     fo_error* error) {
  (void)plan, (void)launch;
  if (fo_has(&job->operands, FO_OUTPUT)) fo_advise_written(&job->operands, FO_OUTPUT);
  return sums_kernels[chosen_set()][job->operands.wide](job) || no_memory(error);
}

static bool run_soft(const fo_soft_job* job, const fo_plan* plan, const fo_launch* launch,
                     fo_error* error) {
  (void)plan, (void)launch;
  fo_advise_written(&job->operands, FO_SOFT_GRADIENT);
  fo_advise_written(&job->operands, FO_SOFT_TARGET_GRADIENT);
  return soft_kernels[chosen_set()][job->operands.wide](job) || no_memory(error);
}

static bool run_copy(const fo_copy_job* job, const fo_launch* launch, fo_error* error) {
  (void)launch;
  const bool wide = job->from.matrix.dtype == FO_F64 || job->to.dtype == FO_F64;
  return copy_kernels[chosen_set()][wide](job) || no_memory(error);
}

static bool run_column_sums(const fo_column_sum_job* job, const fo_launch* launch,
                            fo_error* error) {
  (void)launch;
  return column_sums_kernels[chosen_set()][job->total.dtype == FO_F64](job) || no_memory(error);
}

const fo_backend fo_cpu_backend = {.get_limits = get_limits,
                                   .run_slices = run_slices,
                                   .run_merge = run_merge,
                                   .run_tokens = run_tokens,
                                   .run_copy = run_copy,
                                   .run_column_sums = run_column_sums,
                                   .run_gain = fo_cpu_gain,
                                   .run_sums = run_sums,
                                   .run_soft = run_soft};
