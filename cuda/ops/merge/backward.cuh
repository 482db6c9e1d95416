// merge_attention's gradient: part of a warp takes a row.
#pragma once

#include "device/team.cuh"
#include "ops/merge/rows.cuh"

namespace fo {

// The maximum of a row's LSEs, and the reciprocal of their weights' sum. Lanes share the parts.
template <class Row, class Real>
FO_DEVICE MaxSum<Real> normaliser(const MergeParams<Real>& p, const Row& row, const WarpTeam& team,
                                  int lane, int parts) {
  Array<Real, 1> top = {-MaxSum<Real>::kHighest};
  Array<Real, 1> sum = {0};
  const auto for_each_lse = [&](auto visit) {
    FO_NO_UNROLL for (int part = lane; part < parts; part += team.span) {
      const Real lse = row.read_part_lse(row.locate_part(part));
      if (!is_empty(lse)) visit(lse);
    }
  };
  for_each_lse([&](Real lse) { top.item[0] = fmax(top.item[0], lse); });
  team.all_reduce(top, Larger());
  for_each_lse([&](Real lse) { sum.item[0] += weight_of(p, lse, top.item[0]); });
  team.all_reduce(sum, Add());
  return {top.item[0], reciprocal(sum.item[0])};
}

// With w a part's weight and G the output's upstream gradient, the part's values get w * G, and its
// LSE gets w * ((G . values - their weighted mean) * ln(base) + the LSE's upstream gradient).
// The mean is known only after the last part, so each dot product waits in its LSE's gradient.
template <class Row>
FO_KERNEL(Row::kDepth == 2 && Row::kUniform ? 3 : 2)
void merge_attention_backward_kernel(FO_PARAMS(MergeParams<typename Row::Real>) p) {
  using Real = typename Row::Real;
  constexpr int kBatch = 2;
  const WarpTeam team = {1, p.head_lanes};
  const int lane = threadIdx.x & (team.span - 1);
  const int64_t index =
      int64_t(blockIdx.x) * p.rows_a_block + (threadIdx.x * p.lanes_inverse >> 16);
  const bool exists = index < p.rows;
  wait_for_earlier_kernels();
  Row row(p, index, lane);
  const Place upstream = row.locate(p.merged, 0);
  const Offsets gradients = row.offsets(p.gradients.layout);
  // The weights come first, so what follows them is asked for now.
  row.start_round(0, exists);
  row.prefetch_values(upstream);
  if (exists && p.gradients.has_lse) {
    prefetch(upstream.lse);
    for (int part = 0; part < min(p.parts, kBatch); ++part)
      row.prefetch_values(row.locate_part(part));
  }
  const MaxSum<Real> total = normaliser(p, row, team, lane, exists ? p.parts : 0);

  Real mean = 0;
  FO_NO_UNROLL for (int batch = 0; batch < p.parts; batch += kBatch) {
    Real lses[kBatch];
    Array<Real, kBatch> dots = {};
    int64_t first = 0;
    FO_NO_UNROLL do {
      row.start_round(first, exists);
      typename Row::Share shares[kBatch] = {};
      FO_UNROLL for (int i = 0; i < kBatch; ++i) {
        lses[i] = -INFINITY;
        if (!exists || batch + i >= p.parts) continue;
        const Place at = row.locate_part(batch + i);
        lses[i] = row.read_part_lse(at);
        if (p.gradients.has_lse) row.read_part(at, shares[i]);
      }
      typename Row::Values pull;
      row.read(upstream, pull);
      FO_UNROLL for (int i = 0; i < kBatch; ++i) {
        if (batch + i >= p.parts) continue;
        Row::for_each([&](int k, int v) { dots.item[i] += pull[k][v] * shares[i].get(k, v); });
        if (!p.gradients.has_values) continue;
        const Real weight = weight_of(p, lses[i], total.max) * total.sum;
        typename Row::Values gradient;
        Row::for_each(
            [&](int k, int v) { gradient[k][v] = is_empty(lses[i]) ? 0 : weight * pull[k][v]; });
        row.write(row.locate(p.gradients, batch + i, gradients), gradient);
      }
      first += row.round_size();
    }
    while (first < p.head)
      ;
    if (!p.gradients.has_lse) continue;
    team.all_reduce(dots, Add());
    FO_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (is_empty(lses[i])) continue;
      mean += weight_of(p, lses[i], total.max) * total.sum * dots.item[i];
      if (((batch + i) & (team.span - 1)) == lane)
        row.write_lse(row.locate(p.gradients, batch + i, gradients), dots.item[i]);
    }
  }

  if (!exists || !p.gradients.has_lse) return;
  FO_NO_UNROLL for (int part = lane; part < p.parts; part += team.span) {
    const Place at = row.locate(p.gradients, part, gradients);
    const Real lse = row.read_part_lse(row.locate_part(part));
    Real gradient = 0;
    if (!is_empty(lse)) {
      const Real pull = (row.read_lse(at) - mean) * p.log2_base * Real(0.6931471805599453);
      gradient = weight_of(p, lse, total.max) * total.sum * (pull + row.read_lse(upstream));
    }
    row.write_lse(at, gradient);
  }
}

}  // namespace fo
