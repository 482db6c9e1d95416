// A portion of dense rows, in 16-byte packs, with a peeled head and tail.
#pragma once

#include "ops/tokens/portion.cuh"
#include "tiles/edges.cuh"

namespace fo {

// The gradient is of type Out.
template <class T, class S_, class Out = T>
struct VectorPortion {
  struct Op {
    static constexpr int kInputs = 1;
    static constexpr Filler kFiller = Filler::kMinusInfinity;
  };
  using Real = float;
  using Stored = T;
  using S = S_;
  using Token = typename S::Token;
  using State = typename S::State;
  using Map = typename S::Map;
  using P = TokenParams<float>;
  using Tile = VectorTile<Op, T>;
  using Packed = typename Tile::Packed;
  using Cache = TileCache<Op, Tile>;
  static constexpr fo_access kAccess = S::kIsUsual ? FO_VECTOR : FO_SCALED;
  static constexpr bool kMasks = false;
  static constexpr int kDepth = Tile::kDepth;
  static constexpr int kWidth = Tile::kWidth;
  static constexpr int kHead = -2;  // and -3 for the tail
  using Written = Pack<Out, kWidth>;

  RowEdges<Op, T> edges;
  Cursor cursor;
  int own_lane;
  uint32_t kept_edges = 3;
  int target = kElsewhere;  // counted in the logits of this lane's packs

  static FO_DEVICE Seat take_seat(const P& p) { return find_seat<Walk::kRows>(p); }

  static FO_DEVICE T peek(const P&, const Cursor& row, int64_t place) {
    return fo::load<T>(row.at[FO_LOGITS] + place * int64_t(sizeof(T)));
  }

  FO_DEVICE VectorPortion(const P& p, const Cursor& row, int lane)
      : edges(p, row, lane),
        cursor(find_packs<Walk::kRows, kWidth>(p, row, lane, edges.head)),
        own_lane(lane) {}

  FO_DEVICE void find_target(const P& p, int64_t place, int lane) {
    const int64_t in_body = place - edges.head;
    const int64_t body = body_of<kWidth>(p, edges.head);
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

  FO_DEVICE void hide_masked_edges(const P& p, const Cursor& row) {
    if (p.peel == 0) return;
    edges.for_each(p, row, own_lane, [&](int edge, int64_t offset) {
      if (!S::fo_is_masked(&p.rules, row.at, uint64_t(offset) / sizeof(T))) return;
      edges.items[0][edge] = filler<T, Op::kFiller>();
      kept_edges &= ~(1U << edge);
    });
  }

  // Returns the logits that stay.
  FO_DEVICE uint32_t hide_masked(const P& p, int first, Tile& tile) const {
    ScaledTile<Op, T> mask;
    mask.load_flags(p, cursor, FO_CLASS_MASK, first);
    uint32_t kept = 0;
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      FO_UNROLL for (int i = 0; i < kWidth / 4; ++i) {
        kept |= gather_flags(mask.flags[k].item[i]) << (k * kWidth + i * 4);
      }
      tile.items[0][k] =
          mask.masked(tile.items[0][k], k, Packed::repeating(filler<T, Op::kFiller>()));
    }
    return kept;
  }

  template <class Kept = AllKept>
  FO_DEVICE void absorb(const P& p, const Token& token, int first, Tile& tile, State& state,
                        Kept kept = {}) const {
    const int dropped = target - first * kWidth;
    if (unsigned(dropped) < kDepth * kWidth) hide(tile, dropped);
    uint32_t present = 0;
    if (S::kDescribes || p.rules.smooths)
      present = kept.among(present_bits(min(cursor.packs - first, kDepth) * kWidth, dropped));
    const auto place_at = [&](unsigned i) {
      return edges.head + (int64_t(first + int(i / kWidth)) * p.axis_lanes + own_lane) * kWidth +
             i % kWidth;
    };
    if (S::is_usual(p.rules, token)) {
      const TileBatch<Tile, 1> batch = {tile, 0};
      S::template absorb_usual<kDepth * kWidth>(
          p.rules, token, state, batch.largest(), present, [&](int i) { return batch.get(0, i); },
          place_at);
      return;
    }
    if constexpr (S::kHasRoughCap) {
      if (S::is_only_capped(p.rules, token)) {
        S::absorb_capped(p.rules, token, state, TileBatch<Tile, 1>{tile, 0});
        return;
      }
    }
    for_each_rolled(tile.items[0], [&](int k, const Packed& pack) {
      float logits[kWidth];
      FO_UNROLL for (int v = 0; v < kWidth; ++v) logits[v] = pack[v];
      S::absorb(
          p.rules, token, state, logits, present >> k * kWidth, [](int) { return 1.0F; },
          [&](int v) { return place_at(k * kWidth + v); });
    });
  }

  FO_DEVICE void absorb_edges(const P& p, const Token& token, int lane, State& state) const {
    if (p.peel == 0) return;
    float logits[] = {-INFINITY, -INFINITY};
    uint32_t present = 0;
    edges.for_each(p, whole_row(token), lane, [&](int edge, int64_t) {
      if (target == kHead - edge || !has_bit(kept_edges, edge)) return;
      logits[edge] = widen(edges.items[0][edge]);
      present |= 1 << edge;
    });
    const auto place_at = [&](int edge) {
      return edge == 0 ? lane : edges.head + body_of<kWidth>(p, edges.head) + lane;
    };
    if (present != 0)
      S::absorb(
          p.rules, token, state, logits, present, [](int) { return 1.0F; }, place_at);
  }

  // Both return what they add to the scale's gradient.
  template <class Kept = AllKept>
  FO_DEVICE float write(const P& p, const Token& token, const Map& map, int first, Tile& tile,
                        Kept kept = {}) const {
    float scale_gradient = 0;
    if (!token.counted) {
      if (S::sums_gradient(p.rules) && !p.rules.has[FO_GRADIENT]) return 0;
      Tile::write_packs(p, cursor, first, [](int) { return Written::repeating(Out(0)); });
    } else if (S::is_usual(p.rules, token)) {
      S::differentiate_usual(p.rules, token, map, [&](auto gradient_of) {
        Tile::write_packs(p, cursor, first, [&](int k) {
          return Written::rounding(
              [&](int v) { return kept.or_zero(k * kWidth + v, gradient_of(tile.get(0, k, v))); });
        });
      });
    } else {
      for_each_rolled(tile.items[0], [&](int k, const Packed& pack) {
        if (first + k >= cursor.packs) return;
        float values[kWidth];
        FO_UNROLL for (int v = 0; v < kWidth; ++v) values[v] = pack[v];
        scale_gradient += S::differentiate(p.rules, token, map, values, [](int) { return 1.0F; });
        if (!p.rules.has[FO_GRADIENT]) return;
        store(pack_address(p, cursor, FO_GRADIENT, first + k),
              Written::rounding([&](int v) { return kept.or_zero(k * kWidth + v, values[v]); }));
      });
    }
    return scale_gradient;
  }

  FO_DEVICE float write_edges(const P& p, const Token& token, const Map& map, const Cursor& row,
                              int lane) const {
    if (p.peel == 0 || lane >= p.peel + p.reserve) return 0;
    float values[] = {widen(edges.items[0][0]), widen(edges.items[0][1])};
    const float scale_gradient =
        S::differentiate(p.rules, token, map, values, [](int) { return 1.0F; });
    edges.for_each(p, row, lane, [&](int edge, int64_t offset) {
      if (!p.rules.has[FO_GRADIENT]) return;
      store(row.at[FO_GRADIENT] + offset / int(sizeof(T) / sizeof(Out)),
            round_to<Out>(token.counted && has_bit(kept_edges, edge) ? values[edge] : 0));
    });
    return scale_gradient;
  }

 private:
  // All that RowEdges asks of a row is whether it exists.
  static FO_DEVICE Cursor whole_row(const Token& token) { return {{}, 0, token.counted}; }
};

}  // namespace fo
