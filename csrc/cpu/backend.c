#include "cpu/backend.h"

#include <stdatomic.h>

#include "cpu/kernels.h"
#include "cpu/linear.h"
#include "cpu/pages.h"

typedef struct {
  const char* name;
  const fo_cpu_kernels* kernels[2];  // by `wide`
} instruction_set;

// A processor that has one has all that follow.
static const instruction_set SETS[] = {
#if defined(__x86_64__)
    {"avx512", {&fo_avx512_fp32, &fo_avx512_fp64}},
    {"avx2", {&fo_avx2_fp32, &fo_avx2_fp64}},
#elif defined(__aarch64__)
    {"neon", {&fo_neon_fp32, &fo_neon_fp64}},
#endif
    {"portable", {&fo_portable_fp32, &fo_portable_fp64}},
};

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
  const int count = (int)(sizeof SETS / sizeof *SETS) - best_set();
  return rank >= 0 && rank < count ? SETS[best_set() + rank].name : NULL;
}

void fo_cpu_choose(int rank) { atomic_store(&chosen_rank, rank); }

static const fo_cpu_kernels* kernels_for(bool wide) {
  return SETS[best_set() + atomic_load_explicit(&chosen_rank, memory_order_relaxed)].kernels[wide];
}

static bool get_limits(int device, fo_limits* limits, fo_error* error) {
  (void)device, (void)error;
  *limits = (fo_limits){.multiprocessors = 0};
  return true;
}

static bool no_memory(fo_error* error) {
  return fo_fail(error, FO_ERROR_MEMORY, "there is no memory for this call's partial sums");
}

static bool run_slices(const fo_job* job, const fo_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch;
  fo_advise_written(job, job->kernel == FO_LOGSUMEXP ? FO_PER_SLICE : FO_OUTPUT);
  return kernels_for(job->wide)->slices(job) || no_memory(error);
}

static bool run_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* launch,
                      fo_error* error) {
  (void)plan, (void)launch;
  return kernels_for(job->wide)->merge(job) || no_memory(error);
}

static bool run_tokens(const fo_token_job* job, const fo_token_plan* plan, const fo_launch* launch,
                       fo_error* error) {
  (void)plan, (void)launch, (void)error;
  fo_advise_written(&job->slices, FO_GRADIENT);
  kernels_for(job->slices.wide)->tokens(job);
  return true;
}

static bool run_copy(const fo_copy_job* job, const fo_launch* launch, fo_error* error) {
  (void)launch, (void)error;
  kernels_for(job->from.matrix.dtype == FO_F64 || job->to.dtype == FO_F64)->copy(job);
  return true;
}

static bool run_column_sums(const fo_column_sum_job* job, const fo_launch* launch,
                            fo_error* error) {
  (void)launch, (void)error;
  kernels_for(job->total.dtype == FO_F64)->column_sums(job);
  return true;
}

const fo_backend fo_cpu_backend = {.get_limits = get_limits,
                                   .run_slices = run_slices,
                                   .run_merge = run_merge,
                                   .run_tokens = run_tokens,
                                   .run_copy = run_copy,
                                   .run_column_sums = run_column_sums,
                                   .run_gain = fo_cpu_gain};
