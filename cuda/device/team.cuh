// The threads that share a unit, within a block and across blocks.
#pragma once

#include "device/states.cuh"

namespace fo {

// A team's threads differ only in the bits of threadIdx.x from `step` up to below `span`.
// Every lane combines in the same order, so all get the same bits.
struct WarpTeam {
  int step, span;

  FO_DEVICE bool has_company() const { return span > step; }

  // The whole warp must call it.
  template <class Real, int kCount, class Combine>
  FO_DEVICE void all_reduce(Array<Real, kCount>& values, Combine combine) const {
    FO_NO_UNROLL for (int bit = step; bit < span; bit *= 2) {
      FO_UNROLL for (Real& value : values.item) value = combine(value, shuffle_xor(value, bit));
    }
  }

  template <class Combine>
  FO_DEVICE float all_reduce(const float& value, Combine combine) const {
    Array<float, 1> values = {{value}};
    all_reduce(values, combine);
    return values.item[0];
  }
};

struct Team {
  int step, span;

  FO_DEVICE bool has_company() const { return span > step; }

  FO_DEVICE Team within_warp() const { return {step, max(step, min(span, FO_WARP))}; }

  // The whole block must call it.
  template <class Real, int kCount, class Combine>
  FO_DEVICE void all_reduce(Array<Real, kCount>& values, Combine combine) const {
    WarpTeam{step, min(span, FO_WARP)}.all_reduce(values, combine);
    const int stride = max(step, FO_WARP);
    if (span <= stride) return;
    auto* scratch = reinterpret_cast<Array<Real, kCount>*>(shared_memory());
    scratch[threadIdx.x] = values;
    sync_block();  // or a lane reads a peer's slot before it is written
    const int first = threadIdx.x & ~(span - stride);
    values = scratch[first];
    FO_NO_UNROLL for (int peer = first + stride; peer < first + span; peer += stride) {
      const Array<Real, kCount> other = scratch[peer];
      FO_UNROLL for (int i = 0; i < kCount; ++i) {
        values.item[i] = combine(values.item[i], other.item[i]);
      }
    }
    sync_block();  // or the scratch's next use overwrites a slot that a peer has yet to read
  }

  template <class Real, class Combine>
  FO_DEVICE Real all_reduce(const Real& value, Combine combine) const {
    Array<Real, 1> values = {{value}};
    all_reduce(values, combine);
    return values.item[0];
  }
};

// A thread's place in the launch.
struct Seat {
  Team team;
  int64_t unit;
  int slot;   // of the unit, in its block
  int lane;   // in the team's part in this block
  int split;  // which of the unit's blocks this is
  int rank;   // in the whole team
};

template <Walk kWalk, class P>
FO_DEVICE Seat find_seat(const P& p) {
  Seat seat;
  const unsigned thread = threadIdx.x;
  if constexpr (kWalk == Walk::kRows) {
    seat.team = {1, 1 << p.lane_bits};
    seat.lane = thread & (seat.team.span - 1);
    seat.slot = thread >> p.lane_bits;
  } else {
    seat.team = {1 << p.unit_bits, int(blockDim.x)};
    seat.lane = thread >> p.unit_bits;
    seat.slot = thread & (seat.team.step - 1);
  }
  const unsigned unit_block = p.splits > 1 ? blockIdx.x / p.splits : blockIdx.x;
  seat.split = blockIdx.x - unit_block * p.splits;
  seat.unit = (int64_t(unit_block) << p.unit_bits) + seat.slot;
  seat.rank = (seat.split << p.lane_bits) + seat.lane;
  return seat;
}

// Leaves each thread the total of its whole team. A kernel that calls this ends with leave_team.
// Returns false in the first of a grid's two launches, whose work is then done. Any `options` go
// to the state's merge and unite.
template <class P, class State, int kSlices, class... Options>
FO_DEVICE bool join_team(const P& p, const Seat& seat, State (&states)[kSlices],
                         Options... options) {
  if (seat.team.has_company() && !p.resumes) State::unite(states, seat.team, options...);
  if (p.join == FO_UNJOINED) return true;

  using Partial = Array<State, kSlices>;
  const bool clustered = p.join == FO_CLUSTER;
  const int64_t block_bytes = sizeof(Partial) << p.unit_bits;
  char* first_block = p.workspace + (seat.unit >> p.unit_bits) * p.partials * block_bytes;
  if (seat.lane == 0 && !p.resumes) {
    Partial own;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) own.item[s] = states[s];
    char* block = clustered ? shared_memory() : first_block + seat.split * block_bytes;
    store(block + seat.slot * sizeof(Partial), own);
  }
  if (clustered) {
    arrive_at_cluster();
    wait_for_cluster();
  } else if (!p.resumes) {
    return false;
  }

  // In a cluster each warp merges for itself: the scratch still holds what its peers are reading.
  const Team mergers = clustered ? seat.team.within_warp() : seat.team;
  const int merger_count = mergers.span >> (31 - __clz(mergers.step));
  FO_UNROLL for (State& state : states) state = State::empty();
  FO_NO_UNROLL for (int from = seat.lane & (merger_count - 1); from < p.partials;
                    from += merger_count) {
    const char* block = clustered ? shared_memory_of(from) : first_block + from * block_bytes;
    const Partial other = load<Partial>(block + seat.slot * sizeof(Partial));
    FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s].merge(other.item[s], options...);
  }
  if (mergers.has_company()) State::unite(states, mergers, options...);
  if (clustered) arrive_at_cluster_unordered();
  return true;
}

template <class P>
FO_DEVICE void leave_team(const P& p) {
  // Or a block's shared memory is gone while a peer still reads its partial state.
  if (p.join == FO_CLUSTER) wait_for_cluster();
}

// Which of a unit's blocks have work left once their sums are joined.
enum class Finishers { kFirstBlock, kAllBlocks };

// A grid's blocks never wait for each other: beside a kernel that waits for this one, as a posted
// NCCL receive does, some might never start. They leave their sums to a second launch.
template <auto kKernel, class P>
bool launch_teams(const P& p, Finishers finishers, const fo_plan& plan, const fo_launch& where,
                  fo_error* error) {
  LaunchShape shape = shape_of(plan);
  if (!launch<kKernel>(p, shape, where, error)) return false;
  if (plan.join != FO_GRID) return true;
  P second = p;
  second.resumes = true;
  if (finishers == Finishers::kFirstBlock) {
    shape.blocks /= plan.splits;
    second.splits = 1;
  } else {
    shape.early = false;  // or the multiprocessors that finish first take more than their share
  }
  return launch<kKernel>(second, shape, where, error);
}

}  // namespace fo
