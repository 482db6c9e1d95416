// What the fused head's steps between its products share. They take a token at a time.
#pragma once

#include "device/operands.cuh"
#include "ops/linear/hopper/head.cuh"
#include "ops/linear/numbers.cuh"
#include "ops/tokens/params.cuh"

namespace fo {

using R = Rules<float>;
constexpr int kPack = 8;
constexpr int kRowsABlock = FO_MAX_THREADS / FO_WARP;
using Values = float[1][kPack];

struct RowParams : TokenParams<float> {
  fo_head_job job;
  fo_head_plan plan;
  fo_nested_matrix input;
  Operand input_packs, gradient_packs;
};

static_assert(sizeof(RowParams) <= 4096, "the limit on a kernel's arguments");

// Calls visit(column) for this lane's packs of a row that its warp takes.
template <class Visit>
FO_DEVICE void for_each_pack(const RowParams& p, Visit visit) {
  for (int column = threadIdx.x % FO_WARP * kPack; column < p.job.hidden; column += FO_WARP * kPack)
    visit(column);
}

FO_DEVICE char* at_bf16(const fo_matrix& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.row_step + column * int64_t(sizeof(BFloat));
}

FO_DEVICE char* entry_of_e(const fo_head_job& job, int row, int column) {
  return at_bf16(job.exponentials, fo_row_in_slabs(int(job.states.rows), row, column),
                 column % FO_STEP);
}

FO_DEVICE Pack<BFloat, kPack> load_bf16(const fo_matrix& matrix, int64_t row, int column) {
  return load<Pack<BFloat, kPack>>(at_bf16(matrix, row, column));
}

FO_DEVICE Pack<float, kPack> load_fp32(const float* from) {
  return load_item<Pack<float, kPack>>(from);
}

FO_DEVICE int row_of_warp() { return blockIdx.x * kRowsABlock + threadIdx.x / FO_WARP; }

template <class Left, class Right>
FO_DEVICE float dot_of_packs(const Left& left, const Right& right) {
  return fold<kPack>(Add(), [&](int v) { return left[v] * right[v]; });
}

FO_DEVICE float sum_in_warp(float value) {
  Array<float, 1> values = {{value}};
  WarpTeam{1, FO_WARP}.all_reduce(values, Add());
  return values.item[0];
}

// What the chunk's later kernels would else each work out. By one block.
FO_DEVICE void open_chunk(const RowParams& p, const fo_span& span) {
  const fo_head_job& job = p.job;
  for (int i = threadIdx.x; i < p.plan.workers; i += FO_MAX_THREADS) job.progress[i] = 0;
  if (threadIdx.x != 0) return;
  const fo_tiling pulls = fo_pull_tiling(&p.plan, span.bands, job.classes, job.hidden);
  job.status->overflowed = 0;
  job.status->span = span;
  job.status->splits = fo_pull_splits(&p.plan, &pulls);
  job.status->read_rows = span.bands > 0 ? fo_tiles_over(max(span.rows, 1), FO_STEP) * FO_STEP : 0;
}

// A row of E times the weight, which lies in a part for each split of the classes.
class RowPulls {
 public:
  FO_DEVICE RowPulls(const fo_head_job& job, int row)
      : first_(reinterpret_cast<const float*>(job.pulls.data) + int64_t(row) * job.hidden),
        step_(int64_t(job.status->span.bands) * FO_BAND * job.hidden),
        splits_(job.status->splits) {}

  FO_DEVICE void add_to(Values& sums, int column) const {
    constexpr int kInFlight = 4;
    FO_NO_UNROLL for (int first = 0; first < splits_; first += kInFlight) {
      Pack<float, kPack> parts[kInFlight] = {};
      FO_UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i < splits_) parts[i] = load_fp32(first_ + (first + i) * step_ + column);
      }
      FO_UNROLL for (int v = 0; v < kPack; ++v) sums[0][v] +=
          fold<kInFlight>(Add(), [&](int i) { return parts[i][v]; });
    }
  }

 private:
  const float* first_;
  int64_t step_;
  int splits_;
};

FO_DEVICE void write_input_pack(const RowParams& p, int number, int column, const Values& values) {
  const fo_matrix& to = p.job.of_input;
  write_values(p.gradient_packs, to.data + number * to.row_step + column * to.column_step,
               low_bits(kPack), values);
}

// A row's token, and all that its gradient needs once its sums are known.
struct RowToken {
  Cursor cursor;
  R::fo_token token;
  int place;  // of the target, or -1

  FO_DEVICE RowToken(const RowParams& p, int64_t number) {
    cursor = find_token(p, number);
    token = open_token(p, cursor);
    place = int(R::fo_place_of(&p.rules, token.target));
  }

  FO_DEVICE R::fo_token_map map(const RowParams& p) const {
    return R::fo_make_map(&p.rules, cursor.at, token, stats(p));
  }

  // By a whole warp: the upstream gradients of the indices after the first that name a class.
  FO_DEVICE float later_upstream(const RowParams& p, int64_t index) const {
    float sum = 0;
    FO_NO_UNROLL for (int pick = 1 + threadIdx.x % FO_WARP; pick < p.rules.extras.picks;
                      pick += FO_WARP) {
      if (R::fo_index_at(&p.rules, cursor.at, pick) == index)
        sum += R::fo_upstream(&p.rules, cursor.at, FO_PICKED, pick);
    }
    return p.rules.extras.picks > 1 ? sum_in_warp(sum) : 0;
  }

 private:
  FO_DEVICE R::fo_token_stats stats(const RowParams& p) const {
    if (!p.rules.stops_halfway) return R::fo_read_stats(&p.rules, cursor.at);
    float score;
    const R::fo_token_state others = R::fo_read_partial(&p.rules, cursor.at, &score);
    return R::fo_add_target(&p.rules, token, others, score);
  }
};

inline Operand packs_of(const fo_matrix& matrix, uint64_t other_steps) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_step | other_steps;
  const bool is_aligned =
      matrix.column_step == fo_itemsize(matrix.dtype) && bits % FO_VECTOR_BYTES == 0;
  return {nullptr, 0, matrix.column_step, matrix.dtype, is_aligned ? FO_CONTIGUOUS : FO_STRIDED};
}

template <auto kKernel>
bool start_rows(int64_t blocks, const fo_head& head, const fo_launch& where, fo_error* error) {
  uint64_t inner_steps = 0;
  for (int d = 0; d < head.input.inner_dims; ++d) inner_steps |= head.input.inner[d].step;
  fo_plan one_line = {};
  one_line.lanes = one_line.splits = one_line.axis_lanes = 1;
  one_line.units = one_line.units_per_line = head.input.matrix.rows;
  const RowParams p = {make_token_params<float>(head.tokens, one_line, where),
                       head.job,
                       head.plan,
                       head.input,
                       packs_of(head.input.matrix, inner_steps),
                       packs_of(head.job.of_input, 0)};
  return launch<kKernel>(p, {blocks, FO_MAX_THREADS, FO_MAX_THREADS * 2 * sizeof(double), 1, true},
                         where, error);
}

template <auto kKernel>
bool on_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start_rows<kKernel>(head->job.states.rows / kRowsABlock, *head, *where, error);
}

}  // namespace fo
