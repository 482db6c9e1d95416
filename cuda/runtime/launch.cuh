// What the .cu files say to each other.
#pragma once

#include <atomic>
#include <cstdint>

extern "C" {
#include "core/backend.h"
#include "core/integers.h"
#include "core/max_sum.h"
#include "plan/merge.h"
#include "plan/tokens.h"

bool fo_cuda_get_limits(int device, fo_limits* limits, fo_error* error);

typedef bool fo_slice_launcher(const fo_slice_job*, const fo_plan*, const fo_launch*, fo_error*);
typedef bool fo_token_launcher(const fo_token_job*, const fo_plan*, const fo_launch*, fo_error*);
#define FO_DECLARE_SLICE_LAUNCHER(name, ...) fo_slice_launcher fo_cuda_##name;
#define FO_DECLARE_TOKEN_LAUNCHER(name, ...) fo_token_launcher fo_cuda_##name;
FO_SLICE_OPERATORS(FO_DECLARE_SLICE_LAUNCHER)
FO_TOKEN_PASSES(FO_DECLARE_TOKEN_LAUNCHER)
fo_token_launcher fo_cuda_tokens_staged, fo_cuda_tokens_panels, fo_cuda_tokens_few_classes,
    fo_cuda_tokens_total;

bool fo_cuda_merge(const fo_merge_job*, const fo_merge_plan*, const fo_launch*, fo_error*);
bool fo_cuda_sums(const fo_sum_job*, const fo_sum_plan*, const fo_launch*, fo_error*);
bool fo_cuda_soft(const fo_soft_job*, const fo_plan*, const fo_launch*, fo_error*);
bool fo_cuda_product(const fo_product_job*, const fo_launch*, fo_error*);
bool fo_cuda_copy(const fo_copy_job*, const fo_launch*, fo_error*);
bool fo_cuda_column_sums(const fo_column_sum_job*, const fo_launch*, fo_error*);
bool fo_cuda_gain(const fo_gain_job*, const fo_launch*, fo_error*);
extern const fo_head_steps fo_cuda_head;
}

namespace fo {

struct LaunchShape {
  int64_t blocks;
  int threads, shared_bytes;
  int cluster;  // blocks in one, or 1
  bool early;
};

inline LaunchShape shape_of(const fo_plan& plan) {
  return {plan.blocks, plan.threads, plan.shared_bytes, plan.join == FO_CLUSTER ? plan.splits : 1,
          plan.early_launch};
}

// `prepared` has a bit for each context in which the kernel's attributes are set.
bool launch_kernel(const void* kernel, std::atomic<uint64_t>* prepared, const void* params,
                   const LaunchShape& shape, const fo_launch& where, fo_error* error);

}  // namespace fo
