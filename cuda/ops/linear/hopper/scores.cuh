// From the first product's sums to scores, in the few instructions that its epilogue has time for.
#pragma once

#include "device/states.cuh"

namespace fo {

using Pair = Array<float, 2>;  // for a thread's two rows

template <class Join>
FO_DEVICE Pair across_quad(Pair pair, Join join) {
  FO_UNROLL for (int i = 0; i < 4; ++i) pair.item[i % 2] =
      join(pair.item[i % 2], shuffle_xor(pair.item[i % 2], 1 + i / 2));
  return pair;
}

// cap * tanh(rate * logit), within 2^-22 of the cap.
constexpr float kLargestRoughCap = 64;
FO_DEVICE float roughly_capped(float logit, float rate, float cap) {
  return fma(reciprocal(1 + exp2_approx(logit * (rate * (2 * 1.4426950408889634F)))), -2 * cap,
             cap);
}

// The same within 2^-20 of itself, and -inf stays.
FO_DEVICE float capped(float logit, float rate, float cap) {
  const float x = logit * rate, square = x * x;
  const float series =
      fma(square, fma(square, fma(square, -17.0F / 315, 2.0F / 15), -1.0F / 3), 1.0F);
  const float score = square < 1.0F / 16 ? cap * x * series : roughly_capped(logit, rate, cap);
  return logit == -INFINITY ? logit : score;
}

// 0 at -inf, if there is a cap.
FO_DEVICE float cap_slope(float score, float inverse_cap) {
  return saturated(fma(score * inverse_cap, -(score * inverse_cap), 1.0F));
}

}  // namespace fo
