// AVX2 with FMA and F16C: see types.h.
#include <immintrin.h>

#define FO_ISA avx2
#define FO_VECTOR_SIZE 32
#include "cpu/isa/types.h"
// After the types.
#include "cpu/isa/x86.h"

#define X86(name) BY_WIDTH(_mm256_##name##_ps, _mm256_##name##_pd)

INLINE void leave_vectors(void) { _mm256_zeroupper(); }

INLINE vec fused(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
INLINE vec larger(vec x, vec other) { return X86(max)(x, other); }
INLINE vec smaller(vec x, vec other) { return X86(min)(other, x); }

// Each lane beside the one `bytes` away.
#define SWAPPED(x, bytes)                                                     \
  ((vec)((bytes) == 16  ? _mm256_permute2f128_ps((__m256)(x), (__m256)(x), 1) \
         : (bytes) == 8 ? _mm256_permute_ps((__m256)(x), 0x4e)                \
                        : _mm256_permute_ps((__m256)(x), 0xb1)))

INLINE real largest_lane(vec x) {
  x = larger(x, SWAPPED(x, 16));
  x = larger(x, SWAPPED(x, 8));
  return BY_WIDTH(larger(x, SWAPPED(x, 4)), x)[0];
}

INLINE real sum_of_lanes(vec x) {
  x += SWAPPED(x, 16);
  x += SWAPPED(x, 8);
  return BY_WIDTH((x + SWAPPED(x, 4)), x)[0];
}

INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (FO_REAL_BYTES / 4)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec load_some(const char* from, int count) {
  return X86(maskload)((const void*)from, first_lanes(count));
}

INLINE void store_some(char* to, vec x, int count) {
  X86(maskstore)((void*)to, first_lanes(count), x);
}

INLINE bits load_bytes(const char* from, int count) {
  return (bits)BY_WIDTH(_mm256_cvtepu8_epi32, _mm256_cvtepu8_epi64)(load_some_bytes(from, count));
}

INLINE void exchange(vec* a, vec* b, int lanes) {
  const __m256 x = (__m256)*a;
  const __m256 y = (__m256)*b;
  if (lanes * sizeof(real) == 16) {
    *a = (vec)_mm256_permute2f128_ps(x, y, 0x20);
    *b = (vec)_mm256_permute2f128_ps(x, y, 0x31);
  } else if (lanes * sizeof(real) == 8) {
    *a = (vec)_mm256_shuffle_ps(x, y, 0x44);
    *b = (vec)_mm256_shuffle_ps(x, y, 0xee);
  } else {
    *a = (vec)_mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xaa);
    *b = (vec)_mm256_blend_ps(_mm256_movehdup_ps(x), y, 0xaa);
  }
}

#if FO_REAL_BYTES == 4
INLINE halves load_some_halves(const char* from, int count) {
  return (halves)load_some_bytes(from, 2 * count);
}

INLINE void store_some_halves(char* to, halves x, int count) {
  uint64_t rest = _mm_cvtsi128_si64((__m128i)x);
  if (count & 4) {
    memcpy(to, &rest, 8);
    rest = _mm_extract_epi64((__m128i)x, 1);
    to += 8;
  }
  if (count & 2) {
    memcpy(to, &rest, 4);
    rest >>= 32;
    to += 4;
  }
  if (count & 1) memcpy(to, &rest, 2);
}

INLINE bits extend_halves(halves x) { return (bits)_mm256_cvtepu16_epi32((__m128i)x); }

INLINE halves upper_halves(bits x) {
  const __m256i low = (__m256i)(x >> 16);
  return (halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}

INLINE vec widen_halves(halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE halves narrow_halves(vec x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#endif
