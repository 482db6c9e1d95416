// A portion of aligned rows for smoothing over class weights, which are of type W and in step.
#pragma once

#include "ops/tokens/vector_portion.cuh"

namespace fo {

template <class T, class W>
struct WeightedPortion : VectorPortion<T, Strips<float, true>> {
  using S = Strips<float, true>;
  using Base = VectorPortion<T, S>;
  using P = typename Base::P;
  using Tile = typename Base::Tile;
  static constexpr fo_access kAccess = FO_SCALED;  // for its registers
  using Base::Base;
  using Base::cursor;
  using Base::kDepth;
  using Base::kWidth;

  FO_DEVICE void absorb(const P& p, const S::Token& token, int first, Tile& tile,
                        S::State& state) const {
    const int dropped = this->target - first * kWidth;
    if (unsigned(dropped) < kDepth * kWidth) Base::hide(tile, dropped);
    const uint32_t present = present_bits(min(cursor.packs - first, kDepth) * kWidth, dropped);
    const float largest = TileBatch<Tile, 1>{tile, 0}.largest();
    const float top = S::raise_max(p.rules, state, rounded_product(largest, token.scale));
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      const auto weights = weights_of(p, first + k);
      const auto score_at = [&](int v) { return rounded_product(tile.get(0, k, v), token.scale); };
      state.sum += fold<kWidth>(Add(), [&](int v) { return exponential(score_at(v) - top); });
      S::smooth<kWidth>(state, present >> k * kWidth, score_at, [&](int v) { return weights[v]; });
    }
  }

  FO_DEVICE float write(const P& p, const S::Token& token, S::Map map, int first,
                        Tile& tile) const {
    if (!token.counted) return Base::write(p, token, map, first, tile);
    map.flat *= token.scale, map.share *= token.scale;
    Pack<W, kWidth> weights[kDepth];
    FO_UNROLL for (int k = 0; k < kDepth; ++k) weights[k] = weights_of(p, first + k);
    tile.write(p, cursor, first, [&](int k, int v) {
      const float score = rounded_product(tile.get(0, k, v), token.scale);
      return S::fo_smoothed(&map, S::fo_class_gradient(&map, score, false), weights[k][v]);
    });
    return 0;
  }

 private:
  FO_DEVICE Pack<W, kWidth> weights_of(const P& p, int pack) const {
    Pack<W, kWidth> weights = {};
    if (pack < cursor.packs)
      weights = fo::load<Pack<W, kWidth>>(pack_address(p, cursor, FO_CLASS_WEIGHT, pack));
    return weights;
  }
};

}  // namespace fo
