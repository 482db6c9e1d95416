// With PyTorch loaded its threads do the work, as a second pool would fight them. Else a small
// pool does, and also after a fork, where PyTorch's OpenMP runtime would wait for lost threads.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include "cpu/parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "core/integers.h"
#include "plan/tuning.h"

enum { MOST_THREADS = 256 };

// From PyTorch's stable C ABI. Both return 0 on success.
typedef struct {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, fo_range_body*, void*);
  int32_t (*get_num_threads)(uint32_t*);
} pytorch;

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t has_work, is_done;
  int workers;
  // Of the one job at a time:
  bool is_taken;
  int vacancies, running;
  fo_range_body* body;
  void* context;
  int64_t next, count, step;
} thread_pool;

#define NEW_POOL                                                             \
  {                                                                          \
    .lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER, \
    .is_done = PTHREAD_COND_INITIALIZER                                      \
  }

static thread_pool pool = NEW_POOL;
static pytorch torch;
static atomic_bool has_torch;
static bool is_forked;

static void after_fork(void) {
  pool = (thread_pool)NEW_POOL;
  is_forked = true;
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, after_fork);
}

// Asked again until found, since PyTorch may be imported later.
static bool find_pytorch(void) {
  if (atomic_load(&has_torch)) return true;
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  void* found[] = {dlsym(library, "torch_parallel_for"), dlsym(library, "torch_get_num_threads")};
  if (!found[0] || !found[1]) return false;
  pthread_mutex_lock(&pool.lock);
  if (!atomic_load(&has_torch)) memcpy(&torch, found, sizeof torch);
  atomic_store(&has_torch, true);
  pthread_mutex_unlock(&pool.lock);
  return true;
}

static int64_t wanted_threads(void) {
  uint32_t count = 0;
  if (atomic_load(&has_torch) && torch.get_num_threads(&count) == 0) return count;
  const char* setting = getenv("OMP_NUM_THREADS");
  const long asked = setting ? strtol(setting, NULL, 10) : 0;
  if (asked > 0) return asked;
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// Holds the lock on entry and on exit.
static void take_ranges(void) {
  ++pool.running;
  while (pool.next < pool.count) {
    const int64_t begin = pool.next;
    const int64_t end = pool.next = fo_min(begin + pool.step, pool.count);
    pthread_mutex_unlock(&pool.lock);
    pool.body(begin, end, pool.context);
    pthread_mutex_lock(&pool.lock);
  }
  if (--pool.running == 0) pthread_cond_signal(&pool.is_done);
}

static void* work(void* unused) {
  pthread_mutex_lock(&pool.lock);
  for (;;) {
    while (pool.vacancies == 0) pthread_cond_wait(&pool.has_work, &pool.lock);
    --pool.vacancies;
    take_ranges();
  }
  return unused;
}

static void hire(int workers) {
  if (pool.workers >= workers) return;
  // Signals stay with the threads that Python knows.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread;
       pool.workers < workers && pthread_create(&thread, NULL, work, NULL) == 0;) {
    pthread_detach(thread);
    ++pool.workers;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Returns false if another caller has the pool.
static bool run_in_pool(int64_t count, int threads, fo_range_body* body, void* context) {
  pthread_mutex_lock(&pool.lock);
  const bool is_free = !pool.is_taken;
  if (is_free) {
    hire(threads - 1);
    pool.is_taken = true;
    pool.vacancies = threads - 1;
    pool.body = body;
    pool.context = context;
    pool.next = 0;
    pool.count = count;
    pool.step = fo_ceil_div(count, (int64_t)threads * FO_RANGES_A_THREAD);
    pthread_cond_broadcast(&pool.has_work);
    take_ranges();
    pool.vacancies = 0;
    while (pool.running > 0) pthread_cond_wait(&pool.is_done, &pool.lock);
    pool.is_taken = false;
  }
  pthread_mutex_unlock(&pool.lock);
  return is_free;
}

void fo_parallel_for(int64_t count, int64_t elements, fo_range_body* body, void* context) {
  const int64_t grain = fo_ceil_div(FO_PARALLEL_GRAIN, fo_max(elements, 1));
  if (count >= 2 * grain) {
    // It can fail only by an exception from `body`, which is C.
    if (find_pytorch() && !is_forked && torch.parallel_for(0, count, grain, body, context) == 0)
      return;
    const int threads = (int)fo_min(fo_min(wanted_threads(), count / grain), MOST_THREADS);
    if (threads > 1 && run_in_pool(count, threads, body, context)) return;
  }
  if (count > 0) body(0, count, context);
}
