// A warp's way from its registers to the result: through shared memory, then by the copy engine,
// which leaves out what lies past the matrix's edges.
#pragma once

#include "gemm/hopper/instructions.cuh"
#include "gemm/shapes.cuh"

namespace fo {

template <int kBoxes>
class Writer {
 public:
  static constexpr int kBoxBytes = kWarpRows * 128;
  static constexpr int kBytes = kBoxes * kBoxBytes;

  FO_DEVICE Writer(const CUtensorMap& result, uint32_t staging, int slab_rows)
      : result_(result), staging_(staging), slab_rows_(slab_rows) {}

  // Both write value_at(i) for each of a thread's sums, from `row` on. A last box that is not whole
  // steps back, over columns that it must then not add again. This one asks once for each, in
  // order.
  template <int kWidth, class ValueAt>
  FO_DEVICE void write_bf16(int row, int column, bool adds, ValueAt value_at) {
    uint32_t pairs[kWidth / 4];
    FO_UNROLL for (int done = 0; done < kWidth; done += 64) {
      const int first = done + 64 <= kWidth ? done : kWidth - 64;
      FO_UNROLL for (int i = first / 4; i < first / 4 + 16; ++i) {
        if (i < done / 4) {
          pairs[i] = adds ? 0 : pairs[i];
        } else {
          const float low = value_at(2 * i);
          pairs[i] = round_to_bf16_pair(low, value_at(2 * i + 1));
        }
      }
      send(row, column + first, adds, [&](uint32_t box) {
        FO_UNROLL for (int i = 0; i < 4; ++i) {
          const uint32_t* four = &pairs[first / 4 + 4 * i];
          store_blocks(box + swizzled(lane() % 16, 2 * i + lane() / 16), four[0], four[1], four[2],
                       four[3]);
        }
      });
    }
  }

  template <int kWidth, class ValueAt>
  FO_DEVICE void write_fp32(int row, int column, bool adds, ValueAt value_at) {
    FO_UNROLL for (int done = 0; done < kWidth; done += 32) {
      const int first = done + 32 <= kWidth ? done : kWidth - 32;
      const auto fresh_at = [&](int i) { return adds && i < done / 2 ? 0 : value_at(i); };
      send(row, column + first, adds, [&](uint32_t box) {
        FO_UNROLL for (int i = 0; i < 16; i += 2) {
          const uint32_t at =
              swizzled(lane() / 4 + 8 * Place::half_of(i), i / 4 * 2 + lane() % 4 / 2);
          store_floats(box + at + lane() % 2 * 8, fresh_at(first / 2 + i),
                       fresh_at(first / 2 + i + 1));
        }
      });
    }
  }

  // Or shared memory is gone before the copy engine has read it.
  FO_DEVICE void finish() const {
    if (lane() == 0) wait_for_boxes_written();
  }

 private:
  static FO_DEVICE uint32_t lane() { return threadIdx.x % FO_WARP; }

  static FO_DEVICE uint32_t swizzled(uint32_t row, uint32_t vector) {
    return row * 128 + (vector ^ row % 8) * 16;
  }

  template <class Fill>
  FO_DEVICE void send(int row, int column, bool adds, Fill fill) {
    if (lane() == 0) wait_for_boxes_read<kBoxes - 1>();
    __syncwarp();  // or a lane fills a box that the copy engine is still reading
    const uint32_t box = staging_ + sent_++ % kBoxes * kBoxBytes;
    fill(box);
    publish_to_copy_engine();
    __syncwarp();  // or the box leaves before every lane has filled it
    if (slab_rows_ != 0) row = fo_row_in_slabs(slab_rows_, row, column), column = 0;
    if (lane() == 0) store_box(box, result_, row, column, adds);
  }

  const CUtensorMap& result_;
  const uint32_t staging_;  // its boxes are filled in turn
  const int slab_rows_;     // 0 unless the result lies in slabs
  uint32_t sent_ = 0;
};

}  // namespace fo
