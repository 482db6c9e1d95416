// Shared memory that holds tiles between a kernel's two passes.
// A thread reads only what it wrote itself, so no barrier is needed.
#pragma once

#include "tiles/tiles.cuh"

namespace fo {

// For tiles that are read again instead.
struct NoCache {
  static constexpr bool kHolds = false, kFetches = false;

  template <class P>
  FO_DEVICE explicit NoCache(const P&) {}
};

template <class Op, class Tile>
class TileCache {
  using Word = Array<uint32_t, FO_VECTOR_BYTES / 4>;
  static constexpr int kWords = sizeof(Tile::items) / sizeof(Word);

  char* own_;

  FO_DEVICE char* address(int tile, int word) const {
    return own_ + unsigned(tile * kWords + word) * (blockDim.x * unsigned(sizeof(Word)));
  }

 public:
  static constexpr bool kHolds = true;
  // Tiles that need no arithmetic on their way in are all fetched at once, past the registers.
  static constexpr bool kFetches = FO_MOVES_VECTORS(Tile::kAccess);

  template <class P>
  FO_DEVICE explicit TileCache(const P& p)
      : own_(shared_memory() + p.scratch_bytes + threadIdx.x * sizeof(Word)) {}

  // The first `count` tiles, which must be whole.
  template <class P>
  FO_DEVICE void start_fetch(const P& p, const Cursor& cursor, int count) const {
    FO_NO_UNROLL for (int tile = 0; tile < count; ++tile) {
      FO_UNROLL for (int word = 0; word < kWords; ++word) {
        const int pack = tile * Tile::kDepth + word % Tile::kDepth;
        start_copy(address(tile, word),
                   pack_address(p, cursor, operand_of(word / Tile::kDepth), pack));
      }
    }
  }

  FO_DEVICE void save(int index, const Tile& tile) const {
    Word words[kWords];
    memcpy(words, tile.items, sizeof words);
    FO_UNROLL for (int word = 0; word < kWords; ++word) store(address(index, word), words[word]);
  }

  FO_DEVICE void restore(int index, Tile& tile) const {
    Word words[kWords];
    FO_UNROLL for (int word = 0; word < kWords; ++word) words[word] =
        load<Word>(address(index, word));
    memcpy(tile.items, words, sizeof words);
  }
};

}  // namespace fo
