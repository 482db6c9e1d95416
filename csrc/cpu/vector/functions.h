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

#ifndef HAS_IF_LESS
INLINE vec if_less(vec a, vec b, vec yes, vec no) { return CHOOSE(a < b, yes, no); }
#endif

INLINE vec magnitude(vec x) { return (vec)((bits)x << 1 >> 1); }

INLINE vec clamped(vec top) { return smaller(top, SPLAT(HIGHEST)); }

// What terms are taken against: see core/max_sum.h.
INLINE vec finite_top(vec top) { return clamped(larger(top, SPLAT(-HIGHEST))); }

INLINE vec lane_numbers(void) {
  static const real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  vec lanes;
  memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}

// Sets the lanes from `count` on.
INLINE vec filled(vec x, int count, real fill) {
  return CHOOSE(lane_numbers() < (real)count, x, SPLAT(fill));
}

// Vectors whose exponentials are taken step by step together. One's steps each wait for the last,
// and a processor does not look far enough ahead to fill the gaps.
enum { ABREAST = 4 };
#define EACH_ABREAST _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i)

// exp(x) = power * (1 + excess), for x whose power of two is a normal number.
INLINE void split_exponentials(const vec* x, int count, vec* power, vec* excess) {
  // Of (exp(r) - 1 - r) / r^2. In fp32 they are a minimax fit, which saves a term.
#if FO_REAL_BYTES == 4
  static const real terms[] = {0x1.fffffep-2F, 0x1.5554bp-3F, 0x1.555674p-5F, 0x1.122776p-7F,
                               0x1.6bec06p-10F};
#else
  static const real terms[] = {1. / 2,       1. / 6,        1. / 24,        1. / 120,
                               1. / 720,     1. / 5040,     1. / 40320,     1. / 362880,
                               1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
#endif
  enum { TERMS = sizeof terms / sizeof *terms };
  vec whole[ABREAST];
  vec rest[ABREAST];
  EACH_ABREAST power[i] = fused(x[i], SPLAT(LOG2_E), SPLAT(ROUNDER + EXPONENT_BIAS));
  EACH_ABREAST whole[i] = power[i] - (ROUNDER + EXPONENT_BIAS);
  EACH_ABREAST rest[i] = fused(whole[i], SPLAT(-LN2_HIGH), x[i]);
  EACH_ABREAST rest[i] = fused(whole[i], SPLAT(-LN2_LOW), rest[i]);
  EACH_ABREAST excess[i] = SPLAT(terms[TERMS - 1]);
#pragma GCC unroll 16
  for (int k = TERMS - 2; k >= 0; --k)
    EACH_ABREAST excess[i] = fused(excess[i], rest[i], SPLAT(terms[k]));
  EACH_ABREAST excess[i] = fused(excess[i], rest[i] * rest[i], rest[i]);
  EACH_ABREAST power[i] = (vec)((bits)power[i] << FRACTION_BITS);
}

INLINE vec split_exponential(vec x, vec* power) {
  vec excess;
  split_exponentials(&x, 1, power, &excess);
  return excess;
}

// For x up to about 0, or +inf. A result below the normal numbers becomes 0.
INLINE vec joined_exponential(vec x, vec power, vec excess) {
  const vec result = larger(fused(excess, power, power), x);  // +inf has given NaN
  return if_less(x, SPLAT(BY_WIDTH(-87.33F, -708.39)), SPLAT(0), result);
}

INLINE vec exponential(vec x) {
  vec power;
  const vec excess = split_exponential(x, &power);
  return joined_exponential(x, power, excess);
}

INLINE void few_exponentials(const vec* values, int count, vec top, vec* terms) {
  vec x[ABREAST];
  vec power[ABREAST];
  vec excess[ABREAST];
  EACH_ABREAST x[i] = values[i] - top;
  split_exponentials(x, count, power, excess);
  EACH_ABREAST terms[i] = joined_exponential(x[i], power[i], excess[i]);
}

NEVER_INLINE void many_exponentials(const vec* values, int count, vec top, vec* terms) {
  int k = 0;
  for (; k + ABREAST <= count; k += ABREAST) few_exponentials(values + k, ABREAST, top, terms + k);
  if (count & 2) few_exponentials(values + k, 2, top, terms + k);
  if (count & 1) few_exponentials(values + count - 1, 1, top, terms + count - 1);
}

// Of each value less `top`. It may work in place.
INLINE void exponentials(const vec* values, int count, vec top, vec* terms) {
  if (__builtin_constant_p(count) && count <= ABREAST) {
    few_exponentials(values, count, top, terms);
  } else {
    many_exponentials(values, count, top, terms);
  }
}

// Of an x that is 0, a normal positive number, +inf or NaN. Near 1 it goes by `rest`, which is
// x - 1 with the digits that x has no room for.
INLINE vec logarithm(vec x, vec rest) {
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

INLINE vec log_of_one_plus(vec rest) { return logarithm(1 + rest, rest); }

INLINE vec hyperbolic_tangent(vec x) {
  vec power;
  const vec size = magnitude(x);
  const vec excess = split_exponential(CHOOSE(size > 20, SPLAT(-40), -2 * size), &power);
  const vec less_one = fused(excess, power, power - 1);
  return (vec)((bits)magnitude(less_one / (2 + less_one)) | ((bits)x ^ (bits)size));
}

// A strip is the vectors that a kernel takes at once.
enum { STRIP = 32 };

// GCC would write out each such loop in full, which doubles the time to build.
#define EACH_VECTOR(k, count) \
  _Pragma("GCC unroll 2") for (int(k) = 0, end_##k = (count); (k) < end_##k; ++(k))

INLINE vec largest_of(const vec* values, int count, vec floor) {
  vec tops[4] = {floor, floor, floor, floor};  // so that none waits for the one before
  int k = 0;
  for (; k + 4 <= count; k += 4) {
    for (int i = 0; i < 4; ++i) tops[i] = larger(values[k + i], tops[i]);
  }
  floor = k > 0 ? larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])) : floor;
  for (; k < count; ++k) floor = larger(values[k], floor);
  return floor;
}

// Pairwise in sixteens, and then in fours, for less error than one after another.
INLINE vec sum_of(const vec* values, int count) {
#define FOUR_FROM(k) ((values[k] + values[(k) + 1]) + (values[(k) + 2] + values[(k) + 3]))
  vec sum = SPLAT(0);
  int k = 0;
  for (; k + 16 <= count; k += 16)
    sum += (FOUR_FROM(k) + FOUR_FROM(k + 4)) + (FOUR_FROM(k + 8) + FOUR_FROM(k + 12));
  for (; k + 4 <= count; k += 4) sum += FOUR_FROM(k);
  for (; k < count; ++k) sum += values[k];
  return sum;
}

#endif
