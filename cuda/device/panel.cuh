// A block's panel, and a thread's rows of it: see plan/paneling.h.
#pragma once

#include "device/cursor.cuh"
#include "device/runs.cuh"

namespace fo {

template <class Base>
struct Paneled : Base {
  fo_paneling paneling;
  char* merged = nullptr;  // where a launch that only merges leaves its totals
};

// A block's panel, and which of that panel's blocks it is.
struct PanelPlace {
  unsigned index = blockIdx.x, split = 0;

  template <class P>
  FO_DEVICE explicit PanelPlace(const P& p) {
    if (p.splits == 1) return;
    const unsigned abreast = p.paneling.abreast;
    const unsigned turn = abreast > 1 ? blockIdx.x / abreast : blockIdx.x;
    const unsigned group = turn / p.splits;
    split = turn - group * p.splits;
    index -= (turn - group) * abreast;
  }
};

template <class T, int kInputs>
struct Panel : PanelPlace {
  static constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  static constexpr int kDepth = FO_PANEL_DEPTH(kInputs);
  using Packed = Pack<T, kWidth>;

  int64_t first_row;
  int rows;     // of the block
  int columns;  // that the panel owns
  int reach;    // from its first column to the line's end, or further than it looks
  bool starts_line;
  int lane, column;  // of this thread's first element, which may lie before the panel
  int count;         // its rows
  int slot;          // where the first is in shared memory

  template <class P>
  FO_DEVICE explicit Panel(const P& p) : PanelPlace(p) {
    const fo_paneling& plan = p.paneling;
    line_ = p.kept_end > kLine + 1 ? index / unsigned(p.units_per_line) : 0;
    first_column_ = int64_t(index - line_ * unsigned(p.units_per_line)) * plan.columns;
    starts_line = first_column_ == 0;
    reach = int(min(p.dims[kLine].size - first_column_, int64_t(plan.columns + 2 * kWidth)));
    columns = min(reach, plan.columns);
    first_row = split * plan.rows;
    rows = int(min(plan.rows, p.dims[kAxis].size - first_row));
    lane = quotient(threadIdx.x, plan.packs);
    const int pack = threadIdx.x - lane * plan.packs.count;
    const Cursor row = own_row(p);
    column = pack * kWidth - phase(row.at[FO_INPUT]);
    FO_UNROLL for (int input = 0; input < kInputs; ++input) {
      from_[input] = settled(row.at[input ? FO_SECOND_INPUT : FO_INPUT] + column * int(sizeof(T)));
    }
    const bool works = lane < plan.lanes && column < needed(p);
    count = works ? quotient(rows - lane + plan.lanes - 1, plan.by_lanes) : 0;
    FO_UNROLL for (int input = 0; input < kInputs; ++input) {
      const int64_t span = (count - 1) * p.operand[input ? FO_SECOND_INPUT : FO_INPUT].pack_step;
      nears_end_ |= from_[input] + max(span, int64_t(0)) + FO_VECTOR_BYTES > plan.ends[input];
    }
    // Rows that are a vector's width apart get other banks, for a gather along the axis.
    slot =
        plan.slots_offset + (threadIdx.x + (plan.transposes ? lane / kWidth : 0)) * FO_VECTOR_BYTES;
  }

  static FO_DEVICE int phase(const char* element) {
    return int(reinterpret_cast<uintptr_t>(element) / sizeof(T) % kWidth);
  }

  // The columns that it has states and maps for.
  template <class P>
  FO_DEVICE int needed(const P& p) const {
    return min(reach, p.paneling.columns + p.paneling.halo);
  }

  // Whether this thread's vectors are the panel's to write.
  FO_DEVICE bool writes() const { return column < columns && (column >= 0 || starts_line); }

  // The start of one of its slices.
  template <class P>
  FO_DEVICE Cursor slice(const P& p, int which) const {
    Cursor at = origin(p);
    at.step(p.dims[kLine], first_column_ + which);
    if (p.kept_end == kLine + 2) {
      at.step(p.dims[kLine + 1], line_);
    } else if (p.kept_end > kLine + 2) {
      at.seek(p.dims, kLine + 1, p.kept_end, line_);
    }
    at.width = 1;
    return at;
  }

  // The panel's first column, in this thread's first row.
  template <class P>
  FO_DEVICE Cursor own_row(const P& p) const {
    Cursor at = slice(p, 0);
    at.step(p.dims[kAxis], first_row + lane);
    at.settle();
    return at;
  }

  // Starts to copy the thread's rows from `first` into its slots, as many as exist up to `most`.
  template <class P>
  FO_DEVICE void fetch(const P& p, int first, int most) const {
    const int slot_bytes = p.paneling.slot_bytes;
    const uint32_t memory = copy_target(0);
    const int64_t steps[] = {p.operand[FO_INPUT].pack_step, p.operand[FO_SECOND_INPUT].pack_step};
    const char* from[kInputs];
    FO_UNROLL for (int input = 0; input < kInputs; ++input) from[input] =
        from_[input] + first * steps[input];
    uint32_t to = memory + slot;
    const auto copy_row = [&](auto copy) {
      FO_UNROLL for (int input = 0; input < kInputs; ++input) {
        copy(input);
        to += slot_bytes, from[input] += steps[input];
      }
    };
    int left = min(count - first, most);
    FO_NO_UNROLL for (; left >= kDepth && !nears_end_; left -= kDepth) {
      FO_UNROLL for (int k = 0; k < kDepth; ++k)
          copy_row([&](int input) { start_copy_to(to, from[input]); });
      end_copy_group();
    }
    FO_NO_UNROLL for (; left > 0; --left) {
      copy_row([&](int input) {
        fetch_vector(memory, to - memory, from[input], p.paneling.ends[input]);
      });
    }
    end_copy_group();
  }

  template <class P>
  FO_DEVICE char* held(const P& p, int row, int input = 0) const {
    return shared_memory() + slot + (row * kInputs + input) * p.paneling.slot_bytes;
  }

  // Calls take(depth, first row, its slot, release) for tiles that cover the thread's rows. Each
  // must call release() once it has read its slots. The first `slots` rows have been fetched.
  template <int kDeepest, class P, class Take>
  FO_DEVICE void sweep(const P& p, Take take) const {
    const bool holds = p.paneling.holds;
    const auto step = [&](auto depth, int first) {
      constexpr int kRows = decltype(depth)::value;
      wait_for_rows(holds && !nears_end_ ? unsigned(count) / kDepth - unsigned(first) / kDepth : 0);
      take(depth, first, holds ? first : first % kDepth, [&] {
        if (!holds && (first + kRows) % kDepth == 0) fetch(p, first + kRows, kDepth);
      });
      return first + kRows;
    };
    int first = 0;
    FO_NO_UNROLL while (count - first >= kDeepest) {
      first = step(std::integral_constant<int, kDeepest>(), first);
    }
    if constexpr (kDeepest > 4) {
      if (count - first >= 4) first = step(std::integral_constant<int, 4>(), first);
    }
    if constexpr (kDeepest > 2) {
      if (count - first >= 2) first = step(std::integral_constant<int, 2>(), first);
    }
    if (first < count) step(std::integral_constant<int, 1>(), first);
  }

  // Stores a vector of results, or at either end of the line the part that is in it.
  FO_DEVICE void write(char* to, const Packed& results) const {
    if (column >= 0 && column + kWidth <= reach) return store(to, results);
    const auto items = same_bits<Array<T, kWidth>>(results);
    FO_UNROLL for (int v = 0; v < kWidth; ++v) {
      if (unsigned(column + v) < unsigned(reach)) store(to + v * sizeof(T), items.item[v]);
    }
  }

 private:
  // So that a held panel's first rows are summed while its last are on their way.
  static FO_DEVICE void wait_for_rows(int later_groups) {
    if (later_groups == 0) return wait_for_own_copies();
    if (later_groups == 1) return wait_for_copy_groups_but<1>();
    later_groups == 2 ? wait_for_copy_groups_but<2>() : wait_for_copy_groups_but<3>();
  }

  bool nears_end_ = false;  // one of its vectors reaches past an input's end
  unsigned line_;
  int64_t first_column_;
  const char* from_[kInputs];
};

}  // namespace fo
