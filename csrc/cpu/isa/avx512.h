// AVX-512 F and DQ: see types.h.
#include <immintrin.h>

#define FO_ISA avx512
#define FO_VECTOR_SIZE 64
#include "cpu/isa/types.h"

#define X86(name) BY_WIDTH(_mm512_##name##_ps, _mm512_##name##_pd)

INLINE void leave_vectors(void) { _mm256_zeroupper(); }

INLINE vec fused(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
INLINE vec larger(vec x, vec other) { return X86(max)(x, other); }
INLINE vec smaller(vec x, vec other) { return X86(min)(other, x); }
INLINE real largest_lane(vec x) { return X86(reduce_max)(x); }
INLINE real sum_of_lanes(vec x) { return X86(reduce_add)(x); }

INLINE vec load_some(const char* from, int count) {
  return X86(maskz_loadu)((1U << count) - 1, from);
}

INLINE void store_some(char* to, vec x, int count) { X86(mask_storeu)(to, (1U << count) - 1, x); }

#if FO_REAL_BYTES == 4
INLINE vec widen_halves(halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE halves narrow_halves(vec x) {
  return (halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
#endif
