// What the fused head's kernels share: see core/head/job.h.
#pragma once

#include "device/states.cuh"

namespace fo {

FO_DEVICE fo_tiling pull_tiling(const fo_head_job& job, const fo_head_plan& plan) {
  return fo_pull_tiling(&plan, fo_head_span(&job).bands, job.classes, job.hidden);
}

fo_head_step make_exponentials, repeat_exponentials, make_pulls, add_to_weight_sum;

}  // namespace fo
