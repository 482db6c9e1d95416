// A block's box, in global and in shared memory, and each thread's place in it: see
// plan/staged/staging.h.
#pragma once

#include "device/cursor.cuh"
#include "device/runs.cuh"

namespace fo {

constexpr int kStagedSlices = FO_STAGED_SLICES;
constexpr int kGroups = FO_BOX_GROUPS;
static_assert(kAxis == FO_BOX_AXIS && kLine == FO_BOX_LINE);

template <class Base>
struct Staged : Base {
  fo_staging staging;
};

// Its dims[kGroups] always exists, and an operand's element_step leads to a thread's next slice.
template <class Base>
Staged<Base> make_staged(const Base& base, const fo_plan& plan) {
  Staged<Base> p = {base, plan.staging};
  if (p.kept_end == kGroups) {
    for (int d = p.dims_end++; d > kGroups; --d) p.dims[d] = p.dims[d - 1];
    p.dims[p.kept_end++] = {1, {}};
  }
  for (size_t i = 0; i < sizeof p.operand / sizeof(Operand); ++i) {
    p.operand[i].element_step = p.staging.spacing * p.dims[p.staging.spaced_dim].stride[i];
    p.operand[i].form = FO_STRIDED;
  }
  return p;
}

// A thread's slices in one round.
struct BoxSeat {
  int slot, lane;
  int column, group;  // of the first, in the box
  int width;          // how many of them exist

  // One that does not exist stands for the first, so that no read or write needs a test.
  FO_DEVICE int existing(int slice) const { return slice < width ? slice : 0; }
};

// Calls visit(the first place, a Constant) on a whole slice's strips, each of a length that is
// known.
template <class Visit>
FO_DEVICE void in_strips(int length, Visit visit) {
  int first = 0;
  FO_NO_UNROLL for (; first + 8 <= length; first += 8) visit(first, Constant<8>());
  if (length & 4) visit(first, Constant<4>());
  if (length & 2) visit(length & -4, Constant<2>());
  if (length & 1) visit(length - 1, Constant<1>());
}

template <class P>
class Stage {
 public:
  unsigned unit, split;  // which box of slices this is, and which of the blocks that share it
  unsigned first_chunk, last_chunk;

  FO_DEVICE explicit Stage(const P& p) : p_(p), s_(p.staging) {
    unit = p.splits > 1 ? blockIdx.x / p.splits : blockIdx.x;
    split = blockIdx.x - unit * p.splits;
    first_chunk = split * s_.chunks_a_block;
    last_chunk = min(first_chunk + s_.chunks_a_block, s_.chunks) - 1;
    column_ = unit, group_ = outer_ = 0;
    if (p.dims[kGroups].size > 1) {
      group_ = s_.boxes[kLine] > 1 ? unit / s_.boxes[kLine] : unit;
      column_ = unit - group_ * s_.boxes[kLine];
      if (p.kept_end > kGroups + 1) outer_ = group_ / s_.boxes[kGroups];
      group_ -= outer_ * s_.boxes[kGroups];
    }
    columns_ = extent(kLine, column_), groups_ = extent(kGroups, group_);
  }

  FO_DEVICE BoxSeat place(int round) const {
    const int major = quotient(threadIdx.x, s_.neighbours);
    const int minor = threadIdx.x - major * s_.neighbours.count;
    BoxSeat own;
    own.lane = s_.lanes_are_neighbours ? minor : major;
    own.slot = s_.lanes_are_neighbours ? major : minor;
    const int index = round * s_.slots + own.slot;
    own.group = quotient(index, s_.line_slots);
    own.column = index - own.group * s_.line_slots.count;
    const bool along_line = s_.spaced_dim == kLine;
    const int left = along_line ? columns_ - own.column : groups_ - own.group;
    const bool exists = along_line ? own.group < groups_ : own.group < s_.spacing;
    own.width = 0;
    if (exists && is_seated(own)) {
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) own.width += left > s * s_.spacing;
    }
    return own;
  }

  FO_DEVICE bool is_seated(const BoxSeat& own) const {
    return own.slot < s_.slots && own.lane < s_.lanes.count;
  }

  // The start of a thread's first slice in global memory.
  FO_DEVICE Cursor cursor(const BoxSeat& own) const {
    Cursor at = {};
    FO_UNROLL for (int i = 0; i < int(sizeof p_.operand / sizeof(Operand)); ++i) {
      at.at[i] = slices_start(i) + unsigned(own.column) * p_.dims[kLine].stride[i] +
                 unsigned(own.group) * p_.dims[kGroups].stride[i];
    }
    if (s_.has_more_dims) at.seek(p_.dims, kGroups + 1, p_.kept_end, outer_);
    at.settle();
    at.width = own.width;
    return at;
  }

  // Starts to copy a chunk in. The one before it stays as it is.
  FO_DEVICE void fetch(unsigned index) {
    coming_ = {index, index, 0};
    if (p_.dims_end > p_.kept_end) coming_.along %= s_.boxes[kAxis];
    FO_NO_UNROLL for (int i = 0; i < s_.fetched_count; ++i) {
      const int operand = s_.fetched[i];
      const Runs runs = runs_of(operand, coming_, extent(kAxis, coming_.along), 0);
      coming_.phases |= uint64_t(runs.shared & kInVector) << 4 * operand;
      fetch_runs(s_.region[operand].runs, runs);
    }
  }

  // Makes the fetched chunk the present one.
  FO_DEVICE void await() {
    present_ = coming_;
    wait_for_own_copies();
    sync_block();  // or a thread reads what its neighbours are still copying in
  }

  FO_DEVICE int columns() const { return columns_; }
  FO_DEVICE int groups() const { return groups_; }
  FO_DEVICE unsigned chunk() const { return present_.index; }
  FO_DEVICE int start() const { return present_.along * s_.extent[kAxis]; }
  FO_DEVICE int length() const { return extent(kAxis, present_.along); }

  // Where the present chunk has a thread's first slice.
  FO_DEVICE int start_of(int operand, const BoxSeat& own) const {
    const int phase = int(present_.phases >> 4 * operand) & kInVector;
    return buffer_of(operand, present_) + phase + offset_in_box(operand, own);
  }

  FO_DEVICE int offset_in_box(int operand, const BoxSeat& own) const {
    const fo_region& region = s_.region[operand];
    return own.column * region.step[kLine] + own.group * region.step[kGroups];
  }

  // Where `first`, the cursor of the box's first slice, leads to for another.
  FO_DEVICE char* in_global(const Cursor& first, int operand, const BoxSeat& own) const {
    return first.at[operand] + unsigned(own.column) * p_.dims[kLine].stride[operand] +
           unsigned(own.group) * p_.dims[kGroups].stride[operand];
  }

  // For a plan of whole slices: calls visit(a seat) for each of this thread's.
  template <class Visit>
  FO_DEVICE void for_each_whole_slice(Visit visit) const {
    const unsigned slices = groups_ * s_.columns.count;
    FO_NO_UNROLL for (unsigned index = threadIdx.x; index < slices; index += blockDim.x) {
      BoxSeat own = {};
      own.group = quotient(index, s_.columns);
      own.column = index - own.group * s_.columns.count;
      if (own.column >= columns_) break;  // the line's end, in a box of one group
      visit(own);
    }
  }

  // Of the output's piece that starts at `from` in the present chunk.
  FO_DEVICE Runs piece(int from) const {
    return runs_of(FO_OUTPUT, present_, min(s_.piece, length() - from),
                   from * p_.dims[kAxis].stride[FO_OUTPUT]);
  }

 private:
  struct Chunk {
    unsigned index, along;  // among all, and within its segment
    uint64_t phases;        // four bits for each operand: its address modulo 16
  };

  const P& p_;
  const fo_staging& s_;
  unsigned column_, group_, outer_;  // counted in boxes
  int columns_, groups_;
  Chunk present_, coming_;

  FO_DEVICE int extent(int dim, unsigned box) const {
    return box + 1 == s_.boxes[dim] ? s_.last_extent[dim] : s_.extent[dim];
  }

  FO_DEVICE int buffer_of(int operand, const Chunk& chunk) const {
    return s_.region[operand].offset + chunk.index % 2 * s_.region[operand].buffer_step;
  }

  FO_DEVICE int64_t offset_within(int operand, int first, int end, unsigned index) const {
    int64_t offset = 0;
    FO_NO_UNROLL for (int d = first; d < end; ++d) {
      const unsigned outer = index / unsigned(p_.dims[d].size);
      offset += (index - outer * unsigned(p_.dims[d].size)) * p_.dims[d].stride[operand];
      index = outer;
    }
    return offset;
  }

  FO_DEVICE char* slices_start(int operand) const {
    const int64_t* stride = s_.region[operand].box_stride;
    return p_.operand[operand].data + column_ * stride[kLine] + group_ * stride[kGroups];
  }

  FO_DEVICE Runs runs_of(int operand, const Chunk& chunk, int length, int64_t skipped) const {
    const fo_region& region = s_.region[operand];
    char* global = slices_start(operand) + chunk.along * region.box_stride[kAxis] + skipped;
    if (s_.has_more_dims) {
      const unsigned segment = chunk.index / s_.boxes[kAxis];
      global += offset_within(operand, kGroups + 1, p_.dims_end, segment * s_.outers + outer_);
    }
    const int bytes = region.itemsize + (length - 1) * region.run_step[kAxis] +
                      (columns_ - 1) * region.run_step[kLine] +
                      (groups_ - 1) * region.run_step[kGroups];
    const int dim = region.runs_dim;
    return {global,
            buffer_of(operand, chunk) + int(reinterpret_cast<uintptr_t>(global) & kInVector), bytes,
            dim == kAxis     ? length
            : dim == kLine   ? columns_
            : dim == kGroups ? groups_
                             : 1};
  }
};

}  // namespace fo
