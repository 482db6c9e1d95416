// A portion of any dtype and strides, a logit at a time, with neighbouring threads on neighbouring
// addresses.
#pragma once

#include "ops/tokens/portion.cuh"

namespace fo {

template <class S_>
struct SinglePortion {
  using S = S_;
  using Real = typename S::fo_real;
  using Stored = Real;
  using State = typename S::State;
  using Map = typename S::Map;
  using P = TokenParams<Real>;
  using Token = typename S::Token;
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  static constexpr fo_access kAccess = kWide ? FO_WIDE : S::kIsUsual ? FO_SCALAR : FO_GENERAL;
  static constexpr bool kMasks = false;
  static constexpr int kDepth = FO_TOKEN_DEPTH(kWide);
  static constexpr int kStrip = kWide ? 4 : 8;
  struct Strip {
    Real values[kStrip];
  };
  struct Tile {
    Strip strips[kDepth / kStrip];
  };
  using Cache = NoCache;

  Cursor cursor;
  int own_lane;
  int target = kElsewhere;

  static FO_DEVICE Seat take_seat(const P& p) {
    return p.across ? find_seat<Walk::kColumns>(p) : find_seat<Walk::kRows>(p);
  }

  static FO_DEVICE Real peek(const P& p, const Cursor& row, int64_t place) {
    return S::fo_logit_at(&p.rules, row.at, place);
  }

  FO_DEVICE SinglePortion(const P& p, const Cursor& row, int lane)
      : cursor(find_packs<Walk::kColumns, 1>(p, row, lane, 0)), own_lane(lane) {}

  FO_DEVICE void find_target(const P& p, int64_t place, int lane) {
    if (place >= 0) target = turn_of(p, place, lane);
  }

  FO_DEVICE void load(const P& p, int first, Tile& tile) const {
    Real values[kDepth][1];
    read(p, FO_LOGITS, first, values);
    memcpy(&tile, values, sizeof tile);
  }

  // Returns the logits that stay.
  FO_DEVICE uint32_t hide_masked(const P& p, int first, Tile& tile) const {
    if (!p.rules.has[FO_CLASS_MASK]) return ~0U;
    uint32_t kept = 0;
    read_elements<Bool, kDepth, 1>(p.operand[FO_CLASS_MASK],
                                   pack_address(p, cursor, FO_CLASS_MASK, first),
                                   present_bits(cursor.packs - first), [&](int i, int, Bool flag) {
                                     kept |= uint32_t(flag != Bool(0)) << i;
                                     if (flag == Bool(0))
                                       tile.strips[i / kStrip].values[i % kStrip] = -INFINITY;
                                   });
    return kept;
  }

  template <class Kept = AllKept>
  FO_DEVICE void absorb(const P& p, const Token& token, int first, Tile& tile, State& state,
                        Kept kept = {}) const {
    const uint32_t in_tile =
        kept.among(present_bits(min(cursor.packs - first, kDepth), target - first));
    const auto places_of = [&](int k) {
      return [&, k](int i) { return int64_t(first + k * kStrip + i) * p.axis_lanes + own_lane; };
    };
    const auto prepare = [&](int k, Strip& strip) {
      const uint32_t present = in_tile >> k * kStrip & low_bits(kStrip);
      FO_UNROLL for (int i = 0; i < kStrip; ++i) {
        if (!has_bit(present, i)) strip.values[i] = -INFINITY;
      }
      return present;
    };
    if (S::is_usual(p.rules, token)) {
      for_each_present(first, tile, [&](int k, Strip& strip) {
        const uint32_t present = prepare(k, strip);
        const auto logit_at = [&](int i) { return strip.values[i]; };
        S::template absorb_usual<kStrip>(p.rules, token, state, fold<kStrip>(Larger(), logit_at),
                                         present, logit_at, places_of(k));
      });
      return;
    }
    for_each_weighted(p, first, tile, [&](int k, Strip& strip, auto weight_at) {
      const uint32_t present = prepare(k, strip);
      S::absorb(p.rules, token, state, strip.values, present, weight_at, places_of(k));
    });
  }

  template <class Kept = AllKept>
  FO_DEVICE Real write(const P& p, const Token& token, const Map& map, int first, Tile& tile,
                       Kept kept = {}) const {
    Real scale_gradient = 0;
    if (!token.counted) {
      tile = {};
    } else if (S::is_usual(p.rules, token)) {
      S::differentiate_usual(p.rules, token, map, [&](auto gradient_of) {
        for_each_present(first, tile, [&](int, Strip& strip) {
          FO_UNROLL for (Real& value : strip.values) value = gradient_of(value);
        });
      });
    } else {
      for_each_weighted(p, first, tile, [&](int k, Strip& strip, auto weight_at) {
        FO_UNROLL for (int i = 0; i < kStrip; ++i) {
          if (first + k * kStrip + i >= cursor.packs) strip.values[i] = -INFINITY;
        }
        scale_gradient += S::differentiate(p.rules, token, map, strip.values, weight_at);
      });
    }
    if (!p.rules.has[FO_GRADIENT]) return scale_gradient;
    Real values[kDepth][1];
    memcpy(values, &tile, sizeof tile);
    FO_UNROLL for (int i = 0; i < kDepth; ++i) values[i][0] = kept.or_zero(i, values[i][0]);
    write_values(p.operand[FO_GRADIENT], pack_address(p, cursor, FO_GRADIENT, first),
                 present_bits(cursor.packs - first), values);
    return scale_gradient;
  }

  FO_DEVICE void hide_masked_edges(const P&, const Cursor&) {}

  FO_DEVICE void absorb_edges(const P&, const Token&, int, State&) const {}

  FO_DEVICE Real write_edges(const P&, const Token&, const Map&, const Cursor&, int) const {
    return 0;
  }

 private:
  template <int kCount>
  FO_DEVICE void read(const P& p, int operand, int first, Real (&values)[kCount][1]) const {
    read_values(p.operand[operand], pack_address(p, cursor, operand, first),
                present_bits(cursor.packs - first), values);
  }

  template <class Visit>
  FO_DEVICE void for_each_present(int first, Tile& tile, Visit visit) const {
    FO_UNROLL for (int k = 0; k < kDepth / kStrip; ++k) {
      if (first + k * kStrip < cursor.packs) visit(k, tile.strips[k]);
    }
  }

  template <class Visit>
  FO_DEVICE void for_each_weighted(const P& p, int first, Tile& tile, Visit visit) const {
    for_each_rolled(tile.strips, [&](int k, Strip& strip) {
      if (first + k * kStrip >= cursor.packs) return;
      Real weights[kStrip][1];
      FO_UNROLL for (auto& weight : weights) weight[0] = 1;
      if (S::reads_weights(p.rules)) read(p, FO_CLASS_WEIGHT, first + k * kStrip, weights);
      visit(k, strip, [&](int i) { return weights[i][0]; });
    });
  }
};

}  // namespace fo
