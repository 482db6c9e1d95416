// The instructions of sm_90a that the main loop is made of. Shared memory goes by 32-bit address.
#pragma once

#include <cuda.h>

#include <hardware.cuh>

namespace fo {

FO_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// True in one lane of a whole warp. The compiler then keeps that lane's work in uniform registers.
FO_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

FO_DEVICE bool is_any_in_warp(bool holds) { return __any_sync(~0U, holds); }

FO_DEVICE int load_latest(const int32_t* global) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(global));
  return value;
}

FO_DEVICE void store_for_all(int32_t* global, int value) {
  asm volatile("st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(global), "r"(value));
}

// An mbarrier.
struct Barrier {
  uint32_t address;

  FO_DEVICE void start(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  FO_DEVICE void wait(uint32_t parity) const {
    uint32_t has_passed;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
          "p;}"
          : "=r"(has_passed)
          : "r"(address), "r"(parity)
          : "memory");
    } while (!has_passed);
  }

  FO_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  FO_DEVICE void arrive_in_block(int cluster_rank) const {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(cluster_rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
  }
};

FO_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier between two warpgroups, at which one waits and the other only arrives.
FO_DEVICE void wait_for_turn(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
FO_DEVICE void give_turn(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

template <int kCount>
FO_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FO_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A box is a map's rectangle of rows of 128 bytes. What lies outside the matrix reads as zero.
FO_DEVICE void load_box(uint32_t to, const CUtensorMap& map, int row, int column, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(done.address)
      : "memory");
}

FO_DEVICE void load_box_for_both(uint32_t to, const CUtensorMap& map, int row, int column,
                                 Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(done.address), "h"(uint16_t(3))
      : "memory");
}

// L2 lets these lines go first, and so keeps the operands.
FO_DEVICE void store_box(uint32_t from, const CUtensorMap& map, int row, int column, bool adds) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group.L2::cache_hint [%1, {%2, "
        "%3}], [%0], %4;" ::"r"(from),
        "l"(&map), "r"(column), "r"(row), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3}], "
        "[%0], %4;" ::"r"(from),
        "l"(&map), "r"(column), "r"(row), "l"(policy)
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but the latest kPending of this thread's boxes have left shared memory.
template <int kPending>
FO_DEVICE void wait_for_boxes_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

FO_DEVICE void wait_for_boxes_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

FO_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Four 8 x 8 blocks of 16 bits. Lane i gives the address of row i % 8 of block i / 8.
FO_DEVICE void store_blocks(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

FO_DEVICE void store_floats(uint32_t to, float a, float b) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(a), "f"(b) : "memory");
}

FO_DEVICE void prefetch_near(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Into L2. Both are multiples of 16.
FO_DEVICE void prefetch_run(const char* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Boxes under the 128-byte swizzle, as wgmma is told of them: eight rows are 1024 bytes, and the
// next box, which matters only if the rows run along the depth, is 64 rows on.
FO_DEVICE uint64_t describe_boxes(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024 / 16, kBox = 8192 / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | kBox << 16 | (address & 0x3ffff) / 16;
}

FO_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FO_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FO_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Gives it a register, and no value.
FO_DEVICE void leave_unset(float& sum) { asm volatile("" : "=f"(sum)); }

// Or the compiler may read a sum before the wait that completes it.
FO_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

#define FO_SUMS_192                                                        \
  "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"           \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
  ", %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43" \
  ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57" \
  ", %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85" \
  ", %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define FO_SUMS_208 FO_SUMS_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define FO_SUMS_224 FO_SUMS_208 ", %106, %107, %108, %109, %110, %111, %112, %113"
#define FO_SUMS_232 FO_SUMS_224 ", %114, %115, %116, %117"
#define FO_SUMS_256 \
  FO_SUMS_232 ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define FO_TIE_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FO_TIE_12(i) FO_TIE_4(i), FO_TIE_4(i + 4), FO_TIE_4(i + 8)
#define FO_TIE_40(i) FO_TIE_12(i), FO_TIE_12(i + 12), FO_TIE_12(i + 24), FO_TIE_4(i + 36)
#define FO_TIED_192 FO_TIE_40(0), FO_TIE_40(40), FO_TIE_12(80), FO_TIE_4(92)
#define FO_TIED_208 FO_TIED_192, FO_TIE_4(96), FO_TIE_4(100)
#define FO_TIED_224 FO_TIED_208, FO_TIE_4(104), FO_TIE_4(108)
#define FO_TIED_232 FO_TIED_224, FO_TIE_4(112)
#define FO_TIED_256 FO_TIED_232, FO_TIE_12(116)

// sums (64 x width, in a warpgroup) += left (64 x 16) times right (16 x width), in bf16. Unless it
// `adds`, they may hold anything. The first two operands are outputs only so that their numbers
// don't depend on the width.
#define FO_MULTIPLY(width, adds_at, flips_at)                                                     \
  template <bool kLeftFlipped, bool kRightFlipped>                                                \
  FO_DEVICE void multiply(float(&sums)[width / 2], uint64_t left, uint64_t right, bool adds) {    \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " adds_at                                         \
                 ", 0;"                                                                           \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 {" FO_SUMS_##width \
                 "}, %0, %1, p, 1, 1, " flips_at ";}"                                             \
                 : "+l"(left), "+l"(right), FO_TIED_##width                                       \
                 : "r"(int(adds)), "n"(int(kLeftFlipped)), "n"(int(kRightFlipped)));              \
  }

FO_MULTIPLY(192, "%98", "%99, %100")
FO_MULTIPLY(208, "%106", "%107, %108")
FO_MULTIPLY(224, "%114", "%115, %116")
FO_MULTIPLY(232, "%118", "%119, %120")
FO_MULTIPLY(256, "%130", "%131, %132")

}  // namespace fo
