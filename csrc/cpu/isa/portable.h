// Whatever the compiler makes of C's vector operators: see types.h.
#include "core/convert.h"

#define FO_ISA portable
#define FO_VECTOR_SIZE 16
#include "cpu/isa/types.h"
// After the types.
#include "cpu/isa/by_lanes.h"

INLINE void leave_vectors(void) {}

INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }

INLINE vec larger(vec x, vec other) {
  const bits above = (bits)(x > other);
  return (vec)(((bits)x & above) | ((bits)other & ~above));
}

INLINE vec smaller(vec x, vec other) {
  const bits above = (bits)(x > other);
  return (vec)(((bits)other & above) | ((bits)x & ~above));
}

INLINE real largest_lane(vec x) {
  real top = x[0];
  for (int lane = 1; lane < LANES; ++lane) top = x[lane] > top ? x[lane] : top;
  return top;
}

INLINE real sum_of_lanes(vec x) { return BY_WIDTH((x[0] + x[1]) + (x[2] + x[3]), x[0] + x[1]); }

#if FO_REAL_BYTES == 4
INLINE vec widen_halves(halves x) {
  double wide[LANES];
  fo_read_run(wide, LANES, (const char*)&x, 2, FO_F16);
  return (vec){(real)wide[0], (real)wide[1], (real)wide[2], (real)wide[3]};
}

INLINE halves narrow_halves(vec x) {
  const double wide[LANES] = {x[0], x[1], x[2], x[3]};
  halves narrow;
  fo_write_run(wide, LANES, (char*)&narrow, 2, FO_F16);
  return narrow;
}
#endif
