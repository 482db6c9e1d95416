// exp, log and tanh of each lane, within 2 ulp, inlined: a library's take over twice as long.
// Also the maximum and the sum of a few vectors.
#ifndef FUSEDOPS_CPU_VECTOR_FUNCTIONS_H
#define FUSEDOPS_CPU_VECTOR_FUNCTIONS_H

#include FO_ISA_HEADER

// After the instruction set's own headers, whose names it would change.
#include <tgmath.h>

// GCC can't always see that the loops that write and read a strip's vectors have one bound.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define FRACTION_BITS BY_WIDTH(23, 52)
#define EXPONENT_BIAS BY_WIDTH(127, 1023)
// Added to a number, it leaves that number's nearest integer in the low bits.
#define ROUNDER BY_WIDTH(0x1.8p23F, 0x1.8p52)
// Its first part is short enough that a product with an exponent is exact.
#define LN2_HIGH BY_WIDTH(0x1.62ep-1F, 0x1.62e42feep-1)
#define LN2_LOW ((real)BY_WIDTH(3.194618494530942e-5, 1.9082149292705877e-10))
#define LOG2_E ((real)1.4426950408889634)

#define SPLAT(x) ((real)(x) - (vec){0})
#define CHOOSE(condition, yes, no) choose((bits)(condition), yes, no)

INLINE vec choose(bits mask, vec yes, vec no) {
  return (vec)(((bits)yes & mask) | ((bits)no & ~mask));
}

INLINE vec magnitude(vec x) { return (vec)((bits)x << 1 >> 1); }

INLINE vec clamped(vec top) { return CHOOSE(top > HIGHEST, SPLAT(HIGHEST), top); }

// What terms are taken against: see core/max_sum.h.
INLINE vec finite_top(vec top) { return smaller(larger(top, SPLAT(-HIGHEST)), SPLAT(HIGHEST)); }

// Sets the lanes from `count` on.
INLINE vec filled(vec x, int count, real fill) {
  static const real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  vec lane;
  memcpy(&lane, numbers, sizeof lane);
  return CHOOSE(lane < (real)count, x, SPLAT(fill));
}

// exp(x) = power * (1 + the result), for x whose power of two is a normal number.
INLINE vec split_exponential(vec x, vec* power) {
  static const real inverse_factorials[] = {1,
                                            1,
                                            (real)(1. / 2),
                                            (real)(1. / 6),
                                            (real)(1. / 24),
                                            (real)(1. / 120),
                                            (real)(1. / 720),
                                            (real)(1. / 5040),
                                            (real)(1. / 40320),
                                            (real)(1. / 362880),
                                            (real)(1. / 3628800),
                                            (real)(1. / 39916800),
                                            (real)(1. / 479001600),
                                            (real)(1. / 6227020800)};
  enum { DEGREE = BY_WIDTH(7, 13) };
  const vec shifted = fused(x, SPLAT(LOG2_E), SPLAT(ROUNDER));
  const vec whole = shifted - ROUNDER;
  const vec rest = fused(whole, SPLAT(-LN2_LOW), fused(whole, SPLAT(-LN2_HIGH), x));
  // Two terms at a step, which halves the chain of dependent instructions.
  const vec square = rest * rest;
  vec series = SPLAT(0);
#pragma GCC unroll 8
  for (int k = DEGREE - 1; k >= 2; k -= 2) {
    const vec pair = fused(SPLAT(inverse_factorials[k + 1]), rest, SPLAT(inverse_factorials[k]));
    series = k + 1 == DEGREE ? pair : fused(series, square, pair);
  }
  *power = (vec)(((bits)shifted + EXPONENT_BIAS) << FRACTION_BITS);
  return fused(series, square, rest);
}

// For x up to about 0, or +inf. A result below the normal numbers becomes 0.
INLINE vec exponential(vec x) {
  vec power;
  const vec excess = split_exponential(x, &power);
  const vec result = CHOOSE(x == INFINITY, x, fused(excess, power, power));
  return CHOOSE(x < BY_WIDTH(-87.33F, -708.39), SPLAT(0), result);
}

// log(1 + rest), where that sum is 0, a normal positive number, +inf or NaN.
INLINE vec log_of_one_plus(vec rest) {
  const vec x = 1 + rest;
  // x = 2^whole * fraction, with the fraction between the square roots of 1/2 and 2.
  const bits offset = (bits)SPLAT(1) - (bits)SPLAT(0.7071067811865476);
  const bits exponent = ((bits)x + offset) >> FRACTION_BITS;
  const vec whole = (vec)((bits)SPLAT(ROUNDER) + exponent) - (ROUNDER + EXPONENT_BIAS);
  const vec fraction = (vec)((bits)x - ((exponent - EXPONENT_BIAS) << FRACTION_BITS));
  const vec excess = CHOOSE(whole == 0, rest, fraction - 1);
  // log(1 + e) = 2 atanh(r) for r = e / (2 + e), and 2 r = e - e r.
  const vec ratio = excess / (2 + excess);
  const vec square = ratio * ratio;
  vec series = SPLAT(0);
#pragma GCC unroll 16
  for (int k = BY_WIDTH(4, 10); k >= 1; --k)
    series = fused(series, square, SPLAT(2. / (2 * k + 1)));
  const vec small = fused(ratio, fused(series, square, -excess), whole * LN2_LOW) + excess;
  const vec result = CHOOSE(x < INFINITY, fused(whole, SPLAT(LN2_HIGH), small), x);
  return CHOOSE(x == 0, SPLAT(-INFINITY), result);
}

INLINE vec hyperbolic_tangent(vec x) {
  vec power;
  const vec size = magnitude(x);
  const vec excess = split_exponential(CHOOSE(size > 20, SPLAT(-40), -2 * size), &power);
  const vec less_one = fused(excess, power, power - 1);
  return (vec)((bits)magnitude(less_one / (2 + less_one)) | ((bits)x ^ (bits)size));
}

// A strip is the vectors that a kernel takes at once.
enum { STRIP = 16 };

INLINE vec largest_of(const vec* values, int count, vec floor) {
  for (int k = 0; k < count; ++k) floor = larger(values[k], floor);
  return clamped(floor);
}

// A whole strip pairwise, and a shorter one in fours, for less error than one after another.
INLINE vec sum_of(const vec* values, int count) {
#define FOUR_FROM(k) ((values[k] + values[(k) + 1]) + (values[(k) + 2] + values[(k) + 3]))
  if (count == STRIP) return (FOUR_FROM(0) + FOUR_FROM(4)) + (FOUR_FROM(8) + FOUR_FROM(12));
  vec sum = SPLAT(0);
  int k = 0;
  for (; k + 4 <= count; k += 4) sum += FOUR_FROM(k);
  for (; k < count; ++k) sum += values[k];
  return sum;
}

#endif
