// Between the fused head's gradient products: each row's factor, and the gradients of its own.
#include "ops/linear/hopper/rows.cuh"

namespace fo {

// The gradient of a row's scaled logits is factor * E, less share * each class's weight, plus
// `target` at its target.
struct RowGradient {
  float factor, share, target = 0;

  FO_DEVICE RowGradient(const RowParams& p, const RowToken& own, int row) {
    const fo_head_job& job = p.job;
    const R::fo_token_map map = own.map(p);
    factor = job.is_whole ? 1 : map.flat * exponential(job.rows[row].shift - map.max);
    share = job.weight_mass ? map.share : 0;
    if (own.place < 0) return;
    float slope;
    const float score = R::fo_score(&p.rules, own.token.scale, job.logits[row].target, &slope);
    target = R::fo_named_gradient(&map, score, true, own.later_upstream(p, own.token.target));
    if (job.class_weights && !job.weight_mass)
      target = R::fo_smoothed(&map, target, own.token.weight);
    target *= slope;
  }
};

FO_DEVICE void write_input_gradient(const RowParams& p, int row, const fo_head_row& own,
                                    const RowGradient& gradient) {
  const fo_head_job& job = p.job;
  const RowPulls pulls(job, row);
  for_each_pack(p, [&](int column) {
    const auto weight = load_bf16(job.weight, max(own.target, 0), column);
    Values sums = {};
    pulls.add_to(sums, column);
    const auto mass = job.weight_mass ? load_fp32(job.weight_mass + column) : Pack<float, kPack>();
    FO_UNROLL for (int v = 0; v < kPack; ++v) {
      sums[0][v] = own.scale * (sums[0][v] * gradient.factor + gradient.target * weight[v] -
                                gradient.share * mass[v]);
    }
    write_input_pack(p, own.token, column, sums);
  });
}

FO_DEVICE float scale_gradient(const fo_head_job& job, int row, const RowGradient& gradient) {
  constexpr int kInFlight = 16;
  const int tiles = fo_tiles_over(job.classes, FO_LOGITS_WIDTH);
  float sum = 0;
  FO_NO_UNROLL for (int first = threadIdx.x % FO_WARP; first < tiles;
                    first += kInFlight * FO_WARP) {
    sum += fold<kInFlight>(Add(), [&](int i) {
      const int tile = first + i * FO_WARP;
      return tile < tiles ? job.fields[FO_TILE_SCALE_TERM][tile_slot(job, tile, row)] : 0;
    });
  }
  const fo_head_logits logits = job.logits[row];
  return gradient.factor * sum_in_warp(sum) + logits.scale_term +
         R::fo_scale_term(gradient.target, logits.target) -
         R::fo_scale_term(gradient.share, logits.total);
}

FO_DEVICE void write_factor(const fo_head_job& job, int row, float factor, float share) {
  if (job.shares) job.shares[row] = share;
  if (!job.bias_sum) return;
  const float rest = fabs(factor) < FLT_MAX ? factor - widen(round_to<BFloat>(factor)) : 0;
  store(at_bf16(job.states, row, job.hidden), Pack<BFloat, kPack>::rounding([&](int v) {
          return v == 0 ? factor : v == 1 ? rest : 0;
        }));
}

// Puts the target's entry into E, and the row's factor into its hidden state.
FO_DEVICE void weigh_row(const RowParams& p, int row, const fo_head_row& own,
                         const RowGradient& gradient) {
  const fo_head_job& job = p.job;
  // Where two upstream gradients cancel, the factor is 0 and the target's gradient is not.
  const float least = fmax(fabs(gradient.target), fabs(gradient.share)) * 0x1p-80F;
  float factor = fabs(gradient.factor) < least ? least : gradient.factor;
  const BFloat entry = round_to<BFloat>(factor == 0 ? 0 : gradient.target / factor);
  // The entry is the row's largest, so the others had better bear its rounding. For the bias they
  // bear it all. Beside the states' own, that could put a class's gradient off by over 1e-2.
  const bool bears = !job.is_whole && fabs(widen(entry)) >= FLT_MIN;
  const float for_bias = bears ? gradient.target / widen(entry) : factor;
  if (bears) factor += (for_bias - factor) / 2;
  const float scaled = factor * own.scale;
  if (threadIdx.x % FO_WARP == 0) {
    if (own.target >= 0) store(entry_of_e(job, row, own.target), entry);
    write_factor(job, row, for_bias * own.scale, factor == 0 ? 0 : gradient.share / factor);
  }
  if (!job.weight_sum.data) return;
  for_each_pack(p, [&](int column) {
    const auto state = load_bf16(job.states, row, column);
    store(at_bf16(job.states, row, column),
          Pack<BFloat, kPack>::rounding([&](int v) { return state[v] * scaled; }));
  });
}

FO_DEVICE void write_scale_gradient(const RowParams& p, int number, float gradient) {
  if (threadIdx.x % FO_WARP == 0)
    R::fo_write_scale_gradient(&p.rules, find_token(p, number).at, gradient);
}

// Each chunk also takes its share of the ignored tokens, whose gradient is 0.
FO_DEVICE void finish_ignored_token(const RowParams& p, int row) {
  const fo_head_job& job = p.job;
  const int64_t place = job.status->counted + job.index * job.states.rows + row;
  if (place >= job.end_token - job.first_token) return;
  const int number = job.order[place];
  const Values zeros = {};
  if (job.of_input.data)
    for_each_pack(p, [&](int column) { write_input_pack(p, number, column, zeros); });
  if (job.fields[FO_TILE_SCALE_TERM]) write_scale_gradient(p, number, 0);
}

FO_KERNEL(3) void finish_rows_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = row_of_warp();
  wait_for_earlier_kernels();
  finish_ignored_token(p, row);
  if (row >= job.status->span.rows) return write_factor(job, row, 0, 0);
  const fo_head_row own = job.rows[row];
  const RowGradient gradient(p, RowToken(p, own.token), row);
  if (job.of_input.data) write_input_gradient(p, row, own, gradient);
  if (job.fields[FO_TILE_SCALE_TERM])
    write_scale_gradient(p, own.token, scale_gradient(job, row, gradient));
  if (job.weighted.data) weigh_row(p, row, own, gradient);
}

bool finish_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  return on_rows<finish_rows_kernel>(head, where, error);
}

}  // namespace fo
