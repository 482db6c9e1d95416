// The packed strategy: short slices that lie back to back, at any width. A block copies a flat run
// of them through shared memory, so global memory sees only aligned 16-byte accesses.
#pragma once

#include "device/team.cuh"
#include "tiles/vector.cuh"

namespace fo {

// Calls move_vector(offset) or move_element(offset) for this thread's part of a run of bytes.
template <class T, class MoveVector, class MoveElement>
FO_DEVICE void for_each_piece(int bytes, MoveVector move_vector, MoveElement move_element) {
  const int whole = bytes & -FO_VECTOR_BYTES;
  for (int at = threadIdx.x * FO_VECTOR_BYTES; at < whole; at += blockDim.x * FO_VECTOR_BYTES) {
    move_vector(at);
  }
  const int rest = whole + threadIdx.x * sizeof(T);
  if (rest < bytes) move_element(rest);
}

// One lane's elements of one slice, in shared memory.
template <class Op, class T>
struct PackedPortion {
  char* first;
  int step, count;
  int input_gap;

  FO_DEVICE float get(int input, int i) const {
    return widen(load<T>(first + input * input_gap + i * step));
  }

  // Element `skipped` comes first, and those before it last.
  template <int kCount, bool kWhole, class State>
  FO_DEVICE void absorb_from(int from, State& state, int skipped = 0) const {
    PlainBatch<Op::kInputs, kCount> batch;
    FO_UNROLL for (int i = 0; i < kCount; ++i) {
      const int place = from + i + skipped;
      FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
        batch.values[input][i] = filler<float, Op::kFiller>();
        if (kWhole || from + i < count) {
          batch.values[input][i] = get(input, skipped > 0 && place == count ? 0 : place);
        }
      }
    }
    state.absorb(batch);
  }

  // 16 neighbours of 16 bits, two at a load.
  template <class State>
  FO_DEVICE void absorb_pairs(int from, State& state) const {
    VectorTile<Op, T, 2> tile;
    FO_UNROLL for (int i = 0; i < Op::kInputs * 8; ++i) {
      tile.items[i / 8][i % 8 / 4].words.item[i % 4] =
          load<uint32_t>(first + i / 8 * input_gap + from * 2 + i % 8 * 4);
    }
    state.absorb(TileBatch<decltype(tile), 1>{tile, 0});
  }

  template <class State>
  FO_DEVICE void absorb_last(int from, State& state, int skipped = 0) const {
    if (from + 8 <= count) absorb_from<8, true>(from, state, skipped), from += 8;
    if (from + 4 < count) {
      absorb_from<7, false>(from, state, skipped);
    } else if (from < count) {
      absorb_from<4, false>(from, state, skipped);
    }
  }

  template <class State>
  FO_DEVICE void add_to(State& state) const {
    int from = 0;
    if constexpr (sizeof(T) == 2) {
      // Only a row of odd length starts within a word, so its last batch has room for that element.
      if (step == sizeof(T) && count >= 16) {
        const int skipped = unsigned(first - shared_memory()) / 2 % 2;
        FO_NO_UNROLL for (; from + 16 <= count; from += 16) absorb_pairs(from + skipped, state);
        return absorb_last(from, state, skipped);
      }
    }
    FO_NO_UNROLL for (; from + 16 <= count; from += 16) absorb_from<16, true>(from, state);
    absorb_last(from, state);
  }

  // In place, over input 0. Each batch is read before any of it is written, so the reads overlap.
  template <class Map>
  FO_DEVICE void apply(const Map& map) const {
    constexpr int kBatch = 4;
    const auto result_at = [&](int i) {
      return round_to<T>(map([&](int input) { return get(input, i); }));
    };
    int from = 0;
    FO_NO_UNROLL for (; from + kBatch <= count; from += kBatch) {
      T results[kBatch];
      FO_UNROLL for (int i = 0; i < kBatch; ++i) results[i] = result_at(from + i);
      FO_UNROLL for (int i = 0; i < kBatch; ++i) store(first + (from + i) * step, results[i]);
    }
    FO_NO_UNROLL for (; from < count; ++from) store(first + from * step, result_at(from));
  }
};

// Rows of up to this length get straight code: a loop's set-up would outweigh their elements.
constexpr int kLongestTinyRow = 9;

// A thread a row. Returns false if the rows are longer.
template <class Op, class T, int kLength = 2>
FO_DEVICE bool take_tiny_rows(const SliceParams<float>& p, const Cursor& block, int rows,
                              int input_gap) {
  using State = typename Op::template State<float>;
  if constexpr (kLength < kLongestTinyRow) {
    if (int(p.dims[kAxis].size) > kLength)
      return take_tiny_rows<Op, T, kLength + 1>(p, block, rows, input_gap);
  }
  if (int(p.dims[kAxis].size) != kLength) return false;
  // The widest pieces that every row is aligned to.
  constexpr int kWidth =
      (kLength & -kLength) * sizeof(T) > FO_VECTOR_BYTES ? 4 : kLength & -kLength;
  using Row = Pack<T, kWidth>[kLength / kWidth];
  Cursor unit = block;
  unit.step(p.dims[kLine], threadIdx.x);
  unit.width = 1;
  FO_NO_UNROLL for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    char* const staged = shared_memory() + row * int(sizeof(Row));
    PlainBatch<Op::kInputs, kLength> batch;
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      FO_UNROLL for (int i = 0; i < kLength; i += kWidth) {
        const auto pack = load<Pack<T, kWidth>>(staged + input * input_gap + i * sizeof(T));
        FO_UNROLL for (int v = 0; v < kWidth; ++v) batch.values[input][i + v] = pack[v];
      }
    }
    const State states[] = {State::of(batch)};
    if constexpr (Op::kMaps) {
      typename Op::template Map<float> maps[1];
      Op::make_maps(p, unit, states, maps);
      FO_UNROLL for (int i = 0; i < kLength; i += kWidth) {
        store(staged + i * sizeof(T), Pack<T, kWidth>::rounding([&](int v) {
                return maps[0]([&](int input) { return batch.get(input, i + v); });
              }));
      }
    } else {
      Op::finish(p, unit, states);
    }
    unit.step(p.dims[kLine], blockDim.x);
  }
  return true;
}

template <class Op, class T>
FO_KERNEL(5)
void packed_kernel(FO_PARAMS(SliceParams<float>) p) {
  using State = typename Op::template State<float>;
  using Word = Array<uint32_t, FO_VECTOR_BYTES / 4>;
  const int length = int(p.dims[kAxis].size);
  const int inner = int(p.units_per_line);
  const int group_bytes = length * inner * sizeof(T);
  const int64_t first_group = int64_t(blockIdx.x) * p.groups;
  const int groups = int(min(int64_t(p.groups), p.units - first_group));
  const int64_t start = first_group * group_bytes;
  const int input_gap = p.groups * group_bytes;
  char* const staged = shared_memory();

  wait_for_earlier_kernels();
  FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
    const char* from = p.operand[operand_of(input)].data + start;
    char* to = staged + input * input_gap;
    for_each_piece<T>(
        groups * group_bytes, [&](int at) { start_copy(to + at, from + at); },
        [&](int at) { store(to + at, load<T>(from + at)); });
  }
  Cursor block = origin(p);
  const auto& outer = p.dims[p.kept_end - 1];
  block.step(outer, first_group);
  wait_for_own_copies();
  sync_block();  // or a thread reads a slice that its neighbours are still copying in

  const WarpTeam team = {1, 1 << p.lane_bits};
  const int lane = threadIdx.x & (team.span - 1);
  const bool done =
      inner == 1 && team.span == 1 && take_tiny_rows<Op, T>(p, block, groups, input_gap);
  // Every thread goes round equally often, because the shuffles need whole warps.
  FO_NO_UNROLL for (int round = 0; !done && round < groups * inner; round += 1 << p.unit_bits) {
    const unsigned slice = round + (threadIdx.x >> p.lane_bits);
    const unsigned group = inner > 1 ? slice / inner : slice;
    const int column = slice - group * inner;
    Cursor unit = block;
    unit.step(outer, group);
    if (inner > 1) unit.step(p.dims[kLine], column);
    unit.width = group < unsigned(groups);
    const PackedPortion<Op, T> own = {
        staged + group * group_bytes + (lane * inner + column) * int(sizeof(T)),
        (inner * int(sizeof(T))) << p.lane_bits,
        unit.width ? (length - lane + team.span - 1) >> p.lane_bits : 0, input_gap};

    if constexpr (Op::kMaps) Op::prefetch_slices(p, unit);
    State states[1] = {State::empty()};
    own.add_to(states[0]);
    if (team.has_company()) State::unite(states, team);
    if constexpr (Op::kMaps) {
      typename Op::template Map<float> maps[1];
      Op::make_maps(p, unit, states, maps);
      own.apply(maps[0]);
    } else if (lane == 0) {
      Op::finish(p, unit, states);
    }
  }

  if constexpr (Op::kMaps) {
    sync_block();  // or a thread copies out a slice that its neighbours have not finished
    char* to = p.operand[FO_OUTPUT].data + start;
    for_each_piece<T>(
        groups * group_bytes, [&](int at) { store(to + at, load<Word>(staged + at)); },
        [&](int at) { store(to + at, load<T>(staged + at)); });
  }
}

}  // namespace fo
