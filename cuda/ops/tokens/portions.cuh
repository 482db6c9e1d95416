// A portion is one thread's share of a token's logits, which it takes a tile at a time.
//
// Sums pass over the target, and gradients treat it as any other class. The portion that holds it
// (`target` is not kElsewhere) writes its gradient again afterwards.
#pragma once

#include "ops/tokens/strips.cuh"
#include "tiles/cache.cuh"
#include "tiles/edges.cuh"

namespace fo {

constexpr int kElsewhere = -1;

// How many of a lane's packs come before `pack`, or kElsewhere if that is another lane's.
template <class Real>
FO_DEVICE int turn_of(const TokenParams<Real>& p, int64_t pack, int lane) {
  const int turn = share_of(p, pack, lane);
  return int64_t(turn) * p.axis_lanes + lane == pack ? turn : kElsewhere;
}

// Dense rows of one dtype, in 16-byte packs, with a peeled head and tail.
template <class T, bool kUsual>
struct VectorPortion {
  struct Op {
    static constexpr int kInputs = 1;
    static constexpr Filler kFiller = Filler::kMinusInfinity;
  };
  using Real = float;
  using Stored = T;
  using S = Strips<float, kUsual, sizeof(T) == 2>;
  using Token = typename S::Token;
  using State = typename S::State;
  using Map = typename S::Map;
  using P = TokenParams<float>;
  using Tile = VectorTile<Op, T>;
  using Packed = typename Tile::Packed;
  using Cache = TileCache<Op, Tile>;
  static constexpr fo_access kAccess = kUsual ? FO_VECTOR : FO_SCALED;
  static constexpr int kDepth = Tile::kDepth;
  static constexpr int kWidth = Tile::kWidth;
  static constexpr int kHead = -2;  // and -3 for the tail

  RowEdges<Op, T> edges;
  Cursor cursor;
  int target = kElsewhere;  // counted in the logits of this lane's packs

  static FO_DEVICE Seat take_seat(const P& p) { return find_seat<Walk::kRows>(p); }

  static FO_DEVICE T peek(const P&, const Cursor& row, int64_t place) {
    return fo::load<T>(row.at[FO_LOGITS] + place * int64_t(sizeof(T)));
  }

  FO_DEVICE VectorPortion(const P& p, const Cursor& row, int lane)
      : edges(p, row, lane), cursor(find_packs<Walk::kRows, kWidth>(p, row, lane, edges.head)) {}

  FO_DEVICE void find_target(const P& p, int64_t place, int lane) {
    const int64_t in_body = place - edges.head;
    const int64_t body = (p.dims[kAxis].size - edges.head) & -kWidth;
    if (in_body < 0) {
      if (place == lane) target = kHead;
    } else if (in_body >= body) {
      if (in_body - body == lane) target = kHead - 1;
    } else if (const int turn = turn_of(p, uint64_t(in_body) / kWidth, lane); turn != kElsewhere) {
      target = turn * kWidth + (int(in_body) & (kWidth - 1));
    }
  }

  FO_DEVICE void load(const P& p, int first, Tile& tile) const { tile.load(p, cursor, first); }

  static FO_DEVICE void hide(Tile& tile, unsigned logit) {
    constexpr int kEach = kWidth / Packed::kWords;
    const auto fill = same_bits<Array<uint32_t, 4>>(Packed::repeating(filler<T, Op::kFiller>()));
    const uint32_t bits = kEach == 1 ? ~0U : 0xffffU << (logit % kEach * 16);
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      auto words = same_bits<Array<uint32_t, 4>>(tile.items[0][k]);
      FO_UNROLL for (unsigned i = 0; i < 4; ++i) {
        if (logit / kEach == k * 4 + i)
          words.item[i] = (words.item[i] & ~bits) | (fill.item[0] & bits);
      }
      tile.items[0][k] = same_bits<Packed>(words);
    }
  }

  FO_DEVICE void absorb(const P& p, const Token& token, int first, Tile& tile, State& state) const {
    const int dropped = target - first * kWidth;
    if (unsigned(dropped) < kDepth * kWidth) hide(tile, dropped);
    uint32_t present = 0;
    if (p.rules.smooths)
      present = present_bits(min(cursor.packs - first, kDepth) * kWidth, dropped);
    if (S::is_usual(p.rules, token)) {
      const TileBatch<Tile, 1> batch = {tile, 0};
      S::template absorb_usual<kDepth * kWidth>(p.rules, token, state, batch.largest(), present,
                                                [&](int i) { return batch.get(0, i); });
      return;
    }
    for_each_rolled(tile.items[0], [&](int k, const Packed& pack) {
      float logits[kWidth];
      FO_UNROLL for (int v = 0; v < kWidth; ++v) logits[v] = pack[v];
      S::absorb(p.rules, token, state, logits, present >> k * kWidth, [](int) { return 1.0F; });
    });
  }

  FO_DEVICE void absorb_edges(const P& p, const Token& token, int lane, State& state) const {
    if (p.peel == 0) return;
    float logits[] = {-INFINITY, -INFINITY};
    uint32_t present = 0;
    edges.for_each(p, whole_row(token), lane, [&](int edge, int64_t) {
      if (target == kHead - edge) return;
      logits[edge] = widen(edges.items[0][edge]);
      present |= 1 << edge;
    });
    if (present != 0) S::absorb(p.rules, token, state, logits, present, [](int) { return 1.0F; });
  }

  // Both return what they add to the scale's gradient.
  FO_DEVICE float write(const P& p, const Token& token, const Map& map, int first,
                        Tile& tile) const {
    float scale_gradient = 0;
    if (!token.counted) {
      Tile::write_packs(p, cursor, first, [](int) { return Packed::repeating(T(0)); });
    } else if (S::is_usual(p.rules, token)) {
      S::differentiate_usual(p.rules, token, map, [&](auto gradient_of) {
        tile.write(p, cursor, first, [&](int k, int v) { return gradient_of(tile.get(0, k, v)); });
      });
    } else {
      for_each_rolled(tile.items[0], [&](int k, const Packed& pack) {
        if (first + k >= cursor.packs) return;
        float values[kWidth];
        FO_UNROLL for (int v = 0; v < kWidth; ++v) values[v] = pack[v];
        scale_gradient += S::differentiate(p.rules, token, map, values, [](int) { return 1.0F; });
        if (!p.rules.has[FO_GRADIENT]) return;
        store(pack_address(p, cursor, FO_GRADIENT, first + k),
              Packed::rounding([&](int v) { return values[v]; }));
      });
    }
    return scale_gradient;
  }

  FO_DEVICE float write_edges(const P& p, const Token& token, const Map& map, const Cursor& row,
                              int lane) const {
    if (p.peel == 0 || lane >= p.peel) return 0;
    float values[] = {widen(edges.items[0][0]), widen(edges.items[0][1])};
    const float scale_gradient =
        S::differentiate(p.rules, token, map, values, [](int) { return 1.0F; });
    edges.for_each(p, row, lane, [&](int edge, int64_t offset) {
      if (!p.rules.has[FO_GRADIENT]) return;
      store(row.at[FO_GRADIENT] + offset, round_to<T>(token.counted ? values[edge] : 0));
    });
    return scale_gradient;
  }

 private:
  // All that RowEdges asks of a row is whether it exists.
  static FO_DEVICE Cursor whole_row(const Token& token) { return {{}, 0, token.counted}; }
};

// Any dtype and strides, a logit at a time, with neighbouring threads on neighbouring addresses.
template <class Real_, bool kUsual = false>
struct SinglePortion {
  using Real = Real_;
  using Stored = Real;
  using S = Strips<Real, kUsual>;
  using State = typename S::State;
  using Map = typename S::Map;
  using P = TokenParams<Real>;
  using Token = typename S::Token;
  static constexpr bool kWide = sizeof(Real) == sizeof(double);
  static constexpr fo_access kAccess = kWide ? FO_WIDE : kUsual ? FO_SCALAR : FO_GENERAL;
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
  int target = kElsewhere;

  static FO_DEVICE Seat take_seat(const P& p) {
    return p.across ? find_seat<Walk::kColumns>(p) : find_seat<Walk::kRows>(p);
  }

  static FO_DEVICE Real peek(const P& p, const Cursor& row, int64_t place) {
    return S::fo_logit_at(&p.rules, row.at, place);
  }

  FO_DEVICE SinglePortion(const P& p, const Cursor& row, int lane)
      : cursor(find_packs<Walk::kColumns, 1>(p, row, lane, 0)) {}

  FO_DEVICE void find_target(const P& p, int64_t place, int lane) {
    if (place >= 0) target = turn_of(p, place, lane);
  }

  FO_DEVICE void load(const P& p, int first, Tile& tile) const {
    Real values[kDepth][1];
    read(p, FO_LOGITS, first, values);
    memcpy(&tile, values, sizeof tile);
  }

  FO_DEVICE void absorb(const P& p, const Token& token, int first, Tile& tile, State& state) const {
    const uint32_t in_tile = present_bits(min(cursor.packs - first, kDepth), target - first);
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
                                         present, logit_at);
      });
      return;
    }
    for_each_weighted(p, first, tile, [&](int k, Strip& strip, auto weight_at) {
      const uint32_t present = prepare(k, strip);
      S::absorb(p.rules, token, state, strip.values, present, weight_at);
    });
  }

  FO_DEVICE Real write(const P& p, const Token& token, const Map& map, int first,
                       Tile& tile) const {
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
    write_values(p.operand[FO_GRADIENT], pack_address(p, cursor, FO_GRADIENT, first),
                 present_bits(cursor.packs - first), values);
    return scale_gradient;
  }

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

// Tells the portion where its token's target is. Returns the target's logit if it is `wanted`.
template <class Portion, class Token>
FO_DEVICE typename Portion::Stored meet_target(const typename Portion::P& p, const Cursor& row,
                                               const Token& token, int rank, Portion& portion,
                                               bool wanted) {
  const int64_t place = token.counted ? Portion::S::fo_place_of(&p.rules, token.target) : -1;
  portion.find_target(p, place, rank);
  if (place < 0 || !(wanted || portion.target != kElsewhere)) return {};
  return Portion::peek(p, row, place);
}

template <class Portion>
constexpr Portion* kKind = nullptr;

// Calls start(a null pointer to the portion that the plan names, the kernel's arguments).
template <class Start>
bool with_portion(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                  Start start) {
  if (job.operands.wide)
    return start(kKind<SinglePortion<double>>, make_token_params<double>(job, plan, where));
  const auto p = make_token_params<float>(job, plan, where);
  const auto vectors = [&](auto type) {
    using T = decltype(type);
    if (plan.access == FO_VECTOR) return start(kKind<VectorPortion<T, true>>, p);
    return start(kKind<VectorPortion<T, false>>, p);
  };
  const fo_dtype dtype = job.operands.dtype[FO_LOGITS];
  if (plan.access == FO_GENERAL) return start(kKind<SinglePortion<float>>, p);
  if (plan.access == FO_SCALAR) return start(kKind<SinglePortion<float, true>>, p);
  return dtype == FO_F16    ? vectors(Half())
         : dtype == FO_BF16 ? vectors(BFloat())
                            : vectors(float());
}

}  // namespace fo
