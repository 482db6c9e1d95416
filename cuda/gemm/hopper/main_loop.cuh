// A bf16 product on Hopper's tensor cores, with its epilogue as a parameter: see gemm/shapes.cuh.
// emulator/main_loop.cuh has the same names, which is why this file is included with <>.
//
// A pair of blocks takes tile after tile. In each, one thread loads a ring of stages, and two
// warpgroups multiply them. Each block loads half of the right operand, for both.
#pragma once

#include "gemm/hopper/pace.cuh"
#include "gemm/hopper/writer.cuh"
#include "runtime/runtime.cuh"

namespace fo {

template <class Epilogue>
struct ProductParams {
  CUtensorMap left, right, result;
  Epilogue epilogue;
  Workers workers;
  int slab_rows, right_columns;
};

constexpr int kWarpgroup = 4 * FO_WARP;

// Shared memory: the writers' boxes, the stages, then two barriers for each stage.
template <class Shape>
class Ring {
 public:
  static constexpr int kRowBytes = FO_STEP * 2;
  static constexpr int kBoxBytes = kPieceRows * kRowBytes;
  static constexpr int kRightBoxes = (Shape::kWidth + kPieceRows - 1) / kPieceRows;
  static constexpr int kStageBytes = (2 + kRightBoxes) * kBoxBytes;
  static constexpr int kStages = 4;
  using Writer = fo::Writer < kRightBoxes<4 ? 4 : 2>;  // with all the room that is left
  static constexpr int kWritersBytes = 8 * Writer::kBytes;
  static constexpr int kBytes = kWritersBytes + kStages * (kStageBytes + 16);

  static FO_DEVICE uint32_t base() { return shared_address(shared_memory()); }

  // `count` numbers the steps of all this block's tiles.
  FO_DEVICE explicit Ring(uint32_t count) : count_(count) {}
  FO_DEVICE void advance(int steps = 1) { count_ += steps; }
  FO_DEVICE Ring previous() const { return Ring(count_ - 1); }

  FO_DEVICE uint32_t count() const { return count_; }
  FO_DEVICE uint32_t parity() const { return count_ / kStages % 2; }
  FO_DEVICE uint32_t left(int piece) const {
    return base() + kWritersBytes + stage() * kStageBytes + piece * kBoxBytes;
  }
  FO_DEVICE uint32_t right() const { return left(2); }
  FO_DEVICE Barrier full() const {
    return {base() + kWritersBytes + kStages * kStageBytes + stage() * 16};
  }
  FO_DEVICE Barrier empty() const { return {full().address + 8}; }

  // By each warp that has read the stage, in both blocks, since either's loads fill it.
  FO_DEVICE void release() const {
    if (threadIdx.x % FO_WARP < 2) empty().arrive_in_block(threadIdx.x % 2);
  }

 private:
  FO_DEVICE uint32_t stage() const { return count_ % kStages; }

  uint32_t count_;
};

template <class Shape, class Params>
FO_DEVICE void load_stage(const Params& p, const Ring<Shape>& ring, int row, int column,
                          int depth) {
  using Stages = Ring<Shape>;
  const int rank = blockIdx.x % 2;
  ring.full().arrive_expecting(Stages::kStageBytes);
  if constexpr (Shape::kLeftFlipped) {
    FO_UNROLL for (int i = 0; i < 2; ++i)
        load_box(ring.left(i), p.left, fo_row_in_slabs(p.slab_rows, depth, row + i * kPieceRows), 0,
                 ring.full());
  } else if constexpr (Shape::kReadsSlabs) {
    load_box(ring.left(0), p.left, fo_row_in_slabs(p.slab_rows, row, depth), 0, ring.full());
  } else {
    load_box(ring.left(0), p.left, row, depth, ring.full());
  }
  if constexpr (Shape::kRightFlipped) {
    FO_UNROLL for (int i = 0; i < Stages::kRightBoxes; ++i) {
      if (i % 2 != rank) continue;
      // The copy engine is slow to fill a box that lies wholly outside, and its sums are dropped.
      const int own = column + i * kPieceRows;
      load_box_for_both(ring.right() + i * Stages::kBoxBytes, p.right, depth,
                        own < p.right_columns ? own : column, ring.full());
    }
  } else {
    static_assert(Shape::kWidth % kPieceRows == 0, "a stage expects whole boxes");
    const int first = rank * (Shape::kWidth / 2);
    load_box_for_both(ring.right() + first * Stages::kRowBytes, p.right, column + first, depth,
                      ring.full());
  }
}

// By a whole warp.
template <class Shape, class Params>
FO_DEVICE void load_tiles(const Params& p, const fo_tiling& tiling) {
  const int rank = blockIdx.x % 2;
  Ring<Shape> ring(0);
  Pace pace(p.workers, rank == 0);
  FO_NO_UNROLL for (int index = blockIdx.x / 2; index < fo_count_tiles(&tiling);
                    index += gridDim.x / 2) {
    const fo_tile tile = fo_tile_at(&tiling, index);
    const int row = tile.band * FO_BAND + rank * 2 * kPieceRows;
    FO_NO_UNROLL for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      ring.empty().wait(ring.parity() ^ 1);
      if (is_elected())
        load_stage(p, ring, row, tile.column * Shape::kWidth, (tile.first_step + step) * FO_STEP);
      pace.after_step(int(ring.count()));
    }
  }
  pace.leave();
}

template <class Shape, int kPieces>
FO_DEVICE void multiply_stage(const Ring<Shape>& ring, int first_piece, bool adds,
                              float (&sums)[kPieces][Shape::kWidth / 2]) {
  // Sixteen of the depth, in the descriptors' units of 16 bytes.
  constexpr int kLeftAdvance = Shape::kLeftFlipped ? 128 : 2,
                kRightAdvance = Shape::kRightFlipped ? 128 : 2;
  const uint64_t left = describe_boxes(ring.left(first_piece)),
                 right = describe_boxes(ring.right());
  begin_products();
  FO_UNROLL for (int k = 0; k < FO_STEP / 16; ++k) {
    FO_UNROLL for (int i = 0; i < kPieces; ++i) {
      multiply<Shape::kLeftFlipped, Shape::kRightFlipped>(
          sums[i], left + i * (Ring<Shape>::kBoxBytes / 16) + k * kLeftAdvance,
          right + k * kRightAdvance, adds || k > 0);
    }
  }
  commit_products();
}

template <class Shape, class Params>
FO_DEVICE void multiply_tiles(const Params& p, const fo_tiling& tiling, int warpgroup) {
  constexpr int kPieces = Shape::kTurns ? 2 : 1;
  const int workers = gridDim.x / 2, tiles = fo_count_tiles(&tiling);
  const int first_piece = Shape::kTurns ? 0 : warpgroup, first_turn = Shape::kTurns ? warpgroup : 0;
  using Writer = typename Ring<Shape>::Writer;
  Writer writer(p.result, Ring<Shape>::base() + threadIdx.x / FO_WARP * Writer::kBytes,
                Shape::kReadsSlabs ? 0 : p.slab_rows);
  Ring<Shape> ring(first_turn * tiling.steps);  // tiles that are taken in turn are never split
  FO_NO_UNROLL for (int index = blockIdx.x / 2 + first_turn * workers; index < tiles;
                    index += kPieces * workers) {
    const fo_tile tile = fo_tile_at(&tiling, index);
    const auto place = [&](int i) {
      return place_of<Shape>(tile, blockIdx.x % 2 * 2 + first_piece + i);
    };
    float sums[kPieces][Shape::kWidth / 2];
    FO_UNROLL for (auto& piece : sums) { FO_UNROLL for (float& sum : piece) leave_unset(sum); }
    const auto pin_sums = [&] {
      FO_UNROLL for (auto& piece : sums) { FO_UNROLL for (float& sum : piece) pin(sum); }
    };
    decltype(p.epilogue.start(place(0), sums[0])) held[kPieces];
    FO_UNROLL for (int i = 0; i < kPieces; ++i) held[i] = p.epilogue.start(place(i), sums[i]);
    pin_sums();
    // Or this warpgroup takes a phase of the other's tile for one of its own.
    if (Shape::kTurns && index >= workers) wait_for_turn(1 + warpgroup);
    // The first step stands apart, or the compiler makes every product wait for the one before.
    const auto take_step = [&](bool adds) {
      ring.full().wait(ring.parity());
      multiply_stage(ring, first_piece, adds, sums);
    };
    take_step(p.epilogue.starts_sums());
    ring.advance();
    FO_NO_UNROLL for (int step = 1; step < tile.steps; ++step, ring.advance()) {
      take_step(true);
      wait_for_products<1>();
      ring.previous().release();
    }
    if (Shape::kTurns && index + workers < tiles) give_turn(2 - warpgroup);
    wait_for_products<0>();
    ring.previous().release();
    if (Shape::kTurns) ring.advance(tile.steps);
    FO_UNROLL for (auto& piece : sums) { FO_UNROLL for (float& sum : piece) pin(sum); }
    // One copy of the epilogue for both pieces, or it outgrows the instruction cache.
    FO_NO_UNROLL for (int i = 0; i < kPieces; ++i) {
      p.epilogue.finish(place(i), sums[0], writer, held[0]);
      if (i + 1 == kPieces) break;
      FO_UNROLL for (int j = 0; j < Shape::kWidth / 2; ++j) sums[0][j] = sums[kPieces - 1][j];
      held[0] = held[kPieces - 1];
    }
  }
  writer.finish();
}

template <class Shape, class Epilogue>
__global__ __launch_bounds__(3 * kWarpgroup,
                             1) void product_kernel(FO_PARAMS(ProductParams<Epilogue>) p) {
  if (threadIdx.x == 0) {
    if (Ring<Shape>::base() % 1024 != 0) __trap();  // the swizzle repeats at this size
    for (int stage = 0; stage < Ring<Shape>::kStages; ++stage) {
      Ring<Shape>(stage).full().start(1);
      Ring<Shape>(stage).empty().start(Shape::kTurns ? 8 : 16);
    }
    publish_barriers();
  }
  arrive_at_cluster();
  wait_for_cluster();  // or a load signals a barrier that the other block has yet to start
  wait_for_earlier_kernels();
  const fo_tiling tiling = p.epilogue.tiling();
  // Through a shuffle, so that the compiler knows that a warp takes one branch.
  const int warp = __shfl_sync(~0U, threadIdx.x / FO_WARP, 0), warpgroup = warp / 4;
  if (warpgroup == 2) {
    shrink_registers<Shape::kTurns ? 24 : 40>();
    if (warp == 8) load_tiles<Shape>(p, tiling);
  } else {
    grow_registers<Shape::kTurns ? 240 : 232>();
    multiply_tiles<Shape>(p, tiling, warpgroup);
  }
  arrive_at_cluster_unordered();
  wait_for_cluster();  // or a block is gone while the other still releases its stages
}

inline bool describe(CUtensorMap* map, const fo_matrix& matrix, int box_rows, fo_error* error) {
  if (!matrix.data) return true;
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int itemsize = fo_itemsize(matrix.dtype);
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  const cuuint64_t pitch = matrix.row_step;
  const cuuint32_t box[] = {cuuint32_t(128 / itemsize), cuuint32_t(box_rows)}, dense[] = {1, 1};
  const CUresult status = encode(
      map,
      matrix.dtype == FO_F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      2, matrix.data, sizes, &pitch, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ||
         fo_fail(error, FO_ERROR_DEVICE, "CUDA failed to describe a matrix: error %d", int(status));
}

template <class Shape, class Epilogue>
bool launch_product(const Matrices& m, const Epilogue& epilogue, const Workers& workers,
                    const fo_launch& where, fo_error* error) {
  const DeviceScope scope(where.device);
  ProductParams<Epilogue> p = {{}, {}, {}, epilogue, workers, m.slab_rows, int(m.right.columns)};
  const LaunchShape shape = {2 * workers.count, 3 * kWarpgroup, Ring<Shape>::kBytes, 2, true};
  return scope.entered(error) &&
         describe(&p.left, m.left, Shape::kLeftFlipped ? FO_STEP : 2 * kPieceRows, error) &&
         describe(&p.right, m.right, Shape::kRightFlipped ? FO_STEP : Shape::kWidth / 2, error) &&
         describe(&p.result, m.result, kWarpRows, error) &&
         launch<product_kernel<Shape, Epilogue>>(p, shape, where, error);
}

}  // namespace fo
