// The fused head's own steps against soft targets: see csrc/ops/linear/soft/fused.c.
#include <main_loop.cuh>

#include "ops/linear/hopper/rows.cuh"
#include "ops/linear/hopper/scores.cuh"

namespace fo {

FO_KERNEL(4) void name_rows_kernel(FO_PARAMS(RowParams) p) {
  const fo_head_job& job = p.job;
  const int row = blockIdx.x * FO_BAND + threadIdx.x;
  wait_for_earlier_kernels();
  const fo_span span = fo_chunk_span(job.status->counted, job.most_bands, job.index);
  if (blockIdx.x == 0) open_chunk(p, span);
  job.rows[row].token = row < span.rows ? job.order[span.first + row] : -1;
}

bool name_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  static_assert(FO_BAND == FO_MAX_THREADS);
  return start_rows<name_rows_kernel>(head->job.most_bands, *head, *where, error);
}

struct Logits {
  static constexpr int kWidth = FO_LOGITS_WIDTH;
  using Sums = float[kWidth / 2];
  fo_head_job job;
  int group;

  FO_DEVICE fo_tiling tiling() const {
    const int left = max(job.status->span.bands - job.first_band, 0);
    return {min(left, int(job.stored_logits.rows) / FO_BAND),
            fo_tiles_over(job.classes, kWidth),
            fo_tiles_over(job.hidden, FO_STEP),
            1,
            group,
            0};
  }

  FO_DEVICE bool starts_sums() const { return job.bias; }

  FO_DEVICE NothingHeld start(const Place& place, Sums& sums) const {
    if (starts_sums()) start_with_bias(job, place, sums);
    return {};
  }

  template <class Writer>
  FO_DEVICE void finish(const Place& place, Sums& sums, Writer& writer, NothingHeld) const {
    writer.template write_fp32<kWidth>(place.warp_row, place.first_column, false,
                                       [&](int i) { return sums[i]; });
    if (job.stored_sums.data) leave_sums(place, sums);
  }

  // They spare the loss one of its reads.
  FO_DEVICE void leave_sums(const Place& place, Sums& z) const {
    if (const int end = job.classes - place.column(0); end < kWidth) {
      FO_UNROLL for (int i = 0; i < kWidth / 2; ++i) z[i] =
          Place::offset_of(i) < end ? z[i] : -INFINITY;
    }
    Pair best, rest = {}, ties = {};
    FO_UNROLL for (int h = 0; h < 2; ++h) best.item[h] =
        fold<kWidth / 4>(Larger(), [&](int i) { return z[Place::sum_at(h, i)]; });
    best = across_quad(best, Larger());
    const float binary_rate = job.rate * 1.4426950408889634F;
    FO_UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      const int h = Place::half_of(i);
      const float term = exp2_approx((z[i] - best.item[h]) * binary_rate);
      if (z[i] == best.item[h]) {
        ties.item[h] += 1;
      } else {
        rest.item[h] += term;
      }
    }
    rest = across_quad(rest, Add()), ties = across_quad(ties, Add());
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      char* const row = job.stored_sums.data + place.row(h) * job.stored_sums.row_step;
      if (threadIdx.x % 4 == 0)
        store(row + place.column_tile * sizeof(Pair),
              Pair{{best.item[h], rest.item[h] + (ties.item[h] - 1)}});
    }
  }
};

bool make_logits(const fo_head* head, const fo_launch* where, fo_error* error) {
  const fo_head_job& job = head->job;
  return launch_product<ProductShape<Logits::kWidth, true, false, false>>(
      {job.states, job.weight, job.stored_logits, 0}, Logits{job, head->plan.logits_group},
      {head->plan.workers}, *where, error);
}

FO_KERNEL(3) void deliver_pulls_kernel(FO_PARAMS(RowParams) p) {
  const int row = row_of_warp();
  wait_for_earlier_kernels();
  if (row >= p.job.status->span.rows) return;
  const RowPulls pulls(p.job, row);
  for_each_pack(p, [&](int column) {
    Values sums = {};
    pulls.add_to(sums, column);
    write_input_pack(p, p.job.rows[row].token, column, sums);
  });
}

bool deliver_pulls(const fo_head* head, const fo_launch* where, fo_error* error) {
  return on_rows<deliver_pulls_kernel>(head, where, error);
}

}  // namespace fo
