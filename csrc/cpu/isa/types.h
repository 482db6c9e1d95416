// The types that the kernels are written in. The build compiles each file of cpu/ops once for each
// instruction set and width, which it names in FO_ISA_HEADER and FO_REAL_BYTES.
//
// That header sets FO_ISA and FO_VECTOR_SIZE, includes this, and defines what C's vector operators
// lack:
//   fused(a, b, c)              a * b + c
//   larger(x, other)            `other` where x is NaN
//   smaller(x, other)           x where x is NaN
//   largest_lane, sum_of_lanes
//   load_some, store_some       the first lanes, touching no other memory; the rest load as 0
//   load_bytes                  the same for a byte a lane, and for up to all lanes
//   exchange(a, b, lanes)       swaps a's odd groups of that many lanes with b's even ones
//   leave_vectors               what a thread must do before it returns to other code
//   if_less(a, b, yes, no)      only if it also defines HAS_IF_LESS
// And in fp32, for 16 bits a lane:
//   load_some_halves, store_some_halves
//   widen_halves, narrow_halves  fp16's values
//   extend_halves, upper_halves  bits: into the low half of each lane, and from the high one
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "core/tensor.h"

#if FO_REAL_BYTES == 8
typedef double real;
typedef uint64_t real_bits;
#define BY_WIDTH(fp32, fp64) fp64
#else
typedef float real;
typedef uint32_t real_bits;
#define BY_WIDTH(fp32, fp64) fp32
#endif

#define REAL_DTYPE BY_WIDTH(FO_F32, FO_F64)
#define HIGHEST BY_WIDTH(FLT_MAX, DBL_MAX)
// UBSan checks these.
#define ASSUME(fact) ((fact) ? (void)0 : __builtin_unreachable())
#define INLINE static inline __attribute__((always_inline))
// One copy serves all of a file's callers, if it has any.
#define OUTLINE static __attribute__((unused))
#define NEVER_INLINE static __attribute__((unused, noinline))

// What cpu/backend.c knows this build of an operator by, such as fo_softmax_avx2_fp32.
#define KERNEL(name) JOIN(JOIN(JOIN(fo, name), FO_ISA), BY_WIDTH(fp32, fp64))
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##_##b

enum { LANES = FO_VECTOR_SIZE / FO_REAL_BYTES };
enum { LANE_LEVELS = 1 + (LANES > 2) + (LANES > 4) + (LANES > 8) };  // its logarithm

typedef real vec __attribute__((vector_size(FO_VECTOR_SIZE)));
typedef real_bits bits __attribute__((vector_size(FO_VECTOR_SIZE)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
