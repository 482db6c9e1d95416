// The staged strategy, for slices and tokens alike: see plan/staged/staging.h.
//
// Its Work is made for each round, from (p, stage, place). It has:
//   P, State, Carried, kMaps, kResidentBlocks
//   sums(p)                  false if it maps from saved stats
//   absorb(walk, states)     the present chunk
//   finish(states, carried)  if it reduces. `carried` lasts through the rounds, up to close().
//   make_maps(states), map(walk)
#pragma once

#include "device/team.cuh"
#include "tiles/staged.cuh"

namespace fo {

template <class State>
using StagedStates = State[kStagedSlices];

// The states of a round's slices lie side by side: in the scratch for each lane, and then merged.
template <class State>
FO_DEVICE int state_offset(const fo_staging& s, int slice, int slot) {
  return (slice * s.slots + slot) * int(sizeof(State));
}

// Leaves each thread the totals of its block's lanes. The whole block must call it.
template <class P, class State>
FO_DEVICE void unite_lanes(const P& p, const Stage<P>& stage, const BoxSeat& own,
                           StagedStates<State>& states) {
  const fo_staging& s = p.staging;
  if (s.lanes.count == 1) return;
  char* const memory = shared_memory();
  const int lane_bytes = state_offset<State>(s, kStagedSlices, 0);
  if (stage.is_seated(own)) {
    FO_UNROLL for (int i = 0; i < kStagedSlices; ++i) {
      store(memory + own.lane * lane_bytes + state_offset<State>(s, i, own.slot), states[i]);
    }
  }
  sync_block();  // or a merger reads a lane's state before it is written
  const int mergers = 1 << s.merger_bits;
  const int merger = threadIdx.x & (mergers - 1);
  // Every thread goes round equally often, because the shuffles need whole warps.
  FO_NO_UNROLL for (int done = 0; done < lane_bytes;
                    done += (blockDim.x >> s.merger_bits) * sizeof(State)) {
    const int at = done + (threadIdx.x >> s.merger_bits) * sizeof(State);
    State total[] = {State::empty()};
    if (at < lane_bytes) {
      total[0] = load<State>(memory + merger * lane_bytes + at);
      FO_NO_UNROLL for (int lane = merger + mergers; lane < s.lanes.count; lane += mergers) {
        total[0].merge(load<State>(memory + lane * lane_bytes + at));
      }
    }
    if (mergers > 1) State::unite(total, WarpTeam{1, mergers});
    if (at < lane_bytes && merger == 0) store(memory + s.totals_offset + at, total[0]);
  }
  sync_block();  // or a lane reads a total before it is written
  if (!stage.is_seated(own)) return;
  FO_UNROLL for (int i = 0; i < kStagedSlices; ++i) {
    states[i] = load<State>(memory + s.totals_offset + state_offset<State>(s, i, own.slot));
  }
}

// As join_team: it returns false in the first of a grid's launches.
template <class P, class State>
FO_DEVICE bool join_blocks(const P& p, const Stage<P>& stage, const BoxSeat& own,
                           StagedStates<State>& states) {
  using Offer = Array<State, kStagedSlices>;
  const fo_staging& s = p.staging;
  const bool clustered = p.join == FO_CLUSTER;
  const int64_t block_bytes = s.slots * sizeof(Offer);
  const int slot_offset = own.slot * sizeof(Offer);
  char* const offers = p.workspace + stage.unit * (p.partials * block_bytes) + slot_offset;
  if (own.width > 0 && own.lane == 0 && !p.resumes) {
    Offer offer;
    FO_UNROLL for (int i = 0; i < kStagedSlices; ++i) offer.item[i] = states[i];
    store(clustered ? shared_memory() + s.offer_offset + slot_offset
                    : offers + stage.split * block_bytes,
          offer);
  }
  if (clustered) {
    arrive_at_cluster();
    wait_for_cluster();
  } else if (!p.resumes) {
    return false;
  }
  FO_UNROLL for (State& state : states) state = State::empty();
  const auto offer_of = [&](int from) {
    return load<Offer>(clustered ? shared_memory_of(from) + s.offer_offset + slot_offset
                                 : offers + from * block_bytes);
  };
  constexpr int kInFlight = sizeof(Offer) > 32 ? 2 : 4;
  FO_NO_UNROLL for (int first = own.lane; own.width > 0 && first < p.partials;
                    first += kInFlight * s.lanes.count) {
    Offer others[kInFlight];
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      others[k] = offer_of(min(first + k * s.lanes.count, p.partials - 1));
    }
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      if (first + k * s.lanes.count >= p.partials) break;
      FO_UNROLL for (int i = 0; i < kStagedSlices; ++i) states[i].merge(others[k].item[i]);
    }
  }
  if (clustered) arrive_at_cluster_unordered();
  return true;
}

// Backwards, as in two_passes.cuh. The last round writes each piece out.
template <class Work, class P>
FO_DEVICE void map_chunks(const P& p, Stage<P>& stage, const BoxSeat& own, Work& work,
                          bool drains) {
  FO_NO_UNROLL for (;;) {
    const unsigned chunk = stage.chunk();
    if (chunk != stage.first_chunk) stage.fetch(chunk - 1);
    FO_NO_UNROLL for (int from = 0;;) {
      const int end = min(from + p.staging.piece, stage.length());
      const Runs piece = stage.piece(from);
      StagedWalk<P> walk(p, stage, own, from, end);
      walk.aim(piece, from);
      work.map(walk);
      if (!drains) return;
      sync_block();  // or a thread copies out what its neighbours have not finished
      const fo_region& output = p.staging.region[FO_OUTPUT];
      if (output.itemsize == 2) {
        drain_runs<uint16_t>(output.runs, piece);
      } else {
        drain_runs<uint32_t>(output.runs, piece);
      }
      if (end == stage.length()) break;
      from = end;
      sync_block();  // or the next piece is written over this one before it is out
    }
    if (chunk == stage.first_chunk) return;
    stage.await();
  }
}

template <class Work>
FO_KERNEL(Work::kResidentBlocks)
void staged_kernel(FO_PARAMS(typename Work::P) p) {
  using P = typename Work::P;
  Stage<P> stage(p);
  const bool reads = Work::sums(p) && !p.resumes;
  const unsigned start = reads ? stage.first_chunk : stage.last_chunk;
  wait_for_earlier_kernels();
  stage.fetch(start);
  stage.await();

  typename Work::Carried carried = {};
  FO_NO_UNROLL for (int round = 0; round < p.staging.rounds; ++round) {
    const BoxSeat own = stage.place(round);
    Work work(p, stage, own);
    StagedStates<typename Work::State> states;
    FO_UNROLL for (auto& state : states) state = Work::State::empty();
    FO_NO_UNROLL while (reads) {
      const unsigned chunk = stage.chunk();
      if (chunk != stage.last_chunk) stage.fetch(chunk + 1);
      StagedWalk<P> walk(p, stage, own, 0, stage.length());
      work.absorb(walk, states);
      if (chunk == stage.last_chunk) break;
      stage.await();
    }
    // First the block's own states, and then those of all the blocks.
    FO_NO_UNROLL for (bool joined = p.join == FO_UNJOINED, unites = reads; Work::sums(p);) {
      if (unites) unite_lanes(p, stage, own, states);
      if (joined) break;
      if (!join_blocks(p, stage, own, states)) return;
      joined = unites = true;
    }
    if constexpr (Work::kMaps) {
      if (own.width > 0) work.make_maps(states);
      map_chunks(p, stage, own, work, round + 1 == p.staging.rounds);
    } else if (own.width > 0 && own.lane == 0 && stage.split == 0) {
      work.finish(states, carried);
    }
  }
  leave_team(p);
  if constexpr (!Work::kMaps) Work::close(p, stage, carried);
}

template <class Work>
bool launch_staged(const typename Work::P& p, const fo_plan& plan, const fo_launch& where,
                   fo_error* error) {
  return launch_teams<staged_kernel<Work>>(
      p, Work::kMaps ? Finishers::kAllBlocks : Finishers::kFirstBlock, plan, where, error);
}

}  // namespace fo
