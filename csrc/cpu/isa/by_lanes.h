// load_some and store_some for the instruction sets that have no masked accesses.

INLINE vec load_some(const char* from, int count) {
  vec x = {0};
  memcpy(&x, from, count * sizeof(real));
  return x;
}

INLINE void store_some(char* to, vec x, int count) { memcpy(to, &x, count * sizeof(real)); }
