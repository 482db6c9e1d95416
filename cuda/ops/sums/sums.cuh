// What the kernels that sum over a broadcast shape share.
#pragma once

#include "device/states.cuh"

extern "C" {
#include "plan/sums/plan.h"
}

namespace fo {

using SumLauncher = bool(const fo_sum_job&, const fo_sum_plan&, const fo_launch&, fo_error*);
SumLauncher launch_lines, launch_plain_lines, launch_log_product, launch_log_product_gradients;

inline LaunchShape shape_of(const fo_sum_grid& grid, const fo_sum_plan& plan) {
  return {grid.blocks, grid.threads, grid.shared_bytes, 1, plan.early_launch};
}

FO_DEVICE int at_most(int64_t count, int most) { return int(min(count, int64_t(most))); }

// A place in every operand. The compiler drops the pointers that a kernel never reads.
struct TermPlace {
  char* at[FO_SUM_OPERANDS];
  int64_t along;  // the line

  FO_DEVICE void step(const fo_sum_dim& dim, int64_t count) {
    FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) at[i] += count * dim.stride[i];
    along += count * dim.advance;
  }

  // Moves by the element that `index` numbers within the dims.
  FO_DEVICE void seek(const fo_sum_dim* dims, int count, uint64_t index) {
    FO_NO_UNROLL for (int d = 0; d < count; ++d) {
      const uint64_t outer = d + 1 < count ? index / uint64_t(dims[d].size) : 0;
      step(dims[d], int64_t(index - outer * dims[d].size));
      index = outer;
    }
  }
};

template <class Real>
FO_DEVICE Real read_one(const char* from, fo_dtype dtype) {
  Real value;
  with_dtype<Real>(dtype, [&](auto type) { value = widen(load<decltype(type)>(from)); });
  return value;
}

template <class Real>
FO_DEVICE void write_one(char* to, fo_dtype dtype, Real value) {
  with_dtype<Real>(dtype, [&](auto type) { store(to, round_to<decltype(type)>(value)); });
}

// What a slice's exponentials are multiplied by in logsumexp's gradient.
template <class Real>
FO_DEVICE Real weight_of(Real upstream, Real norm) {
  return norm == 0 ? 0 : upstream * reciprocal(norm);
}

}  // namespace fo
