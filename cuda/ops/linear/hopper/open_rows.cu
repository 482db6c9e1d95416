// Before the fused head's first product: each row's hidden state, and its shift.
#include "ops/linear/hopper/rows.cuh"

namespace fo {

FO_DEVICE void open_spare_row(const RowParams& p, int row) {
  for_each_pack(
      p, [&](int column) { store(at_bf16(p.job.states, row, column), Pack<BFloat, kPack>()); });
  p.job.rows[row] = {FLT_MAX, 1, -1, -1};
  p.job.maps[row] = {};
}

// Also gives the logit of the class `named`, and smoothing's total.
FO_DEVICE fo_head_logits stage_state(const RowParams& p, int row, int number, int named) {
  const fo_head_job& job = p.job;
  const char* const hidden = fo_nested_row(&p.input, number);
  Array<float, 2> dots = {};
  for_each_pack(p, [&](int column) {
    Values values;
    read_values(p.input_packs, hidden + column * p.input.matrix.column_step, low_bits(kPack),
                values);
    const auto state = Pack<BFloat, kPack>::rounding([&](int v) { return values[0][v]; });
    store(at_bf16(job.states, row, column), state);
    dots.item[0] += dot_of_packs(state, load_bf16(job.weight, named, column));
    if (job.weight_mass) dots.item[1] += dot_of_packs(state, load_fp32(job.weight_mass + column));
  });
  WarpTeam{1, FO_WARP}.all_reduce(dots, Add());
  return {dots.item[0] + (job.bias ? job.bias[named] : 0), dots.item[1] + job.status->bias_mass, 0};
}

// Until the stats are known, a row's shift is its target's score. Where the target is not here, the
// first class stands in, which on a shard is usual and lies far below the best.
FO_DEVICE float first_shift(const RowParams& p, const RowToken& own, float logit) {
  float slope;
  const float score = R::fo_score(&p.rules, own.token.scale, logit, &slope);
  const float guess = score + float(FO_FARTHEST_ABOVE_SHIFT);
  const float foreign = p.job.softcap == 0 ? guess : fmin(guess, p.job.softcap);
  return MaxRest<float>::finite(p.job.is_shard && own.place < 0 ? foreign : score);
}

FO_KERNEL(4) void open_rows_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = row_of_warp();
  const bool leads = threadIdx.x % FO_WARP == 0;
  wait_for_earlier_kernels();
  const fo_span span = fo_chunk_span(job.status->counted, job.most_bands, job.index);
  if (blockIdx.x == 0) open_chunk(p, span);
  if (row >= span.bands * FO_BAND) return;
  if (row >= span.rows) return open_spare_row(p, row);
  const int number = job.order[span.first + row];
  const RowToken own(p, number);
  const fo_head_logits logits = stage_state(p, row, number, max(own.place, 0));
  if (!leads) return;
  job.logits[row] = logits;
  const R::fo_token_map map = job.sums ? R::fo_token_map() : own.map(p);
  job.maps[row] = {map.flat, map.slope, map.share};
  job.rows[row] = {job.sums ? first_shift(p, own, logits.target) : map.max, own.token.scale,
                   own.place, number};
}

bool open_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  return on_rows<open_rows_kernel>(head, where, error);
}

}  // namespace fo
