// AVX-512 F and DQ: see types.h.
#include <immintrin.h>

#define FO_ISA avx512
#define FO_VECTOR_SIZE 64
#include "cpu/isa/types.h"
// After the types.
#include "cpu/isa/x86.h"

#define X86(name) BY_WIDTH(_mm512_##name##_ps, _mm512_##name##_pd)

INLINE void leave_vectors(void) { _mm256_zeroupper(); }

INLINE vec fused(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
INLINE vec larger(vec x, vec other) { return X86(max)(x, other); }
INLINE vec smaller(vec x, vec other) { return X86(min)(other, x); }
INLINE real largest_lane(vec x) { return X86(reduce_max)(x); }
INLINE real sum_of_lanes(vec x) { return X86(reduce_add)(x); }

// GCC would turn the mask register into a vector first.
#define HAS_IF_LESS
INLINE vec if_less(vec a, vec b, vec yes, vec no) {
  return X86(mask_blend)(BY_WIDTH(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, _CMP_NLT_UQ), yes,
                         no);
}

INLINE vec load_some(const char* from, int count) {
  return X86(maskz_loadu)((1U << count) - 1, from);
}

INLINE void store_some(char* to, vec x, int count) { X86(mask_storeu)(to, (1U << count) - 1, x); }

INLINE bits load_bytes(const char* from, int count) {
  return (bits)BY_WIDTH(_mm512_cvtepu8_epi32, _mm512_cvtepu8_epi64)(load_some_bytes(from, count));
}

INLINE void exchange(vec* a, vec* b, int lanes) {
  typedef int32_t places __attribute__((vector_size(64)));
  const places own = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int group = lanes * (FO_REAL_BYTES / 4);
  const places first = own + (((own & group) != 0) & (16 - group));  // b's are from 16 on
  const __m512 x = (__m512)*a;
  const __m512 y = (__m512)*b;
  *a = (vec)_mm512_permutex2var_ps(x, (__m512i)first, y);
  *b = (vec)_mm512_permutex2var_ps(x, (__m512i)(first + group), y);
}

#if FO_REAL_BYTES == 4
INLINE halves load_some_halves(const char* from, int count) {
  uint16_t last;
  memcpy(&last, from + (int64_t)2 * (count - 1), sizeof last);
  const __m512i pairs = _mm512_maskz_loadu_epi32((1U << count / 2) - 1, from);
  return (halves)_mm512_castsi512_si256(
      _mm512_mask_set1_epi32(pairs, (count & 1U) << count / 2, last));
}

INLINE void store_some_halves(char* to, halves x, int count) {
  _mm512_mask_cvtepi32_storeu_epi16(to, (1U << count) - 1, _mm512_cvtepu16_epi32((__m256i)x));
}

INLINE bits extend_halves(halves x) { return (bits)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE halves upper_halves(bits x) { return (halves)_mm512_cvtepi32_epi16((__m512i)(x >> 16)); }
INLINE vec widen_halves(halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE halves narrow_halves(vec x) {
  return (halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
#endif
