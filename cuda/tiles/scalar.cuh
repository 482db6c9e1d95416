// Columns of one dtype, an element at a time.
#pragma once

#include "tiles/tiles.cuh"

namespace fo {

template <class Op, class T, int kDepth_ = FO_SCALAR_DEPTH(sizeof(T), Op::kInputs),
          int kWidth_ = FO_SCALAR_WIDTH>
struct ScalarTile {
  using Real = float;
  static constexpr fo_access kAccess = FO_SCALAR;
  static constexpr int kWidth = kWidth_;
  static constexpr int kDepth = kDepth_;
  using Word = std::conditional_t<sizeof(T) == 2 && kWidth % 2 == 0, Pack<T, 2>, Pack<float, 1>>;

  T items[Op::kInputs][kDepth][kWidth];

  // Calls visit(k, v, address) for the elements that exist. Whole packs spaced a warp apart, the
  // usual case on a long line, get constant offsets: that spares each access its address
  // arithmetic.
  template <class Visit>
  static FO_DEVICE void for_each(const SliceParams<float>& p, const Cursor& cursor, int operand,
                                 int first, Visit visit) {
    constexpr int64_t kWarpStep = FO_WARP * sizeof(T);
    const Operand& steps = p.operand[operand];
    char* pack = pack_address(p, cursor, operand, first);
    if (kWidth == 1 || (cursor.width == kWidth && steps.element_step == kWarpStep)) {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, pack = settled(pack + steps.pack_step)) {
        FO_UNROLL for (int v = 0; v < kWidth; ++v) {
          if (k < cursor.packs - first) visit(k, v, pack + v * kWarpStep);
        }
      }
    } else {
      FO_UNROLL for (int k = 0; k < kDepth; ++k, pack = settled(pack + steps.pack_step)) {
        const int width = k < cursor.packs - first ? cursor.width : 0;
        char* element = pack;
        FO_UNROLL for (int v = 0; v < kWidth;
                       ++v, element = settled(element + steps.element_step)) {
          if (v < width) visit(k, v, element);
        }
      }
    }
  }

  FO_DEVICE void load(const SliceParams<float>& p, const Cursor& cursor, int first) {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      FO_UNROLL for (int i = 0; i < kDepth * kWidth; ++i) {
        items[input][i / kWidth][i % kWidth] = filler<T, Op::kFiller>();
      }
      for_each(p, cursor, operand_of(input), first,
               [&](int k, int v, const char* from) { items[input][k][v] = fo::load<T>(from); });
    }
  }

  // `kept` has a bit for each pack.
  FO_DEVICE void hide_all_but(uint32_t kept) {
    FO_UNROLL for (int i = 0; i < Op::kInputs * kDepth; ++i) {
      FO_UNROLL for (T& item : items[i / kDepth][i % kDepth]) {
        if (!has_bit(kept, i % kDepth)) item = filler<T, Op::kFiller>();
      }
    }
  }

  FO_DEVICE void refresh(const SliceParams<float>&, const Cursor&, int) {}

  FO_DEVICE float get(int input, int k, int v) const { return widen(items[input][k][v]); }

  FO_DEVICE auto word(int k, int i) const {
    if constexpr (Word::kPaired) {
      return Word{{{uint32_t(items[0][k][2 * i + 1]) << 16 | uint32_t(items[0][k][2 * i])}}};
    } else {
      return Word{{{get(0, k, i)}}};
    }
  }

  FO_DEVICE float scaled(float x) const { return x; }

  template <class ResultAt>
  FO_DEVICE void write(const SliceParams<float>& p, const Cursor& cursor, int first,
                       ResultAt result_at) const {
    for_each(p, cursor, FO_OUTPUT, first,
             [&](int k, int v, char* to) { store(to, round_to<T>(result_at(k, v))); });
  }
};

}  // namespace fo
