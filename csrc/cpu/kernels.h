// The kernels that each instruction set has, once in fp32 and once in fp64.
#ifndef FUSEDOPS_CPU_KERNELS_H
#define FUSEDOPS_CPU_KERNELS_H

#include "core/backend.h"

// The first two return false if they have no memory to work in.
typedef struct {
  bool (*slices)(const fo_job* job);
  bool (*merge)(const fo_merge_job* job);
  void (*tokens)(const fo_token_job* job);
  void (*copy)(const fo_copy_job* job);
  void (*column_sums)(const fo_column_sum_job* job);
} fo_cpu_kernels;

// An instruction set's files are compiled only for the processors that can have it.
extern const fo_cpu_kernels fo_portable_fp32, fo_portable_fp64, fo_avx2_fp32, fo_avx2_fp64,
    fo_avx512_fp32, fo_avx512_fp64, fo_neon_fp32, fo_neon_fp64;

#endif
