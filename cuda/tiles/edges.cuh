// The elements of a row before its first aligned pack and after its last. A lane takes one of each.
#pragma once

#include "device/states.cuh"
#include "tiles/scaled.cuh"

namespace fo {

// For the walks and tiles that peel nothing.
struct NoEdges {
  static constexpr int head = 0;

  template <class Real>
  FO_DEVICE NoEdges(const SliceParams<Real>&, const Cursor&, int) {}

  template <class Real, class State>
  FO_DEVICE void add_to(const SliceParams<Real>&, State&) const {}

  template <class Real, class Map>
  FO_DEVICE void write(const SliceParams<Real>&, const Cursor&, int, const Map&) const {}
};

template <class Op, class T>
struct RowEdges {
  static constexpr int kWidth = FO_VECTOR_BYTES / sizeof(T);
  int head = 0;
  T items[Op::kInputs][2];

  // Calls visit(edge, offset in bytes) for the head's and the tail's element, if the lane has them.
  template <class P, class Visit>
  FO_DEVICE void for_each(const P& p, const Cursor& row, int lane, Visit visit) const {
    const int64_t length = p.dims[kAxis].size;
    const int tail = int(length - head - body_of<kWidth>(p, head));
    if (row.width > 0 && lane < head) visit(0, lane * int64_t(sizeof(T)));
    if (row.width > 0 && lane < tail) visit(1, (length - tail + lane) * int64_t(sizeof(T)));
  }

  template <class P>
  FO_DEVICE RowEdges(const P& p, const Cursor& row, int lane) {
    FO_UNROLL for (auto& pair : items) pair[0] = pair[1] = filler<T, Op::kFiller>();
    if (p.peel == 0) return;
    head = int(-(reinterpret_cast<uintptr_t>(row.at[FO_INPUT]) / sizeof(T))) & (p.peel - 1);
    if (head > p.dims[kAxis].size) head = int(p.dims[kAxis].size);
    for_each(p, row, lane, [&](int edge, int64_t offset) {
      FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
        items[input][edge] = load<T>(row.at[operand_of(input)] + offset);
      }
    });
  }
};

// With a slice operator's arithmetic.
template <class Op, class T, bool kHasOptions>
struct SliceEdges : RowEdges<Op, T> {
  PlainBatch<Op::kValues, 2> scores;
  uint32_t kept = 3;

  FO_DEVICE SliceEdges(const SliceParams<float>& p, const Cursor& row, int lane)
      : RowEdges<Op, T>(p, row, lane) {
    if (kHasOptions && p.peel > 0) score(p, row, lane);
  }

  FO_DEVICE void score(const SliceParams<float>& p, const Cursor& row, int lane) {
    FO_UNROLL for (auto& pair : scores.values) pair[0] = pair[1] = filler<float, Op::kFiller>();
    this->for_each(p, row, lane, [&](int edge, int64_t offset) {
      const Shift shift = Shift::read(p, row, uint64_t(offset) / sizeof(T));
      if (shift.kept == 0) kept &= ~(1U << edge);
      FO_UNROLL for (int input = 0; input < Op::kValues; ++input) {
        const float element = widen(this->items[input % Op::kInputs][edge]);
        scores.values[input][edge] = shift.summed<Op>(p, input, element);
      }
    });
  }

  FO_DEVICE float get(int input, int edge) const {
    return kHasOptions ? scores.get(input, edge) : widen(this->items[input][edge]);
  }

  template <class State>
  FO_DEVICE void add_to(const SliceParams<float>& p, State& state) const {
    if (p.peel == 0) return;
    PlainBatch<Op::kValues, 2> batch;
    FO_UNROLL for (int i = 0; i < 2 * Op::kValues; ++i) batch.values[i / 2][i % 2] =
        get(i / 2, i % 2);
    state.absorb(batch);
  }

  template <class Map>
  FO_DEVICE void write(const SliceParams<float>& p, const Cursor& row, int lane,
                       const Map& map) const {
    if (p.peel == 0) return;
    this->for_each(p, row, lane, [&](int edge, int64_t offset) {
      const float result =
          map([&](int input) { return get(input, edge); }) * unfolded_factor<Op>(p);
      store(row.at[FO_OUTPUT] + offset,
            round_to<T>(has_bit(kept, edge) ? result : Op::kMaskedResult));
    });
  }
};

template <class Op, Walk kWalk, class Tile>
struct EdgesFor {
  using Type = NoEdges;
};

template <class Op, class T>
struct EdgesFor<Op, Walk::kRows, VectorTile<Op, T>> {
  using Type = SliceEdges<Op, T, false>;
};

template <class Op, class T>
struct EdgesFor<Op, Walk::kRows, ScaledTile<Op, T>> {
  using Type = SliceEdges<Op, T, true>;
};

template <class Op, class T>
struct EdgesFor<Op, Walk::kRows, BiasedTile<Op, T>> : EdgesFor<Op, Walk::kRows, ScaledTile<Op, T>> {
};

}  // namespace fo
