// Copies runs of any alignment between global and shared memory, as aligned vectors. The whole
// block must call these. A run has the same address modulo 16 on both sides.
#pragma once

#include "device/packs.cuh"

namespace fo {

FO_DEVICE int quotient(unsigned number, const fo_divisor& by) {
  return int(uint64_t(number) * by.inverse >> 31);
}

struct Runs {
  char* global;
  int shared;
  int bytes, count;  // of each, and of runs
};

constexpr int kInVector = FO_VECTOR_BYTES - 1;

// Calls move(the run's start in shared memory, and in global, the bytes of the vectors before this
// one) for this thread's share of the vectors that the runs touch.
template <class Move>
FO_DEVICE void for_each_in_runs(const fo_runs& layout, const Runs& runs, Move move) {
  const int first_run = quotient(threadIdx.x, layout.vectors);
  const int runs_a_turn = quotient(blockDim.x, layout.vectors);
  const int width = layout.vectors.count * FO_VECTOR_BYTES, pitch = layout.pitch;
  const int at_step = blockDim.x * FO_VECTOR_BYTES - runs_a_turn * width;
  const int shared_step = runs_a_turn * pitch, end = runs.shared + runs.count * pitch;
  const int64_t stride = layout.stride, global_step = runs_a_turn * stride;
  int at = threadIdx.x * FO_VECTOR_BYTES - first_run * width;
  char* global = runs.global + first_run * stride;
  FO_NO_UNROLL for (int shared = runs.shared + first_run * pitch; shared < end;) {
    move(shared, global, at);
    at += at_step, shared += shared_step, global += global_step;
    if (at >= width) at -= width, shared += pitch, global += stride;
  }
}

// Starts to copy an aligned vector, but nothing from `end` on, where an allocation may end too.
// `memory` is copy_target(0). A copy of fewer bytes would do, but compute-sanitizer reports it.
FO_DEVICE void fetch_vector(uint32_t memory, int shared, const char* global, const char* end) {
  if (global <= end - FO_VECTOR_BYTES) return start_copy_to(memory + shared, global);
  FO_NO_UNROLL for (; global < end; ++global, ++shared) {
    store(shared_memory() + shared, load<uint8_t>(global));
  }
}

// It reads every vector that a run touches.
FO_DEVICE void fetch_runs(const fo_runs& layout, const Runs& runs) {
  const uint32_t memory = copy_target(0);
  if (runs.count == 1) {
    const uint32_t first = memory + runs.shared;
    int at = threadIdx.x * FO_VECTOR_BYTES - (runs.shared & kInVector);
    FO_NO_UNROLL for (; at + FO_VECTOR_BYTES <= runs.bytes; at += blockDim.x * FO_VECTOR_BYTES) {
      start_copy_to(first + at, runs.global + at);
    }
    if (at < runs.bytes) fetch_vector(memory, runs.shared + at, runs.global + at, layout.end);
    return;
  }
  const auto fetch_by = [&](auto fetch) {
    for_each_in_runs(layout, runs, [&](int shared, const char* global, int at) {
      at -= shared & kInVector;
      if (at < runs.bytes) fetch(shared + at, global + at);
    });
  };
  const char* const highest = runs.global + (runs.count - 1) * max(layout.stride, int64_t(0));
  if (layout.end - highest >= runs.bytes + kInVector) {
    fetch_by([&](int to, const char* from) { start_copy_to(memory + to, from); });
  } else {
    fetch_by([&](int to, const char* from) { fetch_vector(memory, to, from, layout.end); });
  }
}

template <class T>
FO_DEVICE void drain_runs(const fo_runs& layout, const Runs& runs) {
  using Vector = Array<uint32_t, FO_VECTOR_BYTES / 4>;
  const char* const first = shared_memory() + runs.shared;
  if (runs.count == 1) {
    FO_NO_UNROLL for (int at = threadIdx.x * FO_VECTOR_BYTES + (-runs.shared & kInVector);
                      at + FO_VECTOR_BYTES <= runs.bytes; at += blockDim.x * FO_VECTOR_BYTES) {
      store(runs.global + at, load<Vector>(first + at));
    }
  } else {
    for_each_in_runs(layout, runs, [&](int shared, char* global, int at) {
      at += -shared & kInVector;
      if (at + FO_VECTOR_BYTES <= runs.bytes)
        store(global + at, load<Vector>(shared_memory() + shared + at));
    });
  }
  if (((runs.shared | runs.bytes | layout.pitch) & kInVector) == 0) return;
  // What is left is before each run's first whole vector and after its last.
  constexpr int kEach = FO_VECTOR_BYTES / sizeof(T);
  FO_NO_UNROLL for (unsigned run = threadIdx.x / kEach; run < unsigned(runs.count);
                    run += blockDim.x / kEach) {
    const int start = run * layout.pitch;
    const int head = -(runs.shared + start) & kInVector;
    const int body = max(runs.bytes - head, 0) & ~kInVector;
    FO_UNROLL for (int turn = 0; turn < 2; ++turn) {
      int at = threadIdx.x % kEach * sizeof(T) + turn * FO_VECTOR_BYTES;
      if (at >= head) at += body;
      if (at < runs.bytes)
        store(runs.global + run * layout.stride + at, load<T>(first + start + at));
    }
  }
}

}  // namespace fo
