// The names of ../hardware.cuh for a host compiler, so that tests run the kernels with no GPU.
// It checks their logic, alignment and barriers. It says nothing of speed or the memory model.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "runtime/launch.cuh"

extern "C" {
#include "core/convert.h"
}

#define FO_DEVICE inline
#define FO_KERNEL(resident_blocks)
#define FO_PARAMS(type) const type&
#define FO_UNROLL
#define FO_NO_UNROLL

namespace fo {

using std::copysign, std::exp, std::exp2, std::expm1, std::fabs, std::fma, std::fmax, std::fmin,
    std::log, std::log1p, std::max, std::min, std::tanh;

struct Index {
  unsigned x;
};

// scheduler.cpp
extern Index threadIdx, blockIdx, blockDim;
void report(const char* fault);
void check_access(const char* address, size_t bytes, size_t alignment);
char* shared_memory();
const char* shared_memory_of(int cluster_rank);
void start_copy(char* shared, const char* global, int bytes = FO_VECTOR_BYTES);
void end_copy_group();
void finish_copies_but(int latest_groups);
uint64_t exchange_in_warp(uint64_t bits, int lane_bits);
void sync_block();
void arrive_at_cluster();
void wait_for_cluster();
bool run_grid(const std::function<void()>& kernel, const LaunchShape& shape, fo_error* error);

inline void wait_for_earlier_kernels() {}
inline void release_to_cluster() {}
inline void arrive_at_cluster_unordered() { arrive_at_cluster(); }
inline uint32_t copy_target(int shared_offset) { return shared_offset; }
inline void start_copy_to(uint32_t target, const char* global) {
  start_copy(shared_memory() + target, global);
}
inline void start_half_copy_to(uint32_t target, const char* global) {
  start_copy(shared_memory() + target, global, FO_VECTOR_BYTES / 2);
}
inline void wait_for_own_copies() { end_copy_group(), finish_copies_but(0); }
template <int kLatest>
void wait_for_copy_groups_but() {
  finish_copies_but(kLatest);
}
inline void prefetch(const char*) {}
inline char* settled(char* global) { return global; }
template <class T>
void forget_origin(T&) {}

inline float saturated(float x) { return x > 0 ? std::min(x, 1.0F) : 0; }
inline void set_bits(uint64_t* global, uint64_t bits) { *global |= bits; }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __clz(int value) { return __builtin_clz(value); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return uint64_t(__uint128_t(a) * b >> 64); }

inline float exp2_approx(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float log2_approx(float x) { return std::log2(x); }
inline float reciprocal_approx(float x) { return 1 / x; }

inline float rounded_product(float a, float b) { return a * b; }
inline double rounded_product(double a, double b) { return a * b; }

inline uint32_t spread_top_bits(uint32_t word, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= (word >> ((selector >> 4 * i) % 4 * 8 + 7) & 1) * 0xff << 8 * i;
  return result;
}

inline void widen_pair(uint32_t pair, fo_dtype dtype, double* values) {
  fo_read_run(values, 2, reinterpret_cast<const char*>(&pair), 2, dtype);
}

inline uint32_t round_pair_to(fo_dtype dtype, double low, double high) {
  const double values[] = {low, high};
  uint32_t pair;
  fo_write_run(values, 2, reinterpret_cast<char*>(&pair), 2, dtype);
  return pair;
}

inline float smaller_or_nan(float a, float b) { return a < b || a != a ? a : b; }

inline uint32_t chosen_pair(fo_dtype dtype, uint32_t a, uint32_t b, float choose(float, float)) {
  double x[2], y[2];
  widen_pair(a, dtype, x);
  widen_pair(b, dtype, y);
  return round_pair_to(dtype, choose(x[0], y[0]), choose(x[1], y[1]));
}

inline float widen_f16(uint16_t bits) {
  double values[2];
  widen_pair(bits, FO_F16, values);
  return float(values[0]);
}

inline uint32_t round_to_f16_pair(float a, float b) { return round_pair_to(FO_F16, a, b); }
inline uint32_t round_to_bf16_pair(float a, float b) { return round_pair_to(FO_BF16, a, b); }
inline uint32_t larger_f16_pair(uint32_t a, uint32_t b) { return chosen_pair(FO_F16, a, b, fmaxf); }
inline uint32_t larger_bf16_pair(uint32_t a, uint32_t b) {
  return chosen_pair(FO_BF16, a, b, fmaxf);
}
inline uint32_t smaller_f16_pair(uint32_t a, uint32_t b) {
  return chosen_pair(FO_F16, a, b, smaller_or_nan);
}
inline uint32_t smaller_bf16_pair(uint32_t a, uint32_t b) {
  return chosen_pair(FO_BF16, a, b, smaller_or_nan);
}

inline float round_to_odd(double value) {
  float truncated = float(value);
  if (std::fabs(truncated) > std::fabs(value)) truncated = std::nextafter(truncated, 0.0F);
  uint32_t bits;
  memcpy(&bits, &truncated, sizeof bits);
  bits |= truncated != value;
  memcpy(&truncated, &bits, sizeof bits);
  return truncated;
}

template <class T>
T load(const char* from) {
  check_access(from, sizeof(T), alignof(T));
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(char* to, const T& value) {
  check_access(to, sizeof(T), alignof(T));
  memcpy(to, &value, sizeof value);
}

template <class T>
T shuffle_xor(T value, int lane_bits) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange_in_warp(bits, lane_bits);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <auto kKernel, class Params>
bool launch(const Params& params, const LaunchShape& shape, const fo_launch&, fo_error* error) {
  return run_grid([&] { kKernel(params); }, shape, error);
}

}  // namespace fo
