// Launches merge_attention and its gradient.
#include "ops/merge/backward.cuh"
#include "ops/merge/forward.cuh"

namespace fo {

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
    if (!launch<write_table_kernel>(piece, {1, FO_MAX_THREADS, 0, 1, false}, where, error))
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
                         job.ndim > 1 ? UINT64_MAX / uint64_t(job.table[0]) : 0,
                         plan.aligned,
                         job.in_place,
                         Real(job.log2_base),
                         job.inputs,
                         job.merged,
                         job.gradients,
                         static_cast<const int64_t*>(where.workspace),
                         {}};
  if (!p.spilled) memcpy(p.table, job.table, job.words * sizeof(int64_t));
  const LaunchShape shape = {plan.blocks, plan.threads, plan.shared_bytes, 1, plan.early_launch};
  if (job.op.is_gradient)
    return launch<merge_attention_backward_kernel<Row>>(p, shape, where, error);
  if constexpr (Row::kWidth == 8) {
    if (job.parts > 2) return launch<merge_attention_kernel<Row, 4>>(p, shape, where, error);
  }
  return launch<merge_attention_kernel<Row, 2>>(p, shape, where, error);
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
