// The loops of a kernel that sums a thread's tiles and then maps them, with as few reads as it can.
// The second pass runs backwards: its first tile is still in registers, and the tiles that shared
// memory could not hold are the likeliest to be in L2.
#pragma once

#include "tiles/cache.cuh"

namespace fo {

// The callbacks all take (a tile's first pack, the tile).
template <class Cache, int kDepth>
class TwoPasses {
 public:
  template <class P>
  FO_DEVICE TwoPasses(const P& p, const Cursor& cursor)
      : last_(unsigned(max(cursor.packs - 1, 0)) / kDepth),
        cached_(Cache::kHolds ? min(p.cached_tiles, last_) : 0),
        cache_(p) {
    if constexpr (Cache::kFetches) cache_.start_fetch(p, cursor, cached_);
  }

  // Of the tile that `sum` takes first.
  FO_DEVICE int first_pack() const { return first() * kDepth; }

  // With kLoaded, `tile` already holds that one. A launch that `resumes` wants only the last tile.
  template <bool kLoaded, class P, class Tile, class Load, class Absorb>
  FO_DEVICE void sum(const P& p, const Cursor& cursor, bool resumes, Tile& tile, Load load,
                     Absorb absorb) const {
    FO_NO_UNROLL for (int index = resumes ? last_ : first();;) {
      if constexpr (!kLoaded) load(index * kDepth, tile);
      absorb(index * kDepth, tile);
      if (index == last_) break;
      if constexpr (Cache::kHolds && !Cache::kFetches) {
        if (index < cached_) cache_.save(index, tile);
      }
      ++index;
      if constexpr (kLoaded) load(index * kDepth, tile);
    }
    if constexpr (Cache::kFetches) {
      tile.forget_widened();
      wait_for_own_copies();
      FO_NO_UNROLL for (int index = 0; index < cached_; ++index) {
        Tile fetched;
        restore(p, cursor, index, fetched);
        absorb(index * kDepth, fetched);
      }
    }
  }

  // `tile` is as `sum` left it.
  template <class P, class Tile, class Load, class Write>
  FO_DEVICE void map(const P& p, const Cursor& cursor, Tile& tile, Load load, Write write) const {
    FO_NO_UNROLL for (int index = last_;;) {
      write(index * kDepth, tile);
      if (--index < 0) break;
      if (Cache::kHolds && index < cached_) {
        restore(p, cursor, index, tile);
      } else {
        load(index * kDepth, tile);
      }
    }
  }

 private:
  int last_, cached_;
  Cache cache_;

  FO_DEVICE int first() const { return Cache::kFetches ? cached_ : 0; }

  template <class P, class Tile>
  FO_DEVICE void restore(const P& p, const Cursor& cursor, int index, Tile& tile) const {
    if constexpr (Cache::kHolds) {
      cache_.restore(index, tile);
      tile.refresh(p, cursor, index * kDepth);
    }
  }
};

}  // namespace fo
