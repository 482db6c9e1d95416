// AArch64's NEON: see types.h.
#include <arm_neon.h>

#define FO_ISA neon
#define FO_VECTOR_SIZE 16
#include "cpu/isa/types.h"
// After the types.
#include "cpu/isa/by_lanes.h"

#define NEON(name) BY_WIDTH(name##_f32, name##_f64)

INLINE void leave_vectors(void) {}

INLINE vec fused(vec a, vec b, vec c) { return NEON(vfmaq)(c, a, b); }

// Not vmaxnmq, which lets a signalling NaN through.
INLINE vec larger(vec x, vec other) { return NEON(vbslq)(NEON(vcgtq)(x, other), x, other); }
INLINE vec smaller(vec x, vec other) { return NEON(vminq)(x, other); }

INLINE real largest_lane(vec x) { return NEON(vmaxvq)(x); }

// Not vaddvq, which GCC 12 reorders: it takes a constant that was added to each lane out of the
// sum.
INLINE real sum_of_lanes(vec x) {
  x = NEON(vpaddq)(x, x);
  return BY_WIDTH(NEON(vpaddq)(x, x), x)[0];
}

#if FO_REAL_BYTES == 4
INLINE vec widen_halves(halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
INLINE halves narrow_halves(vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
#endif
