// What AVX2 and AVX-512 F have no masked load for.

// Up to 8 bytes, by two accesses that may overlap.
INLINE uint64_t load_few(const char* from, int bytes) {
  uint32_t low = 0;
  uint32_t high = 0;
  if (bytes >= 4) {
    memcpy(&low, from, 4);
    memcpy(&high, from + bytes - 4, 4);
    return low | (uint64_t)high << 8 * (bytes - 4);
  }
  if (bytes < 2) return bytes > 0 ? (uint8_t)*from : 0;
  memcpy(&low, from, 2);
  return low | (uint32_t)(uint8_t)from[bytes - 1] << 8 * (bytes - 1);
}

// Up to 16. The rest are 0.
INLINE __m128i load_some_bytes(const char* from, int bytes) {
  if (bytes == 16) return _mm_loadu_si128((const void*)from);
  if (bytes < 8) return _mm_cvtsi64_si128((int64_t)load_few(from, bytes));
  const __m128i low = _mm_loadl_epi64((const void*)from);
  return bytes == 8 ? low : _mm_insert_epi64(low, (int64_t)load_few(from + 8, bytes - 8), 1);
}
