// merge_attention's forward pass. Parts are (rows, head) values with (rows) LSEs.
#pragma once

#include "device/team.cuh"
#include "ops/merge/rows.cuh"

namespace fo {

// A weighted sum of values, and its weights' sum, both as multiples of base^max.
template <class Row>
struct Blend {
  using Real = typename Row::Real;
  Real max = -MaxSum<Real>::kHighest;
  Real sum = 0;
  Real below = 0;  // the part of `sum` from LSEs below the largest, whose 1 would swallow it
  typename Row::Values values = {};

  FO_DEVICE void restate(const MergeParams<Real>& p, Real top) {
    const Real factor = weight_of(p, max, top);
    Row::for_each([&](int k, int v) { values[k][v] *= factor; });
    sum *= factor;
    if (top > max) below = sum;
    max = top;
  }

  // Takes kBatch of this lane's parts, from `first` on. All their loads are in flight together.
  template <int kBatch>
  FO_DEVICE void absorb(const MergeParams<Real>& p, const Row& row, int first) {
    Real lses[kBatch];
    typename Row::Share shares[kBatch];
    FO_UNROLL for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * p.part_lanes;
      lses[i] = -INFINITY;
      if (i > 0 && part >= p.parts) continue;
      const Place at = row.locate_part(part);
      lses[i] = row.read_part_lse(at);  // first, since values of a run-time dtype are waited for
      row.read_part(at, shares[i]);
    }
    Real top = max;
    FO_UNROLL for (const Real lse : lses) top = is_empty(lse) ? top : fmax(top, lse);
    if (first >= p.part_lanes) restate(p, top);
    max = top;
    FO_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (is_empty(lses[i])) continue;  // skipped, not weighted by zero: it may hold NaN
      const Real weight = weight_of(p, lses[i], top);
      Row::for_each([&](int k, int v) { values[k][v] += weight * shares[i].get(k, v); });
      sum += weight;
      if (lses[i] < top) below += weight;
    }
  }

  FO_DEVICE void unite(const MergeParams<Real>& p, const Team& team) {
    Array<Real, 1> one = {max};
    team.all_reduce(one, Larger());
    restate(p, one.item[0]);
    Array<Real, 2> sums = {sum, below};
    team.all_reduce(sums, Add());
    sum = sums.item[0];
    below = sums.item[1];
    auto all = same_bits<Array<Real, Row::kShare>>(values);
    team.all_reduce(all, Add());
    memcpy(values, all.item, sizeof values);
  }
};

template <class Row, int kBatch>
FO_KERNEL(!Row::kUniform              ? 2
          : kBatch * Row::kDepth <= 4 ? 4
                                      : 3)
void merge_attention_kernel(FO_PARAMS(MergeParams<typename Row::Real>) p) {
  using Real = typename Row::Real;
  const int slot = threadIdx.x & ((1 << p.slot_bits) - 1);
  const int part_lane = threadIdx.x >> p.slot_bits;
  const int row_in_block = slot * p.lanes_inverse >> 16;
  const int lane = slot - row_in_block * p.head_lanes;
  const unsigned row_block = p.splits > 1 ? blockIdx.x / p.splits : blockIdx.x;
  const int split = blockIdx.x - row_block * p.splits;
  const int64_t index = int64_t(row_block) * p.rows_a_block + row_in_block;
  const bool exists = row_in_block < p.rows_a_block && index < p.rows;
  wait_for_earlier_kernels();
  Row row(p, index, lane);

  Blend<Row> blend;
  Place result;
  int64_t first = int64_t(split) * row.round_size();
  FO_NO_UNROLL do {
    row.start_round(first, exists);
    blend = {};
    FO_NO_UNROLL for (int part = part_lane; exists && part < p.parts;
                      part += kBatch * p.part_lanes) {
      blend.template absorb<kBatch>(p, row, part);
    }
    if (p.part_lanes > 1) blend.unite(p, Team{1 << p.slot_bits, int(blockDim.x)});
    const Real norm = blend.sum == 0 ? 0 : reciprocal(blend.sum);
    Row::for_each([&](int k, int v) { blend.values[k][v] *= norm; });
    result = row.locate(p.merged, 0);
    if (part_lane == 0) row.write(result, blend.values);
    first += int64_t(p.splits) * row.round_size();
  }
  while (first < p.head)
    ;

  if (p.in_place)
    sync_block();  // or a part's LSE is replaced while another warp has yet to read it
  if (exists && lane == 0 && part_lane == 0 && split == 0) {
    const Real log_base = p.log2_base * Real(0.6931471805599453);
    const Real excess = blend.sum >= 1 && blend.sum < 2 ? blend.below : blend.sum - 1;
    row.write_lse(result, blend.max + log1p(excess) * reciprocal(log_base));
  }
}

}  // namespace fo
