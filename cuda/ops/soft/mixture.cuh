// fo_mixed_class in half the instructions, for a beta that is not near 0 or 1: see plan/soft.c.
//
// With g a class's gap and m its mixture, log(m / s) and the class's loss over s depend on g alone.
// Near g = 0 they come from polynomials, which are fitted to the call's beta.
#pragma once

#include <cmath>

#include "device/states.cuh"

namespace fo {

class Mixture {
 public:
  Mixture() = default;

  explicit Mixture(double beta) : beta_(float(beta)), one_less_beta_(float(1 - beta)) {
    const auto lift = [&](double g) { return std::log1p(beta * std::expm1(g)); };
    lift_ = fitted([&](double g) { return lift(g) / g; });
    loss_ = fitted(
        [&](double g) { return (beta * std::exp(g) * g - std::exp(lift(g)) * lift(g)) / (g * g); });
  }

  // A class's parts of the student's divergence from the mixture, and of the loss.
  using Parts = Array<float, 2>;

  // Off by a few roundings of s and t.
  FO_DEVICE Parts measure_roughly(float s, float t, float gap) const {
    const float g = bounded(gap), smaller = exponential(-fabs(g));
    const float below = natural_log(g > 0 ? fma(one_less_beta_, smaller, beta_)
                                          : fma(beta_, smaller, one_less_beta_));
    const float far = s * (below + fmax(g, 0.0F));
    return {{-far, fma(t * (fmin(g, 0.0F) - below), beta_, -one_less_beta_ * far)}};
  }

  FO_DEVICE Parts refine(Parts rough, float s, float gap) const {
    const float g = bounded(gap), pulled = s * g;
    const float near = -pulled * at(lift_, g), near_loss = pulled * g * at(loss_, g);
    const bool is_near = fabs(g) < 1;
    return {{is_near ? near : rough.item[0], is_near ? near_loss : rough.item[1]}};
  }

  FO_DEVICE float gradient(float s, float gap, float pull) const {
    const float g = bounded(gap);
    const float near = fma(g, at(lift_, g), pull);
    const float far = natural_log(fma(beta_, exponential(g), one_less_beta_)) + pull;
    return s * -one_less_beta_ * (fabs(g) < 1 ? near : far);
  }

 private:
  static constexpr int kTerms = 7;  // within 2e-6
  using Polynomial = Array<float, kTerms>;

  // Through Chebyshev's nodes, moved so that none is 0.
  template <class Function>
  static Polynomial fitted(Function function) {
    double nodes[kTerms], terms[kTerms];
    for (int i = 0; i < kTerms; ++i) {
      nodes[i] = std::cos(M_PI * (i + 0.5) / kTerms) + 1.0 / 256;
      terms[i] = function(nodes[i]);
    }
    // Divided differences, and then Newton's form multiplied out.
    for (int k = 1; k < kTerms; ++k) {
      for (int i = kTerms - 1; i >= k; --i)
        terms[i] = (terms[i] - terms[i - 1]) / (nodes[i] - nodes[i - k]);
    }
    for (int k = kTerms - 2; k >= 0; --k) {
      for (int i = k; i < kTerms - 1; ++i) terms[i] -= nodes[k] * terms[i + 1];
    }
    Polynomial rounded;
    for (int i = 0; i < kTerms; ++i) rounded.item[i] = float(terms[i]);
    return rounded;
  }

  static FO_DEVICE float at(const Polynomial& terms, float x) {
    float sum = terms.item[kTerms - 1];
    FO_UNROLL for (int i = kTerms - 2; i >= 0; --i) sum = fma(sum, x, terms.item[i]);
    return sum;
  }

  // This also takes the NaN of a class that both models lack.
  static FO_DEVICE float bounded(float gap) { return fmin(fmax(gap, -80.0F), 80.0F); }
  static FO_DEVICE float natural_log(float x) { return log2_approx(x) * 0.6931471805599453F; }

  float beta_ = 0, one_less_beta_ = 0;
  Polynomial lift_ = {}, loss_ = {};
};

}  // namespace fo
