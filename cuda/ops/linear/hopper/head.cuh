// What the fused head's kernels share: see core/head/job.h.
#pragma once

#include <cfloat>

#include "device/states.cuh"
#include "gemm/shapes.cuh"

extern "C" {
#include "core/head/job.h"
}

namespace fo {

// What a tile's sums of a row are against. A row that has the second has its E made again.
FO_DEVICE float shift_of_tile(float row_shift, float best) {
  return best - row_shift > float(FO_FARTHEST_ABOVE_SHIFT) ? fmin(best, FLT_MAX) : row_shift;
}

FO_DEVICE int64_t tile_slot(const fo_head_job& job, int tile, int row) {
  return int64_t(tile) * (job.most_bands * FO_BAND) + row;
}

template <class T>
FO_DEVICE T load_item(const void* from) {
  return load<T>(static_cast<const char*>(from));
}

fo_head_step list_tokens, open_rows, make_exponentials, close_rows, repeat_exponentials;
fo_head_step take_later_indices, smooth_exponentials, make_pulls, finish_rows, add_to_weight_sum;

}  // namespace fo
