// A portion is one thread's share of a token's logits, which it takes a tile at a time.
//
// Sums pass over the target, and gradients treat it as any other class. The portion that holds it
// (`target` is not kElsewhere) writes its gradient again afterwards.
#pragma once

#include "ops/tokens/strips.cuh"
#include "tiles/cache.cuh"

namespace fo {

constexpr int kElsewhere = -1;

// How many of a lane's packs come before `pack`, or kElsewhere if that is another lane's.
template <class Real>
FO_DEVICE int turn_of(const TokenParams<Real>& p, int64_t pack, int lane) {
  const int turn = share_of(p, pack, lane);
  return int64_t(turn) * p.axis_lanes + lane == pack ? turn : kElsewhere;
}

// Which of a tile's logits a mask keeps. Without one, all of this compiles to nothing.
struct AllKept {
  FO_DEVICE uint32_t among(uint32_t present) const { return present; }

  template <class Real>
  FO_DEVICE Real or_zero(int, Real gradient) const {
    return gradient;
  }
};

struct KeptBits {
  uint32_t bits;

  FO_DEVICE uint32_t among(uint32_t present) const { return present & bits; }

  template <class Real>
  FO_DEVICE Real or_zero(int logit, Real gradient) const {
    return has_bit(bits, logit) ? gradient : 0;
  }
};

// A portion that makes the masked-out logits -inf as it loads them.
template <class Base>
struct Masked : Base {
  using P = typename Base::P;
  using Token = typename Base::Token;
  static constexpr bool kMasks = true;
  struct Tile : Base::Tile {
    KeptBits kept;
  };

  FO_DEVICE Masked(const P& p, const Cursor& row, int lane) : Base(p, row, lane) {
    Base::hide_masked_edges(p, row);
  }

  FO_DEVICE void load(const P& p, int first, Tile& tile) const {
    Base::load(p, first, tile);
    tile.kept = {Base::hide_masked(p, first, tile)};
  }

  FO_DEVICE void absorb(const P& p, const Token& token, int first, Tile& tile,
                        typename Base::State& state) const {
    Base::absorb(p, token, first, tile, state, tile.kept);
  }

  FO_DEVICE auto write(const P& p, const Token& token, const typename Base::Map& map, int first,
                       Tile& tile) const {
    return Base::write(p, token, map, first, tile, tile.kept);
  }
};

}  // namespace fo
