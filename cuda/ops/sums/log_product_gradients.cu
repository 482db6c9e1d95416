// Both gradients of a log-product, from one exponential for each score. A thread holds some entries
// of the right factor and their sums, and goes down the rows. The left factor's sums cross threads,
// through shared memory.
#include "ops/sums/patches.cuh"

namespace fo {

constexpr int kDepth = FO_HELD_DEPTH, kHeld = FO_HELD_COLUMNS;
// A sum of many rows is made of sums of this many tiles, for less rounding error.
constexpr int kTilesInASum = 16;
// Of the left sums, with 128 columns or more.
constexpr int kUsualCopies = 8;

struct GradientThread {
  const fo_log_product_plan& p;
  int depth_lane, column_lane, row_lane;
  float *tops, *weights, *left, *sums;  // in shared memory
  float right[kDepth][kHeld], right_sums[kDepth][kHeld];

  FO_DEVICE explicit GradientThread(const fo_log_product_plan& plan) : p(plan) {
    unsigned thread = threadIdx.x;
    depth_lane = next_digit(thread, p.depth_lanes);
    column_lane = next_digit(thread, p.column_lanes);
    row_lane = thread;
    tops = reinterpret_cast<float*>(shared_memory());
    weights = tops + p.tile_rows * p.column_pitch;
    left = weights + p.tile_rows * p.column_pitch;
    sums = left + p.tile_rows * p.depth_pitch;
  }

  FO_DEVICE bool is_idle() const { return row_lane >= p.row_lanes; }

  FO_DEVICE void hold_right(const char* corner, int depth, int columns) {
    const int64_t down = p.depth.stride[FO_SUM_BIAS], across = p.columns.stride[FO_SUM_BIAS];
    corner += depth_lane * kDepth * down + column_lane * kHeld * across;
    with_dtype<float>(p.dtype[FO_SUM_BIAS], [&](auto type) {
      using T = decltype(type);
      FO_UNROLL for (int k = 0; k < kDepth; ++k) {
        const int count = depth_lane * kDepth + k < depth ? columns - column_lane * kHeld : 0;
        const char* from = corner + k * down;
        FO_UNROLL for (int c = 0; c < kHeld; ++c, from += across) {
          T item = filler<T, Filler::kMinusInfinity>();
          if (c < count) item = load<T>(from);
          right[k][c] = widen(item);
          right_sums[k][c] = 0;
        }
      }
    });
  }

  FO_DEVICE void stage_slices(const TermPlace& place, int rows, int columns) const {
    const PatchShare share(p.slices, rows, columns);
    char* top = share.start(place.at[FO_SUM_MAX], FO_SUM_MAX);
    char* norm = top + (p.data[FO_SUM_NORM] - p.data[FO_SUM_MAX]);
    char* upstream = share.start(place.at[FO_SUM_UPSTREAM], FO_SUM_UPSTREAM);
    with_dtype<float>(p.dtype[FO_SUM_UPSTREAM], [&](auto type) {
      using T = decltype(type);
      struct Slice {
        float top, norm;
        T upstream;
      };
      const auto get = [&](bool exists) {
        const Slice slice =
            exists ? Slice{load<float>(top), load<float>(norm), load<T>(upstream)} : Slice{};
        share.advance(top, FO_SUM_MAX);
        share.advance(norm, FO_SUM_MAX);
        share.advance(upstream, FO_SUM_UPSTREAM);
        return slice;
      };
      share.stage<8>(get, [&](uint32_t index, const Slice& slice) {
        tops[index] = slice.top;
        weights[index] = weight_of(widen(slice.upstream), slice.norm);
      });
    });
  }

  FO_DEVICE void add_rows(int rows) {
    if (is_idle()) return;
    FO_NO_UNROLL for (int row = row_lane; row < rows; row += p.row_lanes) {
      const int at = row * p.depth_pitch + depth_lane * kDepth;
      const auto own = read_shared<kDepth>(left + at);
      Array<float, kDepth> left_sums = {};
      FO_UNROLL for (int first = 0; first < kHeld; first += 4) {
        const int slices = row * p.column_pitch + column_lane * kHeld + first;
        const auto top = read_shared<4>(tops + slices), weight = read_shared<4>(weights + slices);
        FO_UNROLL for (int c = 0; c < 4; ++c) {
          FO_UNROLL for (int k = 0; k < kDepth; ++k) {
            const float term =
                exponential(fma(own.item[k], p.scale, right[k][first + c]) - top.item[c]);
            left_sums.item[k] = fma(term, weight.item[c], left_sums.item[k]);
            right_sums[k][first + c] = fma(term, weight.item[c], right_sums[k][first + c]);
          }
        }
      }
      store(reinterpret_cast<char*>(sums + column_lane * p.tile_rows * p.depth_pitch + at),
            left_sums);
    }
  }

  // Adds up the lanes' copies of a patch, and writes it or adds it to what this thread last wrote.
  FO_DEVICE void write_sums(const PatchShare& share, int copies, int copy_pitch, int operand,
                            char* corner, bool is_first) const {
    char* to = share.start(corner, operand);
    uint32_t index = share.shared_start();
    FO_NO_UNROLL for (int slow = share.first; slow < share.end; slow += share.patch.step) {
      const float earlier = is_first ? 0 : load<float>(to);
      float sum = 0;
      if (copies == kUsualCopies) {
        sum = fold<kUsualCopies>(Add(), [&](int copy) { return sums[index + copy * copy_pitch]; });
      } else {
        FO_NO_UNROLL for (int copy = 0; copy < copies; ++copy) sum +=
            sums[index + copy * copy_pitch];
      }
      store(to, earlier + sum);
      share.advance(to, operand);
      index += share.patch.step * share.patch.slow_pitch;
    }
  }

  // The whole block must call it.
  FO_DEVICE void write_right_sums(char* corner, int depth, int columns, bool is_first) {
    const int copy_pitch = p.tile_columns * p.right_pitch;
    float* own =
        sums + row_lane * copy_pitch + column_lane * kHeld * p.right_pitch + depth_lane * kDepth;
    sync_block();  // or the left sums are replaced while a slower thread still reads them
    FO_UNROLL for (int c = 0; c < kHeld; ++c, own += p.right_pitch) {
      FO_UNROLL for (int k = 0; k < kDepth; ++k) {
        if (!is_idle()) own[k] = right_sums[k][c];
        right_sums[k][c] = 0;
      }
    }
    sync_block();  // or a thread reads a copy that is not yet written
    write_sums(PatchShare(p.right, columns, depth), p.row_lanes, copy_pitch, FO_SUM_TOTAL, corner,
               is_first);
  }

  // `place` is at the first of the block's rows, and of this tile's depth and columns.
  FO_DEVICE void add_tile(TermPlace place, int all_rows, int depth, int columns, bool is_first) {
    hold_right(place.at[FO_SUM_BIAS], depth, columns);
    FO_NO_UNROLL for (int done = 0, tile = 1; done < all_rows; done += p.tile_rows, ++tile) {
      const int rows = min(all_rows - done, p.tile_rows);
      stage_slices(place, rows, columns);
      PatchShare(p.left, rows, depth)
          .stage_factor<4, Filler::kZero>(p, FO_INPUT, place.at[FO_INPUT], left);
      sync_block();  // or a thread reads unstaged rows, or replaces sums that are still being read
      add_rows(rows);
      sync_block();  // or sums are read too soon, or rows are replaced that are still being read
      if (p.left_split_bytes) {
        write_sums(PatchShare(p.left_sums, rows, depth), p.column_lanes,
                   p.tile_rows * p.depth_pitch, FO_OUTPUT, place.at[FO_OUTPUT], is_first);
      }
      if (p.right_split_bytes && (tile % kTilesInASum == 0 || done + rows == all_rows)) {
        write_right_sums(place.at[FO_SUM_TOTAL], depth, columns, tile <= kTilesInASum);
      }
      place.step(p.rows, p.tile_rows);
    }
  }
};

FO_KERNEL(FO_PRODUCT_BLOCKS)
void log_product_gradients_kernel(FO_PARAMS(fo_log_product_plan) p) {
  GradientThread thread(p);
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (int turn = 0; turn < p.column_tiles; turn += p.column_splits) {
    // Found again for each tile, so that none of it takes registers in between.
    uint32_t block = blockIdx.x;
    forget_origin(block);
    const int first_depth = next_digit(block, p.depth_tiles) * p.tile_depth;
    const int column_split = next_digit(block, p.column_splits);
    const int row_split = next_digit(block, p.row_splits);
    if (turn + column_split >= p.column_tiles) return;
    const int first_column = (turn + column_split) * p.tile_columns;
    const int64_t first_row = row_split * p.rows_a_split;
    TermPlace place = batch_start(p, block);
    place.step(p.depth, first_depth);
    place.step(p.rows, first_row);
    place.step(p.columns, first_column);
    place.at[FO_OUTPUT] += column_split * p.left_split_bytes;
    place.at[FO_SUM_TOTAL] += row_split * p.right_split_bytes;
    thread.add_tile(place, int(min(p.rows.size - first_row, p.rows_a_split)),
                    at_most(p.depth.size - first_depth, p.tile_depth),
                    at_most(p.columns.size - first_column, p.tile_columns), turn == 0);
  }
}

bool launch_log_product_gradients(const fo_sum_job&, const fo_sum_plan& plan,
                                  const fo_launch& where, fo_error* error) {
  fo_log_product_plan p = plan.product;
  p.data[FO_OUTPUT] = static_cast<char*>(where.workspace);
  p.data[FO_SUM_TOTAL] = p.data[FO_OUTPUT] + p.right_offset;
  return launch<log_product_gradients_kernel>(p, shape_of(p.grid, plan), where, error);
}

}  // namespace fo
