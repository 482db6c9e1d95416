// Where a thread's share of each operand starts, and how much of it there is.
#pragma once

#include "device/packs.cuh"
#include "device/params.cuh"

namespace fo {

enum class Walk { kRows, kColumns };

// The compiler drops the pointers that a kernel never reads.
struct Cursor {
  char* at[FO_MAX_OPERANDS];
  int packs;
  int width;  // elements present: in each pack (columns), or in the last one (rows)

  template <int kOperands>
  FO_DEVICE void step(const Dim<kOperands>& dim, int64_t count) {
    FO_UNROLL for (int i = 0; i < kOperands; ++i) at[i] += count * dim.stride[i];
  }

  FO_DEVICE void settle() { FO_UNROLL for (char*& pointer : at) pointer = settled(pointer); }

  // Moves to the element that `index` numbers within dims [first, end).
  template <int kOperands>
  FO_DEVICE void seek(const Dim<kOperands>* dims, int first, int end, uint64_t index) {
    FO_NO_UNROLL for (int d = first; d < end; ++d) {
      const uint64_t outer = d + 1 < end ? index / uint64_t(dims[d].size) : 0;
      step(dims[d], int64_t(index - outer * dims[d].size));
      index = outer;
    }
  }
};

template <class Real, int kOperands>
FO_DEVICE Cursor origin(const Params<Real, kOperands>& p) {
  Cursor cursor = {};
  FO_UNROLL for (int i = 0; i < kOperands; ++i) cursor.at[i] = p.operand[i].data;
  return cursor;
}

// The start of a unit's first slice. `width` counts its slices, 0 for a unit past the end.
template <Walk kWalk, int kWidth, class P>
FO_DEVICE Cursor find_unit(const P& p, int64_t unit) {
  Cursor cursor = origin(p);
  const bool exists = unit < p.units;
  int64_t place = unit;
  if (p.kept_end > kLine + 1) {
    const uint64_t line = uint64_t(unit) / uint64_t(p.units_per_line);
    place -= int64_t(line) * p.units_per_line;
    cursor.seek(p.dims, kLine + 1, p.kept_end, line);
  }
  cursor.width = exists;
  if constexpr (kWalk == Walk::kColumns && kWidth > 1) {
    place += (place & p.spacing_mask) * (kWidth - 1);
    const int64_t left = exists ? p.dims[kLine].size - place : 0;
    cursor.width = exists ? kWidth : 0;
    if constexpr (kWidth == FO_SCALAR_WIDTH) {  // wider packs are whole by plan
      if (left <= (kWidth - 1) * p.spacing) {
        cursor.width = (left > 0) + (left > p.spacing) + (left > 2 * p.spacing);
      }
    }
  }
  cursor.step(p.dims[kLine], place);
  cursor.settle();
  return cursor;
}

// How many of `count` items fall to `lane`, when the axis lanes take them in turn.
template <class P>
FO_DEVICE int share_of(const P& p, int64_t count, int lane) {
  const uint64_t padded = count + (p.axis_lanes - 1 - lane);
  return int(kIsSimple<P> || p.axis_lane_bits >= 0 ? padded >> p.axis_lane_bits
                                                   : padded / uint32_t(p.axis_lanes));
}

// The elements of a row that are taken in whole packs, after `head` single ones.
template <int kWidth, class P>
FO_DEVICE int64_t body_of(const P& p, int head) {
  return max(p.dims[kAxis].size - head - p.reserve, int64_t(0)) & -kWidth;
}

// Moves a unit's cursor to a lane's first pack. Rows skip `head` elements first.
template <Walk kWalk, int kWidth, class P>
FO_DEVICE Cursor find_packs(const P& p, Cursor cursor, int lane, int head) {
  const auto& axis = p.dims[kAxis];
  const int64_t length = cursor.width > 0 ? axis.size - head : 0;
  if constexpr (kWalk == Walk::kColumns) {
    cursor.packs = share_of(p, length, lane);
    cursor.step(axis, lane);
  } else {
    // A lone lane's elements are neighbours, but its row may still end within a pack.
    const bool whole_packs = kIsSimple<P> || (p.spacing == 1 && (p.axis_lanes > 1 || p.peel > 0));
    const uint64_t body = cursor.width > 0 ? body_of<kWidth>(p, head) : 0;
    const int count = share_of(p, whole_packs ? body / kWidth : length, lane);
    cursor.packs = whole_packs ? count : int(unsigned(count + kWidth - 1) / kWidth);
    cursor.width = whole_packs ? kWidth : count - (cursor.packs - 1) * kWidth;
    cursor.step(axis, head + int64_t(lane) * (whole_packs ? kWidth : 1));
  }
  cursor.settle();
  return cursor;
}

}  // namespace fo
