// The scores' gradient of each slice operator, for a thread's pack of a line.
#pragma once

#include "ops/sums/line_packs.cuh"

namespace fo {

// The sum over a team's lanes, the same in each. The whole block must call it. Calls take the two
// halves of the scratch in turn, so that one barrier is enough.
template <class Real>
struct LaneSum {
  static constexpr int kWarps = FO_MAX_THREADS / FO_WARP;
  int first_warp, turn;

  FO_DEVICE Real operator()(const fo_line_plan& p, const LinePack<Real>& pack) {
    Real sum = fold<kLinePack<Real>>(Add(), [&](int v) { return pack.item[v]; });
    FO_UNROLL for (int bit = 1; bit < FO_WARP; bit *= 2) {
      if (bit < p.lanes) sum += shuffle_xor(sum, bit);
    }
    if (p.lanes <= FO_WARP) return sum;
    turn ^= kWarps;
    Real* scratch = reinterpret_cast<Real*>(shared_memory()) + turn;
    if (threadIdx.x % FO_WARP == 0) scratch[threadIdx.x / FO_WARP] = sum;
    sync_block();  // or a warp reads a peer's sum before it is written
    return fold<kWarps>(
        Add(), [&](int w) { return w * FO_WARP < p.lanes ? scratch[first_warp + w] : Real(0); });
  }
};

template <class Real>
FO_DEVICE LinePack<Real> only_kept(const LinePack<Real>& values, uint32_t kept) {
  if (kept == kWholePack<Real>) return values;
  return pack_of<Real>([&](int v) { return kept >> v & 1 ? values.item[v] : 0; });
}

// The norm of a softmax's slice that the team holds whole. The whole block must call it.
template <class Real>
FO_DEVICE Real held_norm(const fo_line_plan& p, const LinePack<Real>& results,
                         LinePack<Real> upstream, uint32_t kept, LaneSum<Real>& sum_lanes) {
  if (!p.is_log)
    upstream = pack_of<Real>([&](int v) { return upstream.item[v] * results.item[v]; });
  return sum_lanes(p, only_kept<Real>(upstream, kept));
}

// For x up to 1/16 in size.
FO_DEVICE float expm1_near_zero(float x) {
  return x * fma(x, fma(x, fma(x, 1.0F / 24, 1.0F / 6), 0.5F), 1.0F);
}
FO_DEVICE double expm1_near_zero(double x) { return expm1(x); }

template <class Real>
FO_DEVICE LinePack<Real> terms_of_softmax(const fo_line_plan& p, const LinePack<Real>& results,
                                          const LinePack<Real>& upstream,
                                          const LinePack<Real>& norms) {
  const Real *y = results.item, *g = upstream.item, *norm = norms.item;
  if (!p.is_log) return pack_of<Real>([&](int v) { return y[v] * (g[v] - norm[v]); });
  const auto plain = [&](int v) { return fma(exponential(y[v]), -norm[v], g[v]); };
  // A probability near 1 would lose what it lacks, which is all of a confident loss's gradient.
  constexpr Real kDominant = Real(-1) / 16;
  if (!(fold<kLinePack<Real>>(Larger(), [&](int v) { return y[v]; }) > kDominant))
    return pack_of<Real>(plain);
  return pack_of<Real>([&](int v) {
    return y[v] > kDominant ? fma(expm1_near_zero(y[v]), -norm[v], g[v] - norm[v]) : plain(v);
  });
}

// An entry of no weight has no gradient, even where the factor is infinite.
template <class Real>
FO_DEVICE LinePack<Real> times(const LinePack<Real>& terms, const LinePack<Real>& factors) {
  return pack_of<Real>(
      [&](int v) { return terms.item[v] == 0 ? terms.item[v] : terms.item[v] * factors.item[v]; });
}

template <class Real>
FO_DEVICE LinePack<Real> times(const LinePack<Real>& terms, Real factor) {
  return factor == 1 ? terms : times<Real>(terms, repeated(factor));
}

}  // namespace fo
