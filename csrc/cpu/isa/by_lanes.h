// What the instruction sets that have no masked accesses, and only a few lanes, do lane by lane.

INLINE void copy_some(void* to, const void* from, int count, size_t size) {
#pragma GCC unroll 4
  for (int i = 0; i < LANES; ++i) {
    if (i < count) memcpy((char*)to + i * size, (const char*)from + i * size, size);
  }
}

INLINE vec load_some(const char* from, int count) {
  vec x = {0};
  copy_some(&x, from, count, sizeof(real));
  return x;
}

INLINE void store_some(char* to, vec x, int count) { copy_some(to, &x, count, sizeof(real)); }

INLINE bits load_bytes(const char* from, int count) {
  bits x = {0};
  for (int i = 0; i < LANES; ++i) x[i] = i < count ? (uint8_t)from[i] : 0;
  return x;
}

INLINE void exchange(vec* a, vec* b, int lanes) {
  const vec low = *a;
  const vec high = *b;
  for (int i = 0; i < LANES; ++i) {
    (*a)[i] = i & lanes ? high[i ^ lanes] : low[i];
    (*b)[i] = i & lanes ? high[i] : low[i ^ lanes];
  }
}

#if FO_REAL_BYTES == 4
INLINE halves load_some_halves(const char* from, int count) {
  halves x = {0};
  copy_some(&x, from, count, 2);
  return x;
}

INLINE void store_some_halves(char* to, halves x, int count) { copy_some(to, &x, count, 2); }
INLINE bits extend_halves(halves x) { return __builtin_convertvector(x, bits); }
INLINE halves upper_halves(bits x) { return __builtin_convertvector(x >> 16, halves); }
#endif
