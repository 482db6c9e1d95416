// Keeps a product's workers within a few steps of each other.
//
// Those that share an operand find it in L2 only while they are close. Left alone, one that falls
// behind must read from memory, and so falls further, until a long product is bound by memory.
#pragma once

#include "gemm/hopper/instructions.cuh"
#include "gemm/shapes.cuh"

namespace fo {

// For the whole warp that loads for a pair of blocks. Only speed depends on it.
class Pace {
 public:
  FO_DEVICE Pace(const Workers& workers, bool speaks_for_pair)
      : workers_(workers), is_kept_(speaks_for_pair && workers.most_lead > 0) {}

  // It goes by what it asked for a stride ago, since the loads can't wait for an answer.
  FO_DEVICE void after_step(int step) {
    if (!is_kept_ || step % kStride != 0) return;
    tell(step);
    // A worker that has no multiprocessor yet may be waiting for this one to end.
    for (int tries = 0; step - slowest() > workers_.most_lead; ++tries) {
      if (tries == kPatience) return leave();
      if (tries > 0) __nanosleep(kNapNanoseconds);
      ask();
    }
    ask();
  }

  FO_DEVICE void leave() {
    if (is_kept_) tell(INT32_MAX);
    is_kept_ = false;
  }

 private:
  static constexpr int kStride = 8;
  static constexpr int kPatience = 50, kNapNanoseconds = 500;

  FO_DEVICE void tell(int step) const {
    if (threadIdx.x % FO_WARP == 0) store_for_all(workers_.progress + blockIdx.x / 2, step);
  }

  FO_DEVICE void ask() {
    FO_UNROLL for (int i = 0; i < 3; ++i) seen_[i] = load_latest(
        workers_.progress + min(int(threadIdx.x % FO_WARP) + i * FO_WARP, workers_.count - 1));
  }

  FO_DEVICE int slowest() const {
    return __reduce_min_sync(~0U, min(seen_[0], min(seen_[1], seen_[2])));
  }

  int seen_[3] = {};  // by each lane, which covers any Hopper card
  const Workers& workers_;
  bool is_kept_;
};

}  // namespace fo
