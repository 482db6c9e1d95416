// logsumexp over the depth of left * scale + right. A thread keeps the states of a few results.
#include "ops/sums/patches.cuh"

namespace fo {

constexpr int kColumns = FO_PRODUCT_COLUMNS;
constexpr int kLongBatch = 16, kShortBatch = 4;

// `left` and `right` point at the thread's first row and column, at some depth.
template <int kCount, int kRows>
FO_DEVICE void absorb_depths(const fo_log_product_plan& p, const float* left, const float* right,
                             MaxRest<float> (&states)[kRows][kColumns]) {
  Array<float, kCount> columns[kColumns];
  FO_UNROLL for (int c = 0; c < kColumns; ++c) {
    columns[c] = read_shared<kCount>(right + c * p.column_lanes * p.depth_pitch);
  }
  FO_UNROLL for (int r = 0; r < kRows; ++r) {
    const auto row = read_shared<kCount>(left + r * p.row_lanes * p.depth_pitch);
    FO_UNROLL for (int c = 0; c < kColumns; ++c) {
      PlainBatch<1, kCount> scores;
      FO_UNROLL for (int k = 0; k < kCount; ++k) {
        scores.values[0][k] = fma(row.item[k], p.scale, columns[c].item[k]);
      }
      states[r][c].absorb(scores);
    }
  }
}

FO_DEVICE void write_result(const fo_log_product_plan& p, const TermPlace& place,
                            const MaxRest<float>& state) {
  write_one(place.at[FO_SUM_TOTAL], p.dtype[FO_SUM_TOTAL], state.max + log1p(state.rest));
  if (!p.data[FO_SUM_MAX]) return;
  const MaxSum<float> whole = state.whole();
  store(place.at[FO_SUM_MAX], whole.max);
  store(place.at[FO_SUM_NORM], whole.sum);
}

template <int kRows>
FO_KERNEL(FO_PRODUCT_BLOCKS)
void log_product_kernel(FO_PARAMS(fo_log_product_plan) p) {
  unsigned block = blockIdx.x;
  const int first_column = next_digit(block, p.column_tiles) * p.tile_columns;
  const int first_row = next_digit(block, p.row_tiles) * p.tile_rows;
  const int rows = at_most(p.rows.size - first_row, p.tile_rows);
  const int columns = at_most(p.columns.size - first_column, p.tile_columns);
  TermPlace corner = batch_start(p, block);
  corner.step(p.rows, first_row);
  corner.step(p.columns, first_column);

  const int row = threadIdx.x / unsigned(p.column_lanes);
  const int column = threadIdx.x - row * p.column_lanes;
  float* left = reinterpret_cast<float*>(shared_memory());
  float* right = left + p.tile_rows * p.depth_pitch;
  MaxRest<float> states[kRows][kColumns];
  FO_UNROLL for (auto& line : states) {
    FO_UNROLL for (auto& state : line) state = MaxRest<float>::empty();
  }
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (int first = 0; first < p.depth.size; first += p.tile_depth) {
    const int depth = at_most(p.depth.size - first, p.tile_depth);
    TermPlace place = corner;
    place.step(p.depth, first);
    if (first > 0) sync_block();  // or a tile is replaced while a slower thread still reads it
    PatchShare(p.left, rows, depth)
        .stage_factor<8, Filler::kZero>(p, FO_INPUT, place.at[FO_INPUT], left);
    PatchShare(p.right, columns, depth)
        .stage_factor<16, Filler::kMinusInfinity>(p, FO_SUM_BIAS, place.at[FO_SUM_BIAS], right);
    sync_block();  // or a thread reads entries that another has yet to stage
    if (row >= p.row_lanes) continue;
    const float* own_left = left + row * p.depth_pitch;
    const float* own_right = right + column * p.depth_pitch;
    int k = 0;
    FO_NO_UNROLL for (; k + kLongBatch - kShortBatch < depth; k += kLongBatch) {
      absorb_depths<kLongBatch>(p, own_left + k, own_right + k, states);
    }
    FO_NO_UNROLL for (; k < depth; k += kShortBatch) {
      absorb_depths<kShortBatch>(p, own_left + k, own_right + k, states);
    }
  }
  if (row >= p.row_lanes) return;
  FO_UNROLL for (int r = 0; r < kRows; ++r) {
    FO_UNROLL for (int c = 0; c < kColumns; ++c) {
      if (row + r * p.row_lanes >= rows || column + c * p.column_lanes >= columns) continue;
      TermPlace place = corner;
      place.step(p.rows, row + r * p.row_lanes);
      place.step(p.columns, column + c * p.column_lanes);
      write_result(p, place, states[r][c]);
    }
  }
}

bool launch_log_product(const fo_sum_job&, const fo_sum_plan& plan, const fo_launch& where,
                        fo_error* error) {
  const fo_log_product_plan& p = plan.product;
  const LaunchShape shape = shape_of(p.grid, plan);
  return p.tile_rows == p.row_lanes
             ? launch<log_product_kernel<1>>(p, shape, where, error)
             : launch<log_product_kernel<FO_PRODUCT_ROWS>>(p, shape, where, error);
}

}  // namespace fo
