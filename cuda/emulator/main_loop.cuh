// The names of ../gemm/hopper/main_loop.cuh for a host compiler. Plain loops make each thread's
// sums, so tests run the order of the tiles and the epilogues, but not the loads, barriers or
// products.
#pragma once

#include <vector>

#include "gemm/shapes.cuh"

namespace fo {

inline bool is_any_in_warp(bool holds) {
  for (int bit = 1; bit < FO_WARP; bit *= 2) holds |= shuffle_xor(holds, bit);
  return holds;
}

inline void prefetch_near(const void*) {}
inline void prefetch_run(const char* global, int bytes) { check_access(global, bytes, 16); }

struct Oriented {
  fo_matrix matrix;
  bool is_flipped;
  int slab_rows;  // 0 unless it lies in slabs

  char* at(int row, int column) const {
    if (is_flipped) std::swap(row, column);
    if (slab_rows != 0) {
      if (row >= slab_rows) report("a row past its slab");
      row = fo_row_in_slabs(slab_rows, row, column), column %= FO_STEP;
    }
    if (row >= matrix.rows || column >= matrix.columns) return nullptr;
    return matrix.data + row * matrix.row_step + column * matrix.column_step;
  }
};

// Each row of the product's operand as floats, with zeros past the matrix's edges.
inline void read_operand(const Oriented& operand, int row, const fo_tile& tile, float* values) {
  for (int k = 0; k < tile.steps * FO_STEP; ++k) {
    const char* at = operand.at(row, tile.first_step * FO_STEP + k);
    values[k] = at ? widen(*reinterpret_cast<const BFloat*>(at)) : 0;
  }
}

// In four chains, which the processor runs side by side.
inline float dot_product(const float* a, const float* b, int count) {
  using Four = float __attribute__((vector_size(16), aligned(4)));
  Four sums[4] = {};
  for (int k = 0; k < count; k += 16) {
    const auto four = [&](const float* from, int i) {
      return reinterpret_cast<const Four*>(from + k)[i];
    };
    sums[0] += four(a, 0) * four(b, 0), sums[1] += four(a, 1) * four(b, 1);
    sums[2] += four(a, 2) * four(b, 2), sums[3] += four(a, 3) * four(b, 3);
  }
  const Four total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (total[0] + total[1]) + (total[2] + total[3]);
}

struct Writer {
  Oriented result;

  template <class T, int kWidth, class ValueAt>
  void write(int row, int column, bool adds, ValueAt value_at) const {
    if (result.matrix.dtype != (sizeof(T) == 2 ? FO_BF16 : FO_F32))
      report("a result of another dtype");
    const Place place = {row, column, 0, 0};
    for (int i = 0; i < kWidth / 2; ++i) {
      const float value = widen(round_to<T>(value_at(i)));
      char* to = result.at(place.row(Place::half_of(i)), place.column(i));
      if (to) store(to, round_to<T>(adds ? widen(load<T>(to)) + value : value));
    }
  }

  template <int kWidth, class ValueAt>
  void write_bf16(int row, int column, bool adds, ValueAt value_at) const {
    write<BFloat, kWidth>(row, column, adds, value_at);
  }

  template <int kWidth, class ValueAt>
  void write_fp32(int row, int column, bool adds, ValueAt value_at) const {
    write<float, kWidth>(row, column, adds, value_at);
  }
};

// A block is one warpgroup here, which takes all four pieces of its tiles.
template <class Shape, class Epilogue>
void take_tiles(const Oriented& left, const Oriented& right, Writer writer,
                const Epilogue& epilogue, int workers) {
  static std::vector<float> lefts, rights;
  const fo_tiling tiling = epilogue.tiling();
  if (Shape::kTurns && tiling.splits > 1) report("tiles that are taken in turn are split");
  for (int index = blockIdx.x; index < fo_count_tiles(&tiling); index += workers) {
    const fo_tile tile = fo_tile_at(&tiling, index);
    const int depth = tile.steps * FO_STEP;
    if (depth == 0) report("a tile with no steps");
    sync_block();
    if (threadIdx.x == 0) {
      lefts.resize(size_t(FO_BAND) * depth), rights.resize(size_t(Shape::kWidth) * depth);
      for (int i = 0; i < FO_BAND; ++i)
        read_operand(left, tile.band * FO_BAND + i, tile, &lefts[i * depth]);
      for (int i = 0; i < Shape::kWidth; ++i)
        read_operand(right, tile.column * Shape::kWidth + i, tile, &rights[i * depth]);
    }
    sync_block();
    for (int piece = 0; piece < FO_BAND / kPieceRows; ++piece) {
      const Place place = place_of<Shape>(tile, piece);
      float sums[Shape::kWidth / 2];
      std::fill_n(sums, Shape::kWidth / 2, NAN);
      const auto held = epilogue.start(place, sums);
      for (int i = 0; i < Shape::kWidth / 2; ++i) {
        if (!epilogue.starts_sums()) sums[i] = 0;
        sums[i] += dot_product(&lefts[place.row(Place::half_of(i)) % FO_BAND * depth],
                               &rights[(place.column(i) - place.first_column) * depth], depth);
      }
      epilogue.finish(place, sums, writer, held);
    }
  }
}

template <class Shape, class Epilogue>
bool launch_product(const Matrices& m, const Epilogue& epilogue, const Workers& workers,
                    const fo_launch&, fo_error* error) {
  for (const fo_matrix& matrix : {m.left, m.right, m.result}) {
    if (!matrix.data ||
        (fo_has_dense_rows(matrix) && (uintptr_t(matrix.data) | matrix.row_step) % 16 == 0))
      continue;
    return fo_fail(error, FO_ERROR_DEVICE, "emulator: a matrix that the copy engine can't take");
  }
  const Oriented left = {m.left, Shape::kLeftFlipped, Shape::kReadsSlabs ? m.slab_rows : 0};
  const Oriented right = {m.right, Shape::kRightFlipped, 0};
  const Writer writer = {{m.result, false, Shape::kReadsSlabs ? 0 : m.slab_rows}};
  return run_grid([&] { take_tiles<Shape>(left, right, writer, epilogue, workers.count); },
                  {workers.count, 4 * FO_WARP, 0, 1, false}, error);
}

}  // namespace fo
