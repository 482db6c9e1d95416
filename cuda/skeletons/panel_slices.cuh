// A slice operator as the panels strategy's work.
#pragma once

#include "skeletons/operator.cuh"
#include "skeletons/panels.cuh"
#include "tiles/shifts.cuh"
#include "tiles/vector.cuh"

namespace fo {

template <class Op, class T>
struct PanelSlices {
  using P = Paneled<SliceParams<float>>;
  using Element = T;
  using State = typename Op::template State<float>;
  using Map = MapOf<Op>;
  struct Carried {};
  static constexpr int kInputs = Op::kInputs;
  static constexpr bool kMaps = Op::kMaps;
  using Own = Panel<T, kInputs>;
  using Packed = typename Own::Packed;
  static constexpr int kWidth = Own::kWidth;

  static FO_DEVICE bool sums(const P& p) { return !Op::kReadsStats || !p.operand[FO_STATS].data; }

  // From global memory, each tile would wait for its shifts. The first are asked for before the
  // rows, or they would come only after them all.
  template <class Fetch>
  static FO_DEVICE void start(const P& p, const Own& panel, Fetch fetch) {
    constexpr int kEarly = 4;
    Shift::Raw early[kEarly];
    const auto for_each_early = [&](auto visit) {
      FO_UNROLL for (int k = 0; k < kEarly; ++k) {
        const int row = threadIdx.x + k * blockDim.x;
        if (row >= panel.rows) break;
        visit(early[k], row);
      }
    };
    if (p.paneling.holds_shifts) {
      const Cursor slice = panel.slice(p, 0);
      for_each_early(
          [&](Shift::Raw& raw, int row) { raw = Shift::fetch(p, slice, panel.first_row + row); });
    }
    fetch();
    if (!p.paneling.holds_shifts) return;
    for_each_early(
        [&](const Shift::Raw& raw, int row) { store(shift_address(p, row), Shift::of(p, raw)); });
    const int staged = kEarly * blockDim.x;
    if (panel.rows > staged) stage_shifts(p, panel, 0, panel.rows, staged);
    sync_block();  // or a thread reads a shift before it is written
  }

  static FO_DEVICE void sum(const P& p, const Own& panel, State (&states)[kWidth]) {
    for_each_tile<Own::kDepth>(p, panel, [&](const auto& tile, uint32_t) {
      using Batch = TileBatch<std::decay_t<decltype(tile)>, kWidth>;
      FO_UNROLL for (int v = 0; v < kWidth; ++v) states[v].absorb(Batch{tile, v});
    });
  }

  static FO_DEVICE void finish(const P& p, const Cursor& slice, int, const State& state, Carried&) {
    const State states[] = {state};
    Op::finish(p, slice, states);
  }

  static FO_DEVICE void close(const P&, const Own&, const Carried&) {}

  static FO_DEVICE Map make_map(const P& p, const Cursor& slice, const State& state) {
    const State states[] = {state};
    Map maps[1];
    if constexpr (Op::kReadsStats) {
      if (!sums(p)) Op::maps_from_stats(p, slice, maps);
    }
    if (sums(p)) Op::make_maps(p, slice, states, maps);
    return maps[0];
  }

  static FO_DEVICE void map(const P& p, const Own& panel) {
    if constexpr (Op::kTransposes) {
      if (p.paneling.transposes) return gather(p, panel);
    }
    // A copy that is still under way would land in the next block's memory.
    if (panel.count == 0 || !panel.writes()) return wait_for_own_copies();
    Map maps[kWidth];
    FO_UNROLL for (int v = 0; v < kWidth; ++v) {
      maps[v] = load<Map>(map_address<Map, Own>(p, panel.column + v));
    }
    char* to = panel.own_row(p).at[FO_OUTPUT] + panel.column * int(sizeof(T));
    for_each_tile<Own::kDepth / 2>(p, panel, [&](const auto& tile, uint32_t kept) {
      using Tile = std::decay_t<decltype(tile)>;
      FO_UNROLL for (int k = 0; k < Tile::kDepth; ++k, to += p.operand[FO_OUTPUT].pack_step) {
        Packed results = Packed::rounding([&](int v) {
          const float result = maps[v]([&](int input) { return tile.get(input, k, v); });
          return result * unfolded_factor<Op>(p);
        });
        if (!has_bit(kept, k)) results = Packed::repeating(round_to<T>(Op::kMaskedResult));
        panel.write(to, results);
      }
    });
  }

 private:
  static FO_DEVICE bool has_options(const P& p) {
    return p.scaled || p.operand[FO_BIAS].data || p.operand[FO_MASK].data;
  }

  static FO_DEVICE char* shift_address(const P& p, unsigned row) {
    return shared_memory() + p.paneling.shifts_offset + (row + row / kWidth) * sizeof(Shift);
  }

  static FO_DEVICE void stage_shifts(const P& p, const Own& panel, int first, int rows,
                                     int skipped = 0) {
    const Cursor slice = panel.slice(p, 0);
    FO_NO_UNROLL for (int row = skipped + threadIdx.x; row < rows; row += blockDim.x) {
      store(shift_address(p, row), Shift::read(p, slice, panel.first_row + first + row));
    }
  }

  // Calls use(tile, a bit for each row that the mask keeps).
  template <int kDeepest, class Use>
  static FO_DEVICE void for_each_tile(const P& p, const Own& panel, Use use) {
    const auto read = [&](auto& tile, int slot, auto release) {
      FO_UNROLL for (int i = 0; i < kInputs * tile.kDepth; ++i) {
        tile.items[i % kInputs][i / kInputs] = load<Packed>(panel.held(p, slot, i));
      }
      release();
    };
    if constexpr (!Op::kWeighs) {
      if (!has_options(p)) {
        panel.template sweep<kDeepest>(p, [&](auto depth, int, int slot, auto release) {
          VectorTile<Op, T, decltype(depth)::value> tile;
          read(tile, slot, release);
          use(tile, ~0U);
        });
        return;
      }
    }
    const Cursor row = panel.own_row(p);
    panel.template sweep<kDeepest>(p, [&](auto depth, int first, int slot, auto release) {
      ShiftedTile<Op, VectorTile<Op, T, decltype(depth)::value>> tile;
      tile.scale = p.scale;
      if (p.paneling.holds_shifts) {
        tile.shifts.take([&](int k) {
          return load<Shift>(shift_address(p, panel.lane + (first + k) * p.paneling.lanes));
        });
      } else {
        tile.shifts.load(p, pack_address(p, row, FO_BIAS, first),
                         pack_address(p, row, FO_MASK, first), tile.kDepth);
      }
      read(tile, slot, release);
      if (p.operand[FO_MASK].data) tile.hide_all_but(tile.shifts.kept);
      use(tile, tile.shifts.kept);
    });
  }

  // Writes results that run along the axis. A few threads take a column of the rows that the slots
  // hold, each an aligned vector of results at a time.
  static FO_DEVICE void gather(const P& p, const Own& panel) {
    const fo_paneling& plan = p.paneling;
    const int held = plan.slots * plan.lanes;
    FO_NO_UNROLL for (int first = 0;;) {
      const int rows = min(held, panel.rows - first);
      Cursor start = panel.slice(p, 0);
      start.step(p.dims[kAxis], panel.first_row + first);
      if (has_options(p) && !plan.holds_shifts) stage_shifts(p, panel, first, rows);
      wait_for_own_copies();
      sync_block();  // or a thread gathers rows that its neighbours are still copying in
      FO_NO_UNROLL for (int column = threadIdx.x >> plan.writer_bits; column < panel.columns;
                        column += blockDim.x >> plan.writer_bits) {
        if (has_options(p)) {
          gather_column<true>(p, start, column, rows);
        } else {
          gather_column<false>(p, start, column, rows);
        }
      }
      first += held;
      if (first >= panel.rows) return;
      sync_block();  // or the next rows land on these before they are gathered
      panel.fetch(p, first / plan.lanes, plan.slots);
    }
  }

  template <bool kOptions>
  static FO_DEVICE void gather_column(const P& p, const Cursor& start, int column, int rows) {
    const fo_paneling& plan = p.paneling;
    const Map map = load<Map>(map_address<Map, Own>(p, column));
    const unsigned pitch = plan.packs.count * FO_VECTOR_BYTES;
    const unsigned first_phase = uint32_t(reinterpret_cast<uintptr_t>(start.at[FO_INPUT]));
    const auto offset_of = [&](unsigned row) {
      const unsigned phase = first_phase + row * uint32_t(p.dims[kAxis].stride[FO_INPUT]);
      return plan.slots_offset + column * unsigned(sizeof(T)) + row * pitch +
             row / kWidth * FO_VECTOR_BYTES + phase % FO_VECTOR_BYTES;
    };
    const auto result_at = [&](unsigned offset, const char* its_shift) {
      const float element = widen(load<T>(shared_memory() + offset));
      if constexpr (kOptions) {
        const auto shift = load<Shift>(its_shift);
        return shift.written<Op>(p, map([&](int) { return shift.score<Op>(p, element); }));
      } else {
        return map([&](int) { return element; });
      }
    };
    char* const to = settled(start.at[FO_OUTPUT] + column * p.dims[kLine].stride[FO_OUTPUT]);
    const int writers = 1 << plan.writer_bits;
    const int writer = threadIdx.x & (writers - 1);
    const int head = min(-Own::phase(to) & (kWidth - 1), rows);
    const int vectors = (rows - head) / kWidth;
    unsigned offsets[kWidth];
    FO_UNROLL for (int v = 0; v < kWidth; ++v) offsets[v] = offset_of(head + v);
    FO_NO_UNROLL for (int vector = writer; vector < vectors; vector += writers) {
      const unsigned skipped = vector * (kWidth * pitch + FO_VECTOR_BYTES);
      const unsigned skipped_shifts = vector * (kWidth + 1) * sizeof(Shift);
      store(to + head * sizeof(T) + vector * FO_VECTOR_BYTES, Packed::rounding([&](int v) {
              return result_at(offsets[v] + skipped, shift_address(p, head + v) + skipped_shifts);
            }));
    }
    FO_NO_UNROLL for (int edge = writer; edge < rows - vectors * kWidth; edge += writers) {
      const int row = edge < head ? edge : edge + vectors * kWidth;
      store(to + row * sizeof(T), round_to<T>(result_at(offset_of(row), shift_address(p, row))));
    }
  }
};

}  // namespace fo
