// The panels strategy, for slices and tokens alike: see plan/paneling.h.
//
// Its Work has:
//   P, Element, kInputs, kMaps, State, Map, Carried
//   sums(p)                                    false if it maps from saved stats
//   start(p, panel, fetch)                     calls fetch() amid its own set-up
//   sum(p, panel, states)                      a thread's rows
//   finish(p, slice, column, state, carried)   if it reduces. `carried` lasts up to close().
//   make_map(p, slice, state), map(p, panel)
#pragma once

#include "device/panel.cuh"
#include "device/team.cuh"

namespace fo {

// Maps lie by column, from a vector before the panel. A gap after each vector's keeps threads from
// meeting in a bank.
template <class Map, class Panel, class P>
FO_DEVICE char* map_address(const P& p, int column) {
  const unsigned place = column + Panel::kWidth;
  return shared_memory() + p.paneling.maps_offset + (place + place / Panel::kWidth) * sizeof(Map);
}

// These two merge every `step`th state from `next` on. The first is for those in the block's own
// shared memory, where instructions cost more than waits.
template <class State, class StateAt>
FO_DEVICE State merge_near(int next, int count, int step, StateAt state_at) {
  constexpr int kInFlight = 4;
  State total = state_at(next);
  FO_NO_UNROLL for (next += step; next + (kInFlight - 1) * step < count; next += kInFlight * step) {
    State others[kInFlight];
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) others[k] = state_at(next + k * step);
    FO_UNROLL for (const State& other : others) total.merge(other);
  }
  FO_NO_UNROLL for (; next < count; next += step) total.merge(state_at(next));
  return total;
}

template <class State, class StateAt>
FO_DEVICE State merge_far(int next, int count, int step, StateAt state_at) {
  constexpr int kInFlight = 8;
  State total = State::empty();
  FO_NO_UNROLL for (; next < count; next += kInFlight * step) {
    State others[kInFlight];
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      if (next + k * step >= count) break;
      others[k] = state_at(next + k * step);
    }
    FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
      if (next + k * step >= count) break;
      total.merge(others[k]);
    }
  }
  return total;
}

// Merges `count` states of each needed column, found by state_of(column, i), and calls
// deliver(column, total) in one thread. The whole block must call it.
template <class State, bool kAreFar, class P, class StateOf, class Deliver>
FO_DEVICE void merge_columns(const P& p, int columns, int count, StateOf state_of,
                             Deliver deliver) {
  const int bits = p.paneling.merger_bits;
  const int merger = threadIdx.x & ((1 << bits) - 1);
  // Every thread goes round equally often, because the shuffles need whole warps.
  FO_NO_UNROLL for (int done = 0; done < columns; done += blockDim.x >> bits) {
    const int column = done + (threadIdx.x >> bits);
    const auto state_at = [&](int i) { return state_of(column, i); };
    State total[] = {State::empty()};
    if (column < columns && merger < count) {
      total[0] = kAreFar ? merge_far<State>(merger, count, 1 << bits, state_at)
                         : merge_near<State>(merger, count, 1 << bits, state_at);
    }
    if (bits > 0) State::unite(total, WarpTeam{1, 1 << bits});
    if (column < columns && merger == 0) deliver(column, total[0]);
  }
}

// Sums the block's rows, and calls deliver(column, total).
template <class Work, class P, class Panel, class Deliver>
FO_DEVICE void sum_panel(const P& p, const Panel& panel, Deliver deliver) {
  using State = typename Work::State;
  constexpr int kWidth = Panel::kWidth;
  constexpr int kThreadBytes = FO_PANEL_STATES_BYTES(kWidth, sizeof(State));
  Array<State, kWidth> states;
  FO_UNROLL for (State& state : states.item) state = State::empty();
  Work::sum(p, panel, states.item);
  if (!p.paneling.keeps_rows)
    sync_block();  // or states land on slots that a neighbour has yet to read
  char* const all = shared_memory() + p.paneling.states_offset;
  store(all + threadIdx.x * kThreadBytes, states);
  sync_block();  // or a merger reads a lane's state before it is written
  Cursor start = panel.slice(p, 0);
  start.step(p.dims[kAxis], panel.first_row);
  const unsigned first_phase = Panel::phase(start.at[FO_INPUT]);
  const unsigned phase_step =
      unsigned(p.dims[kAxis].stride[FO_INPUT]) / sizeof(typename Work::Element);
  const auto state_of = [&](int column, int lane) {
    const unsigned place = column + (first_phase + lane * phase_step) % kWidth;
    return load<State>(all + (lane * p.paneling.packs.count + place / kWidth) * kThreadBytes +
                       place % kWidth * sizeof(State));
  };
  merge_columns<State, false>(p, panel.needed(p), p.paneling.lanes, state_of, deliver);
}

template <class Work>
FO_KERNEL(FO_PANEL_BLOCKS)
void panels_kernel(FO_PARAMS(typename Work::P) p) {
  using State = typename Work::State;
  using Own = Panel<typename Work::Element, Work::kInputs>;
  const Own panel(p);
  const int offered = p.paneling.columns + p.paneling.halo;
  char* const offers = p.workspace + int64_t(panel.index) * p.partials * offered * sizeof(State);
  typename Work::Carried carried = {};
  const bool only_merges = Work::kMaps ? p.merged != nullptr : p.resumes;
  const auto conclude = [&](int column, const State& total) {
    if constexpr (Work::kMaps) {
      if (only_merges)
        return store(p.merged + (int64_t(panel.index) * offered + column) * sizeof(State), total);
      store(map_address<typename Work::Map, Own>(p, column),
            Work::make_map(p, panel.slice(p, column), total));
    } else {
      Work::finish(p, panel.slice(p, column), column, total, carried);
    }
  };
  wait_for_earlier_kernels();
  const bool streams_first = Work::sums(p) && !p.resumes && !p.paneling.holds;
  const int fetched = streams_first ? Own::kDepth : p.paneling.slots;
  if (!only_merges) Work::start(p, panel, [&] { panel.fetch(p, 0, fetched); });

  if (!Work::sums(p)) {
    FO_NO_UNROLL for (int column = threadIdx.x; column < panel.needed(p); column += blockDim.x) {
      conclude(column, State::empty());
    }
  } else if (!p.resumes) {
    char* const offer = p.join == FO_CLUSTER ? shared_memory() + p.paneling.offers_offset
                                             : offers + panel.split * offered * sizeof(State);
    sum_panel<Work>(p, panel, [&](int column, const State& total) {
      if (p.join == FO_UNJOINED) return conclude(column, total);
      store(offer + column * sizeof(State), total);
    });
    if (p.join == FO_GRID) return;
    if (Work::kMaps && !p.paneling.holds) {
      sync_block();  // or rows land on states that a merger has yet to read
      panel.fetch(p, 0, p.paneling.slots);
    }
  }
  if (Work::sums(p) && p.join != FO_UNJOINED) {
    const bool clustered = p.join == FO_CLUSTER;
    if (clustered) arrive_at_cluster(), wait_for_cluster();
    const auto offer_of = [&](int column, int from) {
      const char* const offer = clustered ? shared_memory_of(from) + p.paneling.offers_offset
                                          : offers + from * offered * sizeof(State);
      return load<State>(offer + column * sizeof(State));
    };
    if (Work::kMaps || panel.split == 0)
      merge_columns<State, true>(p, panel.needed(p), p.partials, offer_of, conclude);
    if (clustered) arrive_at_cluster_unordered();
  }
  if constexpr (Work::kMaps) {
    if (only_merges) return;
    sync_block();  // or a thread reads a map before it is written
    Work::map(p, panel);
  } else {
    Work::close(p, panel, carried);
  }
  leave_team(p);
}

// Short blocks map fastest, and each would have too many sums to merge.
template <class Work>
bool launch_in_three(typename Work::P p, const fo_plan& plan, const fo_launch& where,
                     fo_error* error) {
  LaunchShape shape = shape_of(plan);
  const auto start = [&](int64_t splits) {
    p.splits = int(splits), shape.blocks = plan.units * splits;
    return launch<panels_kernel<Work>>(p, shape, where, error);
  };
  if (!start(plan.splits)) return false;
  p.resumes = true;
  p.merged = p.workspace + plan.paneling.merged_offset;
  if (!start(1)) return false;
  p.workspace = p.merged, p.merged = nullptr, p.partials = 1;
  p.paneling.rows = plan.paneling.mapped_rows;
  return start(fo_ceil_div(p.dims[kAxis].size, p.paneling.rows));
}

template <class Work, class Base>
bool launch_panels(const Base& base, const fo_plan& plan, const fo_launch& where, fo_error* error) {
  const typename Work::P p = {base, plan.paneling};
  if (plan.paneling.mapped_rows > 0) return launch_in_three<Work>(p, plan, where, error);
  return launch_teams<panels_kernel<Work>>(
      p, Work::kMaps ? Finishers::kAllBlocks : Finishers::kFirstBlock, plan, where, error);
}

}  // namespace fo
