// merge_attention and its gradient. Parts are (rows, head) values with (rows) LSEs.
#include "merge_rows.cuh"
#include "team.cuh"

namespace fo {

// A weighted sum of values, and its weights' sum, both as multiples of base^max.
template <class Row>
struct Blend {
  using Real = typename Row::Real;
  Real max = -MaxSum<Real>::kHighest;
  Real sum = 0;
  typename Row::Values values = {};

  FO_DEVICE void restate(const MergeParams<Real>& p, Real top) {
    const Real factor = weight_of(p, max, top);
    Row::for_each([&](int k, int v) { values[k][v] *= factor; });
    sum *= factor;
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
      row.read_part(at, shares[i]);
      lses[i] = row.read_part_lse(at);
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
    }
  }

  FO_DEVICE void unite(const MergeParams<Real>& p, const Team& team) {
    Array<Real, 1> one = {max};
    team.all_reduce(one, Larger());
    restate(p, one.item[0]);
    one = {sum};
    team.all_reduce(one, Add());
    sum = one.item[0];
    auto all = same_bits<Array<Real, FO_MERGE_SHARE>>(values);
    team.all_reduce(all, Add());
    memcpy(values, all.item, sizeof values);
  }
};

template <class Row, int kBatch>
FO_KERNEL(!Row::kUniform ? 2 : (kBatch == 2 ? 6 : 5) - Row::kDepth)
void merge_kernel(FO_PARAMS(MergeParams<typename Row::Real>) p) {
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
    row.write_lse(result, blend.max + log(blend.sum) * reciprocal(log_base));
  }
}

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
template <class Row, int kBatch>
FO_KERNEL(Row::kUniform ? 3 : 2)
void merge_backward_kernel(FO_PARAMS(MergeParams<typename Row::Real>) p) {
  using Real = typename Row::Real;
  const WarpTeam team = {1, p.head_lanes};
  const int lane = threadIdx.x & (team.span - 1);
  const int64_t index =
      int64_t(blockIdx.x) * p.rows_a_block + (threadIdx.x * p.lanes_inverse >> 16);
  const bool exists = index < p.rows;
  wait_for_earlier_kernels();
  Row row(p, index, lane);
  const Place upstream = row.locate(p.merged, 0);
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
        if (p.gradients.has_lse) row.read_part(at, shares[i]);
        lses[i] = row.read_part_lse(at);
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
        row.write(row.locate(p.gradients, batch + i), gradient);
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
        row.write_lse(row.locate(p.gradients, batch + i), dots.item[i]);
    }
  }

  if (!exists || !p.gradients.has_lse) return;
  FO_NO_UNROLL for (int part = lane; part < p.parts; part += team.span) {
    const Place at = row.locate(p.gradients, part);
    const Real lse = row.read_part_lse(row.locate_part(part));
    Real gradient = 0;
    if (!is_empty(lse)) {
      const Real pull = (row.read_lse(at) - mean) * p.log2_base * Real(0.6931471805599453);
      gradient = weight_of(p, lse, total.max) * total.sum * (pull + row.read_lse(upstream));
    }
    row.write_lse(at, gradient);
  }
}

// A graph can capture a kernel's arguments, but not a copy from memory that the host then frees.
struct TablePiece {
  int64_t* to;
  int count;
  int64_t words[480];
};

FO_KERNEL(1) void write_table_kernel(FO_PARAMS(TablePiece) piece) {
  for (int i = threadIdx.x; i < piece.count; i += blockDim.x) piece.to[i] = piece.words[i];
}

namespace {

bool write_table(const fo_merge_job& job, const fo_launch& where, fo_error* error) {
  TablePiece piece = {};
  for (int first = 0; first < job.words; first += piece.count) {
    piece.to = static_cast<int64_t*>(where.workspace) + first;
    piece.count = int(fo_min(job.words - first, sizeof piece.words / sizeof(int64_t)));
    memcpy(piece.words, job.table + first, piece.count * sizeof(int64_t));
    if (!launch<write_table_kernel>(piece, {1, FO_MAX_THREADS, 0, 1, false, false}, where, error))
      return false;
  }
  return true;
}

template <class Real, class Element>
bool start(const fo_merge_job& job, const fo_merge_plan& plan, const fo_launch& where,
           fo_error* error) {
  using Row = MergeRow<Real, Element>;
  MergeParams<Real> p = {job.rows,
                         job.head,
                         job.ndim,
                         job.parts,
                         plan.head_lanes,
                         plan.part_lanes,
                         plan.splits,
                         plan.rows_a_block,
                         fo_floor_log2(plan.threads / plan.part_lanes),
                         uint32_t(fo_ceil_div(1 << 16, plan.head_lanes)),
                         plan.aligned,
                         job.in_place,
                         Real(job.log2_base),
                         job.inputs,
                         job.merged,
                         job.gradients,
                         static_cast<const int64_t*>(where.workspace),
                         {}};
  if (!p.spilled) memcpy(p.table, job.table, job.words * sizeof(int64_t));
  const LaunchShape shape = {plan.blocks, plan.threads, plan.shared_bytes,
                             1,           false,        plan.early_launch};
  if constexpr (Row::kUniform) {
    if (job.parts > 2 && job.backward)
      return launch<merge_backward_kernel<Row, sizeof(Element) == 2 ? 4 : 2>>(p, shape, where,
                                                                              error);
    if (job.parts > 2) return launch<merge_kernel<Row, 4>>(p, shape, where, error);
  }
  return job.backward ? launch<merge_backward_kernel<Row, 2>>(p, shape, where, error)
                      : launch<merge_kernel<Row, 2>>(p, shape, where, error);
}

}  // namespace
}  // namespace fo

bool fo_cuda_merge(const fo_merge_job* job, const fo_merge_plan* plan, const fo_launch* where,
                   fo_error* error) {
  using namespace fo;
  if (where->workspace && !write_table(*job, *where, error)) return false;
  if (plan->access == FO_WIDE) return start<double, void>(*job, *plan, *where, error);
  if (plan->access == FO_GENERAL) return start<float, void>(*job, *plan, *where, error);
  const int64_t dtype = job->table[job->inputs.layout + FO_VALUES_DTYPE];
  if (dtype == FO_F16) return start<float, Half>(*job, *plan, *where, error);
  if (dtype == FO_BF16) return start<float, BFloat>(*job, *plan, *where, error);
  return start<float, float>(*job, *plan, *where, error);
}
