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

template <int kSums>
FO_DEVICE void start_with_bias(const fo_head_job& job, const Place& place, float (&sums)[kSums]) {
  const float* bias = job.bias + place.column(0);
  FO_UNROLL for (int i = 0; i < kSums; i += 4) {
    const auto pair = load_item<Array<float, 2>>(bias + Place::offset_of(i));
    FO_UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = pair.item[j % 2];
  }
}

fo_head_step list_tokens, open_rows, make_exponentials, close_rows, repeat_exponentials;
fo_head_step take_later_indices, smooth_exponentials, make_pulls, finish_rows, add_to_weight_sum;
fo_head_step name_rows, make_logits, deliver_pulls;

}  // namespace fo
