// The rows and columns strategies: a team of any size, from one thread to a grid, takes a unit.
#pragma once

#include "device/team.cuh"
#include "skeletons/two_passes.cuh"
#include "tiles/edges.cuh"

namespace fo {

template <Walk kWalk, class Tile>
constexpr int kSlicesOf = kWalk == Walk::kColumns ? Tile::kWidth : 1;

template <class Tile, class State, int kSlices>
FO_DEVICE void absorb_tile(const SliceParams<typename Tile::Real>& p, Tile& tile,
                           State (&states)[kSlices]) {
  if constexpr (FO_SCALES_VECTORS(Tile::kAccess)) tile.hide_masked(p);
  FO_UNROLL for (int s = 0; s < kSlices; ++s) states[s].absorb(TileBatch<Tile, kSlices>{tile, s});
}

template <class Tile, class Map, int kSlices>
FO_DEVICE void map_tile(const SliceParams<typename Tile::Real>& p, const Cursor& cursor, int first,
                        const Tile& tile, const Map (&maps)[kSlices]) {
  tile.write(p, cursor, first, [&](int k, int v) {
    return maps[v % kSlices]([&](int input) { return tile.get(input, k, v); });
  });
}

// One pass, and a result for each slice.
template <class Op, Walk kWalk, class Tile>
FO_KERNEL(FO_RESIDENT_BLOCKS(Tile::kAccess, 0))
void reduce_kernel(FO_PARAMS(SliceParams<typename Tile::Real>) p) {
  using State = typename Op::template State<typename Tile::Real>;
  const Seat seat = find_seat<kWalk>(p);
  State states[kSlicesOf<kWalk, Tile>];
  FO_UNROLL for (State& state : states) state = State::empty();

  int lane = seat.rank;
  int64_t index = 0;
  if (p.segments > 1) {
    lane &= p.axis_lanes - 1;
    index = seat.rank >> p.axis_lane_bits;
    if (index >= p.segment_lanes) index = p.segments;  // left over from an uneven division
  }
  if (p.resumes) index = p.segments;
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (; index < p.segments; index += p.segment_lanes) {
    // Found anew, or each operand's pointer would take registers twice.
    int64_t unit = seat.unit;
    forget_origin(unit);
    Cursor segment = find_unit<kWalk, Tile::kWidth>(p, unit);
    segment.seek(p.dims, p.kept_end, p.dims_end, index);
    const typename EdgesFor<Op, kWalk, Tile>::Type edges(p, segment, lane);
    const Cursor cursor = find_packs<kWalk, Tile::kWidth>(p, segment, lane, edges.head);
    FO_NO_UNROLL for (int first = 0; first < cursor.packs; first += Tile::kDepth) {
      Tile tile;
      tile.load(p, cursor, first);
      absorb_tile(p, tile, states);
    }
    edges.add_to(p, states[0]);
  }
  if (!join_team(p, seat, states)) return;
  if (seat.rank == 0) Op::finish(p, find_unit<kWalk, Tile::kWidth>(p, seat.unit), states);
  leave_team(p);
}

// Two passes, and a result for each element.
template <class Op, Walk kWalk, class Tile>
FO_KERNEL(FO_RESIDENT_BLOCKS(Tile::kAccess, Op::kInputs))
void normalise_kernel(FO_PARAMS(SliceParams<typename Tile::Real>) p) {
  using State = typename Op::template State<typename Tile::Real>;
  constexpr int kSlices = kSlicesOf<kWalk, Tile>;
  const Seat seat = find_seat<kWalk>(p);
  const Cursor unit = find_unit<kWalk, Tile::kWidth>(p, seat.unit);
  wait_for_earlier_kernels();
  Op::prefetch_slices(p, unit);
  const typename EdgesFor<Op, kWalk, Tile>::Type edges(p, unit, seat.rank);
  const Cursor cursor = find_packs<kWalk, Tile::kWidth>(p, unit, seat.rank, edges.head);
  const TwoPasses<TileCache<Op, Tile>, Tile::kDepth> passes(p, cursor);
  const auto load = [&](int first, Tile& tile) { tile.load(p, cursor, first); };

  State states[kSlices];
  FO_UNROLL for (State& state : states) state = State::empty();
  Tile tile;
  passes.template sum<false>(p, cursor, p.resumes, tile, load,
                             [&](int, Tile& each) { absorb_tile(p, each, states); });
  edges.add_to(p, states[0]);
  if (!join_team(p, seat, states)) return;

  typename Op::template Map<typename Tile::Real> maps[kSlices];
  Op::make_maps(p, unit, states, maps);
  edges.write(p, unit, seat.rank, maps[0]);
  passes.map(p, cursor, tile, load,
             [&](int first, const Tile& each) { map_tile(p, cursor, first, each, maps); });
  leave_team(p);
}

// The second pass alone, from saved stats. Its threads share nothing.
template <class Op, Walk kWalk, class Tile>
FO_KERNEL(FO_RESIDENT_BLOCKS(Tile::kAccess, 0))
void map_kernel(FO_PARAMS(SliceParams<typename Tile::Real>) p) {
  constexpr int kSlices = kSlicesOf<kWalk, Tile>;
  const Seat seat = find_seat<kWalk>(p);
  const Cursor unit = find_unit<kWalk, Tile::kWidth>(p, seat.unit);
  wait_for_earlier_kernels();
  Op::prefetch_slices(p, unit);
  const typename EdgesFor<Op, kWalk, Tile>::Type edges(p, unit, seat.rank);
  const Cursor cursor = find_packs<kWalk, Tile::kWidth>(p, unit, seat.rank, edges.head);
  Tile tile;
  tile.load(p, cursor, 0);  // before the stats, so that both waits overlap
  typename Op::template Map<typename Tile::Real> maps[kSlices];
  Op::maps_from_stats(p, unit, maps);
  edges.write(p, unit, seat.rank, maps[0]);
  FO_NO_UNROLL for (int first = 0;;) {
    map_tile(p, cursor, first, tile, maps);
    first += Tile::kDepth;
    if (first >= cursor.packs) break;
    tile.load(p, cursor, first);
  }
}

}  // namespace fo
