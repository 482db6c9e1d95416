// The loop of a sum along lines: see fo_line_plan. Its Rounds make the terms, and have
//   add(thread, place, count, own)  `count` rounds, of which the thread has a part in the first
//   `own`
#pragma once

#include "ops/sums/terms.cuh"

namespace fo {

// A sum of many rounds is made of sums of this many, for less rounding error.
constexpr int kRoundsInASum = 32;

template <class Real>
struct LineThread {
  using Values = LinePack<Real>;
  static constexpr int kWidth = kLinePack<Real>;
  const fo_line_plan& p;
  LaneSum<Real> sum_lanes;

  // Found again where it is needed, so that it takes no registers in between.
  struct Seat {
    int lane, share;
    unsigned split;
    int64_t item;
  };

  FO_DEVICE Seat seat() const {
    uint32_t thread = threadIdx.x;
    forget_origin(thread);
    const unsigned team = thread * p.lane_reciprocal >> 16;
    const int share = p.slots_first ? team >> p.slot_bits : team & ((1 << p.share_bits) - 1);
    const int slot = p.slots_first ? team & ((1 << p.slot_bits) - 1) : team >> p.share_bits;
    const unsigned split = p.splits > 1 ? blockIdx.x / unsigned(p.groups) : 0;
    const int64_t group = blockIdx.x - split * p.groups;
    return {int(thread - team * p.lanes), share, split, (group << p.slot_bits) + slot};
  }

  FO_DEVICE TermPlace start(const Seat& seat) const {
    TermPlace place = {};
    FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) place.at[i] = p.operand[i].data;
    place.step(p.lane, uint32_t(seat.lane));
    place.seek(p.dims, p.axis, seat.item);
    return place;
  }

  FO_DEVICE uint32_t present_at(int64_t along) const {
    const int64_t left = p.length - along;
    if (left > (kWidth - 1) * p.spacing) return kWholePack<Real>;
    uint32_t present = 0;
    FO_UNROLL for (int v = 0; v < kWidth - 1; ++v) present |= uint32_t(int(left) > v * p.spacing)
                                                              << v;
    return present;
  }

  // The thread's place in shared memory, after the scratch of the sums over lanes.
  static FO_DEVICE Values& total_of(int thread) {
    char* totals = shared_memory() + 2 * LaneSum<Real>::kWarps * sizeof(Real);
    return reinterpret_cast<Values*>(totals)[thread];
  }

  // After `done` of a run's `count` rounds.
  FO_DEVICE void keep_sums(Values& sums, int done, int count) const {
    if (done % kRoundsInASum != 0 && done < count) return;
    add_to(total_of(threadIdx.x), sums);
    sums = {};
  }

  template <class Rounds>
  FO_DEVICE void add_split() {
    const fo_sum_dim& axis = p.dims[p.axis];
    FO_NO_UNROLL for (int64_t done = 0; done < p.rounds_a_split;) {
      const Seat own = seat();
      const int64_t round = own.split * p.rounds_a_split + done;
      if (round >= p.rounds) return;
      const uint64_t segment = p.dim_count > p.axis + 1 ? round / uint64_t(p.rounds_a_segment) : 0;
      const int64_t first = round - segment * p.rounds_a_segment;
      const int count = at_most(min(p.rounds_a_split - done, p.rounds_a_segment - first), 1 << 30);
      const int64_t index = (first << p.share_bits) + own.share;
      const int64_t left = (axis.size - index + (1 << p.share_bits) - 1) >> p.share_bits;
      TermPlace place = start(own);
      place.step(axis, index);
      place.seek(&axis + 1, p.dim_count - p.axis - 1, segment);
      done += count;
      Rounds::add(*this, place, count, own.item < p.items ? at_most(left, count) : 0);
    }
  }

  FO_DEVICE void write_total() {
    const Seat own = seat();
    const int share_step = p.lanes << (p.slots_first ? p.slot_bits : 0);
    FO_NO_UNROLL for (int half = (1 << p.share_bits) / 2; half > 0; half /= 2) {
      sync_block();  // or a share reads its peer's total before it is whole
      if (own.share < half)
        add_to(total_of(threadIdx.x), total_of(threadIdx.x + half * share_step));
    }
    Values total = total_of(threadIdx.x);
    if (p.sums_line) total.item[0] = sum_lanes(p, total);
    if (own.share > 0 || own.item >= p.items) return;
    const TermPlace place = start(own);
    const uint32_t present = p.sums_line ? own.lane == 0 : present_at(place.along);
    if (!present) return;
    write_pack<Real>(p.operand[FO_SUM_TOTAL], place.at[FO_SUM_TOTAL] + own.split * p.split_bytes,
                     present, times<Real>(total, Real(p.factor)));
  }
};

template <class Real, class Rounds>
FO_KERNEL(FO_LINE_BLOCKS(sizeof(Real) == sizeof(double)))
void lines_kernel(FO_PARAMS(fo_line_plan) p) {
  LineThread<Real> thread = {p};
  thread.sum_lanes.first_warp = (threadIdx.x - thread.seat().lane) / FO_WARP;
  thread.total_of(threadIdx.x) = {};
  wait_for_earlier_kernels();
  thread.template add_split<Rounds>();
  thread.write_total();
}

static_assert(sizeof(fo_line_plan) <= 4096, "the limit on a kernel's arguments");

template <class Real, class Rounds>
bool launch_rounds(const fo_sum_plan& plan, const fo_launch& where, fo_error* error) {
  fo_line_plan p = plan.lines;
  if (p.splits > 1) p.operand[FO_SUM_TOTAL].data = static_cast<char*>(where.workspace);
  return launch<lines_kernel<Real, Rounds>>(p, shape_of(p.grid, plan), where, error);
}

}  // namespace fo
