// Every instruction and runtime call that the kernels need from a GPU.
// emulator/hardware.cuh has the same names, which is why this file is included with <>.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstring>
#include <type_traits>

#include "runtime/launch.cuh"

#define FO_DEVICE __device__ __forceinline__
#if __CUDA_ARCH__ == 750  // a multiprocessor holds only 1024 threads
#define FO_KERNEL(blocks) __global__ __launch_bounds__(FO_MAX_THREADS, (blocks) < 4 ? (blocks) : 4)
#else
#define FO_KERNEL(blocks) __global__ __launch_bounds__(FO_MAX_THREADS, blocks)
#endif
#define FO_PARAMS(type) const __grid_constant__ type
#define FO_UNROLL _Pragma("unroll")
#define FO_NO_UNROLL _Pragma("unroll 1")

namespace fo {

FO_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

// Within 2 ulp. Results below 2^-126 become 0.
FO_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22, or 2 ulp if that is more.
FO_DEVICE float log2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp.
FO_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Never fused with a later addition.
FO_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
FO_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// Byte i of the result is the top bit of byte (selector >> 4 * i) % 4, eight times over.
FO_DEVICE uint32_t spread_top_bits(uint32_t word, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector | 0x8888));
  return word;
}

FO_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if __CUDA_ARCH__ >= 800
FO_DEVICE uint32_t round_to_f16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FO_DEVICE uint32_t round_to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Each half by itself, passing over NaN.
FO_DEVICE uint32_t larger_f16_pair(uint32_t a, uint32_t b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FO_DEVICE uint32_t larger_bf16_pair(uint32_t a, uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// These three keep a NaN.
FO_DEVICE float smaller_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FO_DEVICE uint32_t smaller_f16_pair(uint32_t a, uint32_t b) {
  asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FO_DEVICE uint32_t smaller_bf16_pair(uint32_t a, uint32_t b) {
  asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// 16 bytes, without passing through registers.
FO_DEVICE void start_copy(char* shared, const char* global) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
}

// For loops of copies, which would else find the start of shared memory anew for each.
FO_DEVICE uint32_t copy_target(int shared_offset) {
  auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory() + shared_offset));
  asm volatile("" : "+r"(target));
  return target;
}

FO_DEVICE void start_copy_to(uint32_t target, const char* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(global)
               : "memory");
}

FO_DEVICE void start_half_copy_to(uint32_t target, const char* global) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8;" ::"r"(target), "l"(global)
               : "memory");
}

FO_DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

FO_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatest>
FO_DEVICE void wait_for_copy_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}
#else
FO_DEVICE uint32_t round_to_f16_pair(float low, float high) {
  uint16_t halves[2];
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
  return uint32_t(halves[1]) << 16 | halves[0];
}

FO_DEVICE uint32_t round_to_bf16_pair(float low, float high) {
  const auto round = [](float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}

FO_DEVICE float smaller_or_nan(float a, float b) { return a < b || a != a ? a : b; }

template <class Choose>
FO_DEVICE uint32_t chosen_f16_pair(uint32_t a, uint32_t b, Choose choose) {
  return round_to_f16_pair(choose(widen_f16(a), widen_f16(b)),
                           choose(widen_f16(a >> 16), widen_f16(b >> 16)));
}

template <class Choose>
FO_DEVICE uint32_t chosen_bf16_pair(uint32_t a, uint32_t b, Choose choose) {
  const auto chosen = [&](uint32_t x, uint32_t y) {
    return __float_as_uint(choose(__uint_as_float(x), __uint_as_float(y)));
  };
  return (chosen(a & 0xffff0000, b & 0xffff0000) & 0xffff0000) | chosen(a << 16, b << 16) >> 16;
}

FO_DEVICE uint32_t larger_f16_pair(uint32_t a, uint32_t b) { return chosen_f16_pair(a, b, fmaxf); }
FO_DEVICE uint32_t larger_bf16_pair(uint32_t a, uint32_t b) {
  return chosen_bf16_pair(a, b, fmaxf);
}
FO_DEVICE uint32_t smaller_f16_pair(uint32_t a, uint32_t b) {
  return chosen_f16_pair(a, b, smaller_or_nan);
}
FO_DEVICE uint32_t smaller_bf16_pair(uint32_t a, uint32_t b) {
  return chosen_bf16_pair(a, b, smaller_or_nan);
}

FO_DEVICE void start_copy(char* shared, const char* global) {
  *reinterpret_cast<uint4*>(shared) = *reinterpret_cast<const uint4*>(global);
}

FO_DEVICE uint32_t copy_target(int shared_offset) { return shared_offset; }

FO_DEVICE void start_copy_to(uint32_t target, const char* global) {
  start_copy(shared_memory() + target, global);
}

FO_DEVICE void start_half_copy_to(uint32_t target, const char* global) {
  *reinterpret_cast<uint2*>(shared_memory() + target) = *reinterpret_cast<const uint2*>(global);
}

FO_DEVICE void wait_for_own_copies() {}
FO_DEVICE void end_copy_group() {}
template <int kLatest>
FO_DEVICE void wait_for_copy_groups_but() {}
#endif

// Hides a value's origin, so that the compiler recomputes what follows from it and keeps no copy.
FO_DEVICE void forget_origin(uint32_t& value) { asm volatile("" : "+r"(value)); }

FO_DEVICE void forget_origin(int64_t& value) { asm volatile("" : "+l"(value)); }

// The same for a pointer to global memory, which else is kept as all the terms that make it up.
FO_DEVICE char* settled(char* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Of two floats around `value`, the one with an odd last bit, so that rounding it again is exact.
FO_DEVICE float round_to_odd(double value) {
  const float truncated = __double2float_rz(value);
  return __uint_as_float(__float_as_uint(truncated) | (truncated != value));
}

// The built-in vector that moves a T. The compiler splits the copy of a mere aligned struct.
template <class T>
using Carrier =
    std::conditional_t<alignof(T) == 16, uint4, std::conditional_t<alignof(T) == 8, uint2, T>>;

template <class T>
FO_DEVICE T load(const char* from) {
  Carrier<T> parts[sizeof(T) / sizeof(Carrier<T>)];
  FO_UNROLL for (auto& part : parts) part =
      reinterpret_cast<const Carrier<T>*>(from)[&part - parts];
  T value;
  memcpy(&value, parts, sizeof value);
  return value;
}

template <class T>
FO_DEVICE void store(char* to, const T& value) {
  Carrier<T> parts[sizeof(T) / sizeof(Carrier<T>)];
  memcpy(parts, &value, sizeof value);
  FO_UNROLL for (auto& part : parts) reinterpret_cast<Carrier<T>*>(to)[&part - parts] = part;
}

FO_DEVICE void prefetch(const char* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

template <class T>
FO_DEVICE T shuffle_xor(T value, int lane_bits) {
  return __shfl_xor_sync(0xffffffff, value, lane_bits);
}

// Clamped to 0 to 1, with NaN as 0. It joins the instruction that made x.
FO_DEVICE float saturated(float x) { return __saturatef(x); }

FO_DEVICE void set_bits(uint64_t* global, uint64_t bits) {
  atomicOr(reinterpret_cast<unsigned long long*>(global), bits);
}

FO_DEVICE void sync_block() { __syncthreads(); }

#if __CUDA_ARCH__ >= 900
// For a thread that has written nothing that its peers need.
FO_DEVICE void arrive_at_cluster_unordered() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Orders all earlier accesses before the next arrival. It takes a trip to L2 and back.
FO_DEVICE void release_to_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// Orders only those to the block's own shared memory.
FO_DEVICE void arrive_at_cluster() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  release_to_cluster();
#endif
  arrive_at_cluster_unordered();
}

FO_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

FO_DEVICE const char* shared_memory_of(int cluster_rank) {
  return static_cast<const char*>(__cluster_map_shared_rank(shared_memory(), cluster_rank));
}

// Must precede any access to global memory: see fo_limits.early_launch.
FO_DEVICE void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}
#else
// Code built for an older card reports no clusters and no early launch, so no plan gets here.
FO_DEVICE void arrive_at_cluster() { __trap(); }
FO_DEVICE void arrive_at_cluster_unordered() { __trap(); }
FO_DEVICE void release_to_cluster() { __trap(); }
FO_DEVICE void wait_for_cluster() { __trap(); }
FO_DEVICE const char* shared_memory_of(int) { return shared_memory(); }
FO_DEVICE void wait_for_earlier_kernels() {}
#endif

template <auto kKernel, class Params>
bool launch(const Params& params, const LaunchShape& shape, const fo_launch& where,
            fo_error* error) {
  static std::atomic<uint64_t> prepared{0};
  return launch_kernel(reinterpret_cast<const void*>(kKernel), &prepared, &params, shape, where,
                       error);
}

}  // namespace fo
