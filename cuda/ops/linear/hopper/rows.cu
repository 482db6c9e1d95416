// The fused head's steps between its products, which take a token at a time.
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

FO_DEVICE Pack<BFloat, kPack> load_bf16(const fo_matrix& matrix, int64_t row, int column) {
  return load<Pack<BFloat, kPack>>(at_bf16(matrix, row, column));
}

FO_DEVICE Pack<float, kPack> load_fp32(const float* from) {
  return load<Pack<float, kPack>>(reinterpret_cast<const char*>(from));
}

FO_DEVICE int row_of_warp() { return blockIdx.x * kRowsABlock + threadIdx.x / FO_WARP; }

// One block puts the counted tokens first, in their order.
FO_KERNEL(1) void list_tokens_kernel(FO_PARAMS(RowParams) p) {
  constexpr int kEach = 16;
  const Team block = {1, FO_MAX_THREADS};
  int* const counts = reinterpret_cast<int*>(shared_memory());
  const int tokens = int(p.units);
  int counted = 0;
  wait_for_earlier_kernels();
  FO_NO_UNROLL for (int64_t done = 0; done < tokens; done += kEach * FO_MAX_THREADS) {
    const int64_t first = done + threadIdx.x * kEach;
    uint32_t flags = 0;
    FO_UNROLL for (int i = 0; i < kEach; ++i) {
      const auto token = find_token(p, first + i);
      if (token.width > 0) flags |= uint32_t(R::fo_open_token(&p.rules, token.at).counted) << i;
    }
    counts[threadIdx.x] = __popc(flags);
    sync_block();  // or a thread reads a count before it is written
    int before = counted;
    for (unsigned other = 0; other < FO_MAX_THREADS; ++other) {
      before += other < threadIdx.x ? counts[other] : 0;
      counted += counts[other];
    }
    sync_block();  // or the next round overwrites a count that a thread has yet to read
    for (int i = 0; i < kEach && first + i < tokens; ++i) {
      p.job.order[has_bit(flags, i) ? before++ : tokens - 1 - (first + i - before)] =
          int(first + i);
    }
  }
  Array<double, 2> masses = {};
  if (p.job.class_weights) {
    for (int j = threadIdx.x; j < p.job.classes; j += FO_MAX_THREADS) {
      const float weight = p.job.class_weights[j];
      masses.item[0] += weight;
      if (p.job.bias && weight != 0) masses.item[1] += weight * p.job.bias[j];
    }
    block.all_reduce(masses, Add());
  }
  if (threadIdx.x == 0) *p.job.status = {counted, 0, float(masses.item[0]), float(masses.item[1])};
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

  FO_DEVICE R::fo_token_stats stats(const RowParams& p) const {
    if (!p.job.sums) return R::fo_read_stats(&p.rules, cursor.at);
    float score;
    const R::fo_token_state others = R::fo_read_partial(&p.rules, cursor.at, &score);
    return R::fo_add_target(&p.rules, token, others, score);
  }
};

// Stages a row's hidden state, and finds its target's logit, whose score is the row's shift.
FO_KERNEL(4) void open_rows_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = row_of_warp();
  const bool leads = threadIdx.x % FO_WARP == 0;
  wait_for_earlier_kernels();
  const fo_span span = fo_head_span(&job);
  if (row == 0 && leads) job.status->overflowed = 0;
  if (row >= span.bands * FO_BAND) return;
  if (row >= span.rows) {
    for_each_pack(
        p, [&](int column) { store(at_bf16(job.states, row, column), Pack<BFloat, kPack>()); });
    if (leads) job.rows[row] = {FLT_MAX, 0, 0, -1};
    return;
  }
  const int number = job.order[span.first + row];
  const RowToken own(p, number);
  const char* const hidden = fo_nested_row(&p.input, number);
  // A target that is no class gives NaN, and any class can stand in for its shift.
  const int named = max(own.place, 0);
  Array<float, 2> dots = {};
  for_each_pack(p, [&](int column) {
    Values values;
    read_values(p.input_packs, hidden + column * p.input.matrix.column_step, low_bits(kPack),
                values);
    const auto state = Pack<BFloat, kPack>::rounding([&](int v) { return values[0][v]; });
    store(at_bf16(job.states, row, column), state);
    const auto dot_with = [&](const auto& other) {
      return fold<kPack>(Add(), [&](int v) { return state[v] * other[v]; });
    };
    dots.item[0] += dot_with(load_bf16(job.weight, named, column));
    if (job.weight_mass) dots.item[1] += dot_with(load_fp32(job.weight_mass + column));
  });
  WarpTeam{1, FO_WARP}.all_reduce(dots, Add());
  if (!leads) return;
  const float logit = dots.item[0] + (job.bias ? job.bias[named] : 0);
  job.logits[row] = {logit, dots.item[1] + job.status->bias_mass};
  float slope;
  const float score = R::fo_score(&p.rules, own.token.scale, logit, &slope);
  fo_head_row result = {MaxRest<float>::finite(score), 1, 0, own.place};
  if (!job.sums) {
    const R::fo_token_map map = R::fo_make_map(&p.rules, own.cursor.at, own.token, own.stats(p));
    result = {map.max, map.flat * job.scale, map.slope * job.scale, own.place};
  }
  job.rows[row] = result;
}

// Merges the sums of a row's tiles into its token's partial state.
template <bool kEntropy>
FO_KERNEL(4)
void close_rows_kernel(FO_PARAMS(RowParams) p) {
  using State = MomentState<float, kEntropy>;
  constexpr int kLanes = FO_MAX_THREADS / kRowsABlock, kInFlight = 4;
  const fo_head_job& job = p.job;
  const int row = blockIdx.x * kRowsABlock + threadIdx.x % kRowsABlock;
  const int tiles = fo_tiles_over(job.classes, FO_LOGITS_WIDTH);
  wait_for_earlier_kernels();
  const fo_span span = fo_head_span(&job);
  if (int(blockIdx.x) * kRowsABlock >= span.rows) return;
  State others[] = {State::empty()};
  FO_NO_UNROLL for (int first = threadIdx.x / kRowsABlock; first < tiles;
                    first += kInFlight * kLanes) {
    State parts[kInFlight];
    FO_UNROLL for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = (first + i * kLanes) * job.states.rows + row;
      parts[i] = State::empty();
      if (first + i * kLanes < tiles)
        parts[i] = {{job.sums[at].max, job.sums[at].sum, kEntropy ? job.moments[at] : 0, 0}};
    }
    FO_UNROLL for (const State& part : parts) others->merge(part);
  }
  State::unite(others, {kRowsABlock, FO_MAX_THREADS});
  if (threadIdx.x >= kRowsABlock || row >= span.rows) return;

  const RowToken own(p, job.order[span.first + row]);
  const fo_head_logits logits = job.logits[row];
  const float score = R::fo_target_score(&p.rules, own.token, logits.target, others);
  if (job.class_weights) {
    const float weight = own.token.weight;
    others->mass = job.status->mass - weight;
    const float total =
        logits.total == -INFINITY ? logits.total : logits.total - weight * logits.target;
    others->moment = total * job.scale - others->mass * others->max;
  }
  R::fo_write_partial(&p.rules, own.cursor.at, own.token, *others, score, 0, 1);
  if (others->max > job.rows[row].shift) {
    job.rows[row].shift = others->max;
    set_bits(&job.status->overflowed, uint64_t(1) << row / FO_BAND);
  }
}

// A row of the logits' gradient is factor * E, less share * each class's weight, plus `target` at
// its target.
struct RowGradient {
  float factor, share, target;

  FO_DEVICE RowGradient(const RowParams& p, const RowToken& own, int row) {
    const R::fo_token_map map = R::fo_make_map(&p.rules, own.cursor.at, own.token, own.stats(p));
    factor = p.job.slopes ? 1 : map.flat * p.job.scale;
    share = map.share * p.job.scale;
    target = 0;
    if (own.place < 0) return;
    float slope;
    target = share * own.token.weight + R::fo_picked_gradient(&p.rules, own.cursor.at, own.token,
                                                              &map, own.token.target,
                                                              p.job.logits[row].target, 0, &slope);
  }
};

FO_DEVICE void write_input_gradient(const RowParams& p, int row, int number, int place,
                                    const RowGradient& gradient) {
  const fo_head_job& job = p.job;
  const fo_tiling tiling = pull_tiling(job, p.plan);
  const float* const pulls =
      reinterpret_cast<const float*>(job.pulls.data) + int64_t(row) * job.hidden;
  const int64_t split_step = int64_t(tiling.bands) * FO_BAND * job.hidden;
  for_each_pack(p, [&](int column) {
    Values sums = {};
    for (int split = 0; split < tiling.splits; ++split) {
      const auto part = load_fp32(pulls + split * split_step + column);
      FO_UNROLL for (int v = 0; v < kPack; ++v) sums[0][v] += part[v];
    }
    const auto weight = load_bf16(job.weight, max(place, 0), column);
    FO_UNROLL for (int v = 0; v < kPack; ++v) sums[0][v] =
        sums[0][v] * gradient.factor + gradient.target * weight[v];
    if (job.weight_mass) {
      const auto mass = load_fp32(job.weight_mass + column);
      FO_UNROLL for (int v = 0; v < kPack; ++v) sums[0][v] -= gradient.share * mass[v];
    }
    write_values(
        p.gradient_packs,
        job.of_input.data + number * job.of_input.row_step + column * job.of_input.column_step,
        low_bits(kPack), sums);
  });
}

// Puts the target's entry into E, and the row's factor into its hidden state.
FO_DEVICE void weigh_row(const RowParams& p, int row, int place, const RowGradient& gradient) {
  const fo_head_job& job = p.job;
  // Where two upstream gradients cancel, the factor is 0 and the target's gradient is not.
  const float least = fmax(fabs(gradient.target), fabs(gradient.share)) * 0x1p-80F;
  float factor = fabs(gradient.factor) < least ? least : gradient.factor;
  const BFloat entry = round_to<BFloat>(factor == 0 ? 0 : gradient.target / factor);
  // The entry is the row's largest, so the others had better bear its rounding.
  if (!job.slopes && fabs(widen(entry)) >= FLT_MIN) factor = gradient.target / widen(entry);
  if (threadIdx.x % FO_WARP == 0) {
    if (place >= 0) store(at_bf16(job.exponentials, row, place), entry);
    job.factors[row] = factor;
    if (job.shares) job.shares[row] = factor == 0 ? 0 : gradient.share / factor;
  }
  for_each_pack(p, [&](int column) {
    const auto state = load_bf16(job.states, row, column);
    store(at_bf16(job.states, row, column),
          Pack<BFloat, kPack>::rounding([&](int v) { return state[v] * factor; }));
  });
}

// Each chunk also takes its share of the ignored tokens, whose gradient is 0.
FO_KERNEL(3) void finish_rows_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = row_of_warp();
  wait_for_earlier_kernels();
  const fo_span span = fo_head_span(&job);
  const int64_t ignored = job.status->counted + job.index * job.states.rows + row;
  if (job.of_input.data && ignored < p.units) {
    char* const to = job.of_input.data + job.order[ignored] * job.of_input.row_step;
    for_each_pack(p, [&](int column) {
      const Values zeros = {};
      write_values(p.gradient_packs, to + column * job.of_input.column_step, low_bits(kPack),
                   zeros);
    });
  }
  if (row >= span.rows) {
    if (job.factors) job.factors[row] = 0;
    if (job.shares) job.shares[row] = 0;
    return;
  }
  const int number = job.order[span.first + row];
  const RowToken own(p, number);
  const RowGradient gradient(p, own, row);
  if (job.of_input.data) write_input_gradient(p, row, number, own.place, gradient);
  if (job.factors) weigh_row(p, row, own.place, gradient);
}

// Smoothing's part of the bias's gradient. Each block adds up the rows' shares for itself.
FO_KERNEL(4) void share_bias_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  float total = 0;
  wait_for_earlier_kernels();
  for (int row = threadIdx.x; row < job.states.rows; row += FO_MAX_THREADS)
    total += job.shares[row] * job.factors[row];
  total = Team{1, FO_MAX_THREADS}.all_reduce(total, Add());
  const int own = blockIdx.x * FO_MAX_THREADS + threadIdx.x;
  if (own < job.classes) job.bias_sum[own] -= total * job.class_weights[own];
}

inline Operand packs_of(const fo_matrix& matrix, uint64_t other_steps) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_step | other_steps;
  const bool is_aligned =
      matrix.column_step == fo_itemsize(matrix.dtype) && bits % FO_VECTOR_BYTES == 0;
  return {nullptr, 0, matrix.column_step, matrix.dtype, is_aligned ? FO_CONTIGUOUS : FO_STRIDED};
}

template <auto kKernel>
bool start(int64_t blocks, const fo_head& head, const fo_launch& where, fo_error* error) {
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
  return start<kKernel>(head->job.states.rows / kRowsABlock, *head, *where, error);
}

bool list_tokens(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start<list_tokens_kernel>(1, *head, *where, error);
}

bool close_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  return (head->job.moments ? on_rows<close_rows_kernel<true>>
                            : on_rows<close_rows_kernel<false>>)(head, where, error);
}

bool share_bias(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start<share_bias_kernel>(fo_ceil_div(head->job.classes, FO_MAX_THREADS), *head, *where,
                                  error);
}

}  // namespace fo

#ifndef __CUDA_ARCH__
const fo_head_steps fo_cuda_head = {fo::list_tokens,
                                    fo::on_rows<fo::open_rows_kernel>,
                                    fo::make_exponentials,
                                    fo::close_rows,
                                    fo::repeat_exponentials,
                                    fo::make_pulls,
                                    fo::on_rows<fo::finish_rows_kernel>,
                                    fo::add_to_weight_sum,
                                    fo::share_bias};
#endif
