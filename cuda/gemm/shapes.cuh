// What a product's main loop and its epilogue agree on.
//
// An epilogue is a struct with tiling(), which the device works out; start(place, sums), which
// gives a piece's sums their first values if starts_sums(); and finish(place, sums, writer, what
// start returned). Whole warps call both.
#pragma once

#include "device/packs.cuh"

extern "C" {
#include "core/head/tiles.h"
#include "core/linear_matrix.h"
}

namespace fo {

// A block's half of a tile is 128 rows of kWidth: two pieces of 64 rows. Its two warpgroups take
// one piece each, or with kTurns both pieces of every other tile, so that one's epilogue runs
// behind the other's products. An operand is flipped if its rows in memory run along the depth.
template <int kWidth_, bool kTurns_, bool kLeftFlipped_, bool kRightFlipped_>
struct ProductShape {
  static constexpr int kWidth = kWidth_;
  static constexpr bool kTurns = kTurns_, kLeftFlipped = kLeftFlipped_,
                        kRightFlipped = kRightFlipped_;
  // E is the one matrix in slabs: the first product's result, and the left operand of the others.
  static constexpr bool kReadsSlabs = kRightFlipped_;
};

struct NothingHeld {};

constexpr int kPieceRows = 64;
constexpr int kWarpRows = 16;

// Of a warp's 16 rows, a thread holds two, 8 apart, and of every 8 columns two neighbours.
struct Place {
  int warp_row, first_column;
  int column_tile, split;

  FO_DEVICE int row(int half) const { return warp_row + 8 * half + threadIdx.x % FO_WARP / 4; }
  FO_DEVICE int column(int sum) const {
    return first_column + threadIdx.x % 4 * 2 + offset_of(sum);
  }
  static FO_DEVICE constexpr int offset_of(int sum) { return sum / 4 * 8 + sum % 2; }
  static FO_DEVICE constexpr int half_of(int sum) { return sum / 2 % 2; }
  static FO_DEVICE constexpr int sum_at(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }
};

// `piece` counts the four of a tile.
template <class Shape>
FO_DEVICE Place place_of(const fo_tile& tile, int piece) {
  return {tile.band * FO_BAND + piece * kPieceRows + int(threadIdx.x / FO_WARP % 4) * kWarpRows,
          tile.column * Shape::kWidth, tile.column, tile.split};
}

// Their rows are dense, and start on multiples of 16 bytes. The result may have no data.
struct Matrices {
  fo_matrix left, right, result;
  int slab_rows;
};

struct Workers {
  int count;  // pairs of blocks
  // See hopper/pace.cuh. A lead of 0 lets each go at its own pace.
  int32_t* progress;
  int most_lead;
};

}  // namespace fo
