// Joins the lanes of several vectors at once: lane i of a result is from vectors[i], and the lanes
// from `count` on repeat the first. One at a time, each step would wait for the last, which shows
// on rows of a few hundred elements.
#ifndef FUSEDOPS_CPU_VECTOR_FOLDS_H
#define FUSEDOPS_CPU_VECTOR_FOLDS_H

#include "cpu/vector/blocks.h"

// A transposition that joins each pair of vectors that it has exchanged.
INLINE vec folded(const vec* vectors, int count, bool adds) {
  vec square[LANES];
  EACH_LANE(i) square[i] = vectors[i < count ? i : 0];
#pragma GCC unroll 4
  for (int level = LANE_LEVELS - 1; level >= 0; --level) {
    const int half = 1 << level;
    EACH_LANE(i) {
      if (i >= half) continue;
      exchange(&square[i], &square[i + half], half);
      square[i] = adds ? square[i] + square[i + half] : larger(square[i], square[i + half]);
    }
  }
  return square[0];
}

NEVER_INLINE vec folded_sums(const vec* vectors, int count) { return folded(vectors, count, true); }

NEVER_INLINE vec folded_maxima(const vec* vectors, int count) {
  return folded(vectors, count, false);
}

INLINE vec sum_of_each(const vec* vectors, int count) {
  return count == 1 ? SPLAT(sum_of_lanes(*vectors)) : folded_sums(vectors, count);
}

// Of vectors without a NaN.
INLINE vec largest_of_each(const vec* vectors, int count) {
  return count == 1 ? SPLAT(largest_lane(*vectors)) : folded_maxima(vectors, count);
}

#endif
