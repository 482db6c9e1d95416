// The packed strategy: short slices that lie back to back, at any width. A block copies a flat run
// of them through shared memory, so global memory sees only aligned 16-byte accesses.
//
// With kOptions, a table there holds each place's Shift, and the input may lie across the axis.
#pragma once

#include "device/runs.cuh"
#include "device/team.cuh"
#include "tiles/shifts.cuh"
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
template <class Op, class T, bool kOptions>
struct PackedPortion {
  const SliceParams<float>& p;
  const char* first;
  char* first_result;
  int step, result_step, count;
  int input_gap;
  const char* first_shift;

  FO_DEVICE float get(int input, int i) const {
    return widen(load<T>(first + input * input_gap + i * step));
  }

  FO_DEVICE Shift shift(int i) const {
    return load<Shift>(first_shift + i * (int(sizeof(Shift)) << p.lane_bits));
  }

  // Element `skipped` comes first, and those before it last.
  template <int kCount, bool kWhole, class State>
  FO_DEVICE void absorb_from(int from, State& state, int skipped = 0) const {
    PlainBatch<Op::kValues, kCount> batch;
    FO_UNROLL for (int i = 0; i < kCount; ++i) {
      const int place = from + i + skipped;
      FO_UNROLL for (int input = 0; input < Op::kValues; ++input) {
        batch.values[input][i] = filler<float, Op::kFiller>();
        if (kWhole || from + i < count) {
          float& value = batch.values[input][i];
          value = get(input % Op::kInputs, skipped > 0 && place == count ? 0 : place);
          if constexpr (kOptions) value = shift(place).template summed<Op>(p, input, value);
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
    if constexpr (sizeof(T) == 2 && !kOptions) {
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

  // Each batch is read before any of it is written, so the reads overlap.
  template <class Map>
  FO_DEVICE void apply(const Map& map) const {
    constexpr int kBatch = 4;
    const auto result_at = [&](int i) {
      if constexpr (kOptions) {
        const Shift own = shift(i);
        const float result = map([&](int input) { return own.score<Op>(p, get(input, i)); });
        return own.written<Op>(p, result);
      } else {
        return map([&](int input) { return get(input, i); });
      }
    };
    int from = 0;
    // Aligned rows meet in a bank, so each store should carry as much as it can.
    constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
    if (kOptions && Op::kTransposes && result_step == sizeof(T) && count % kWidth == 0) {
      FO_NO_UNROLL for (; from < count; from += kWidth) {
        store(first_result + from * sizeof(T),
              Pack<T, kWidth>::rounding([&](int v) { return result_at(from + v); }));
      }
    }
    FO_NO_UNROLL for (; from + kBatch <= count; from += kBatch) {
      T results[kBatch];
      FO_UNROLL for (int i = 0; i < kBatch; ++i) results[i] = round_to<T>(result_at(from + i));
      FO_UNROLL for (int i = 0; i < kBatch; ++i) {
        store(first_result + (from + i) * result_step, results[i]);
      }
    }
    FO_NO_UNROLL for (; from < count; ++from) {
      store(first_result + from * result_step, round_to<T>(result_at(from)));
    }
  }
};

struct PackedParams : SliceParams<float> {
  fo_packing packing;
};

// Where a block's operands are in shared memory. Results start it, and replace input 0 unless that
// lies across the axis.
struct PackedBlock {
  int groups;
  int input_gap;
  const char* across;  // the input's first run in that case, or null
};

// Rows of up to this length get straight code: a loop's set-up would outweigh their elements.
// With options it weighs more, and transposed rows gain whole packs to write.
template <class Op, bool kOptions>
constexpr int kLongestTinyRow = (kOptions && !Op::kIsGradient) ? 16 : 9;

// A thread a row. Returns false if the rows are longer.
template <class Op, class T, bool kOptions, int kLength = 2>
FO_DEVICE bool take_tiny_rows(const PackedParams& p, const Cursor& start,
                              const PackedBlock& block) {
  using State = typename Op::template State<float>;
  if constexpr (kLength < kLongestTinyRow<Op, kOptions>) {
    if (int(p.dims[kAxis].size) > kLength)
      return take_tiny_rows<Op, T, kOptions, kLength + 1>(p, start, block);
  }
  if (int(p.dims[kAxis].size) != kLength) return false;
  // The widest pieces that every row is aligned to.
  constexpr int kWidth = (kLength & -kLength) * sizeof(T) > FO_VECTOR_BYTES
                             ? FO_VECTOR_BYTES / sizeof(T)
                             : kLength & -kLength;
  using Row = Pack<T, kWidth>[kLength / kWidth];
  Cursor unit = start;
  unit.step(p.dims[kLine], threadIdx.x);
  unit.width = 1;
  const auto read_shift = [&](int i) {
    return load<Shift>(shared_memory() + p.packing.shifts_offset + i * sizeof(Shift));
  };
  constexpr int kHeld = 8;  // in registers
  Shift held[kHeld] = {};
  if constexpr (kOptions) {
    FO_UNROLL for (int i = 0; i < kHeld && i < kLength; ++i) held[i] = read_shift(i);
  }
  const auto shift_at = [&](int i) { return i < kHeld ? held[i] : read_shift(i); };
  FO_NO_UNROLL for (int row = threadIdx.x; row < block.groups; row += blockDim.x) {
    char* const staged = shared_memory() + row * int(sizeof(Row));
    PlainBatch<Op::kValues, kLength> batch;
    FO_UNROLL for (int input = 0; input < Op::kValues; ++input) {
      float* const values = batch.values[input];
      if (kOptions && block.across) {
        FO_UNROLL for (int i = 0; i < kLength; ++i) {
          values[i] = widen(load<T>(block.across + i * p.packing.runs.pitch + row * sizeof(T)));
        }
      } else {
        FO_UNROLL for (int i = 0; i < kLength; i += kWidth) {
          const auto pack =
              load<Pack<T, kWidth>>(staged + input % Op::kInputs * block.input_gap + i * sizeof(T));
          FO_UNROLL for (int v = 0; v < kWidth; ++v) values[i + v] = pack[v];
        }
      }
      if constexpr (kOptions) {
        FO_UNROLL for (int i = 0; i < kLength; ++i) {
          values[i] = shift_at(i).template summed<Op>(p, input, values[i]);
        }
      }
    }
    const State states[] = {State::of(batch)};
    if constexpr (Op::kMaps) {
      typename Op::template Map<float> maps[1];
      Op::make_maps(p, unit, states, maps);
      FO_UNROLL for (int i = 0; i < kLength; i += kWidth) {
        store(staged + i * sizeof(T), Pack<T, kWidth>::rounding([&](int v) {
                const float result = maps[0]([&](int input) { return batch.get(input, i + v); });
                return kOptions ? shift_at(i + v).template written<Op>(p, result) : result;
              }));
      }
    } else {
      Op::finish(p, unit, states);
    }
    unit.step(p.dims[kLine], blockDim.x);
  }
  return true;
}

template <class Op, class T, bool kOptions>
FO_KERNEL(kOptions ? 4 : 5)
void packed_kernel(FO_PARAMS(PackedParams) p) {
  using State = typename Op::template State<float>;
  using Word = Array<uint32_t, FO_VECTOR_BYTES / 4>;
  const int length = int(p.dims[kAxis].size);
  const int inner = p.packing.inner.count;
  const int group_bytes = length * inner * sizeof(T);
  const int64_t first_group = int64_t(blockIdx.x) * p.packing.groups;
  const int groups = int(min(int64_t(p.packing.groups), p.units - first_group));
  const int64_t start = first_group * group_bytes;
  PackedBlock block = {groups, p.packing.groups * group_bytes, nullptr};
  char* const staged = shared_memory();
  Cursor first = origin(p);
  const auto& outer = p.dims[p.kept_end - 1];
  first.step(outer, first_group);

  wait_for_earlier_kernels();
  if (kOptions && Op::kTransposes && p.packing.transposes) {
    char* const from = first.at[FO_INPUT];
    const int to = block.input_gap + int(reinterpret_cast<uintptr_t>(from) & kInVector);
    fetch_runs(p.packing.runs, {from, to, groups * int(sizeof(T)), length});
    block.across = staged + to;
  } else {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      const char* from = p.operand[operand_of(input)].data + start;
      char* to = staged + input * block.input_gap;
      for_each_piece<T>(
          groups * group_bytes, [&](int at) { start_copy(to + at, from + at); },
          [&](int at) { store(to + at, load<T>(from + at)); });
    }
  }
  char* const shifts = staged + p.packing.shifts_offset;
  FO_NO_UNROLL for (int place = threadIdx.x; kOptions && place < length; place += blockDim.x) {
    store(shifts + place * sizeof(Shift), Shift::read(p, origin(p), place));
  }
  if constexpr (Op::kReadsStats) {  // it will want each slice's upstream gradient
    Cursor ahead = first;
    ahead.step(outer, min(int(threadIdx.x * p.packing.groups / blockDim.x), groups - 1));
    ahead.width = 1;
    Op::prefetch_slices(p, ahead);
  }
  wait_for_own_copies();
  sync_block();  // or a thread reads a slice that its neighbours are still copying in

  const WarpTeam team = {1, 1 << p.lane_bits};
  const int lane = threadIdx.x & (team.span - 1);
  const bool done =
      inner == 1 && team.span == 1 && take_tiny_rows<Op, T, kOptions>(p, first, block);
  // Every thread goes round equally often, because the shuffles need whole warps.
  FO_NO_UNROLL for (int round = 0; !done && round < groups * inner; round += 1 << p.unit_bits) {
    const unsigned slice = round + (threadIdx.x >> p.lane_bits);
    const unsigned group = quotient(slice, p.packing.inner);
    const int column = slice - group * inner;
    Cursor unit = first;
    unit.step(outer, group);
    if (inner > 1) unit.step(p.dims[kLine], column);
    unit.width = group < unsigned(groups);
    char* const packed = staged + group * group_bytes + (lane * inner + column) * int(sizeof(T));
    const int step = (inner * int(sizeof(T))) << p.lane_bits;
    const int count = unit.width ? (length - lane + team.span - 1) >> p.lane_bits : 0;
    PackedPortion<Op, T, kOptions> own = {
        p, packed, packed, step, step, count, block.input_gap, shifts + lane * sizeof(Shift)};
    if (block.across) {
      own.first = block.across + lane * p.packing.runs.pitch + group * sizeof(T);
      own.step = p.packing.runs.pitch << p.lane_bits;
    }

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
