// Runs CPU jobs for neon.py, as an AArch64 program under qemu. It maps the caller's memory at
// the caller's own addresses, so a job's pointers hold here too.
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "core/soft/job.h"
#include "core/sums/job.h"

enum {
  SLICES,
  MERGE,
  TOKENS,
  COPY,
  COLUMN_SUMS,
  GAIN,
  SUMS,
  SOFT,
  MOST_REGIONS = 4096,
  PAGE = 4096
};

static void take(void* into, size_t bytes) {
  if (fread(into, 1, bytes, stdin) != bytes) exit(0);
}

static void map_pages(uintptr_t start, size_t bytes) {
  for (uintptr_t page = start & -(uintptr_t)PAGE; page < start + bytes; page += PAGE) {
    // Refused for a page that an earlier job has mapped.
    void* got = mmap((void*)page, PAGE, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    if (got != MAP_FAILED && got != (void*)page) munmap(got, PAGE);
  }
}

int main(void) {
  printf("%s %zu %zu %zu %zu %zu %zu %zu %zu %zu\n", fo_cpu_instruction_set(0),
         sizeof(fo_slice_job), sizeof(fo_merge_job), sizeof(fo_token_job), sizeof(fo_copy_job),
         sizeof(fo_column_sum_job), sizeof(fo_gain_job), sizeof(fo_sum_job), sizeof(fo_soft_job),
         offsetof(fo_merge_job, words));
  for (;;) {
    static uint64_t regions[MOST_REGIONS][2];
    uint64_t request[3];  // the kind of job, its address, and the number of regions
    fflush(stdout);
    take(request, sizeof request);
    if (request[2] > MOST_REGIONS) return 1;
    take(regions, request[2] * sizeof *regions);
    for (uint64_t i = 0; i < request[2]; ++i) {
      map_pages(regions[i][0], regions[i][1]);
      take((void*)regions[i][0], regions[i][1]);
    }
    fo_error error;
    const void* job = (const void*)request[1];
    if (request[0] == SLICES) fo_cpu_backend.run_slices(job, NULL, NULL, &error);
    if (request[0] == MERGE) fo_cpu_backend.run_merge(job, NULL, NULL, &error);
    if (request[0] == TOKENS) fo_cpu_backend.run_tokens(job, NULL, NULL, &error);
    if (request[0] == COPY) fo_cpu_backend.run_copy(job, NULL, &error);
    if (request[0] == COLUMN_SUMS) fo_cpu_backend.run_column_sums(job, NULL, &error);
    if (request[0] == GAIN) fo_cpu_backend.run_gain(job, NULL, &error);
    if (request[0] == SUMS) fo_cpu_backend.run_sums(job, NULL, NULL, &error);
    if (request[0] == SOFT) fo_cpu_backend.run_soft(job, NULL, NULL, &error);
    for (uint64_t i = 0; i < request[2]; ++i)
      fwrite((void*)regions[i][0], 1, regions[i][1], stdout);
  }
}
