// The fused head's two gradient products.
#include <main_loop.cuh>

#include "ops/linear/hopper/head.cuh"

namespace fo {

// E times the weight. Each part of the depth leaves its own sums, which are added in order later.
template <int kWidth>
struct Pulls {
  using Shape = ProductShape<kWidth, false, false, true>;
  fo_head_job job;
  fo_head_plan plan;

  FO_DEVICE fo_tiling tiling() const { return pull_tiling(job, plan); }

  FO_DEVICE void start(const Place&, float (&)[kWidth / 2]) const {}

  template <class Writer>
  FO_DEVICE void finish(const Place& place, const float (&sums)[kWidth / 2], Writer& writer) const {
    const int row = place.split * fo_head_span(&job).bands * FO_BAND + place.warp_row;
    writer.template write_fp32<kWidth>(row, place.first_column, false,
                                       [&](int i) { return sums[i]; });
  }

  Matrices matrices() const { return {job.exponentials, job.weight, job.pulls}; }
};

// E's transpose times the weighted hidden states. Chunks add to it one after another, so the bits
// repeat.
template <int kWidth>
struct WeightSum {
  using Shape = ProductShape<kWidth, kWidth == 192, true, true>;
  fo_head_job job;
  fo_head_plan plan;

  FO_DEVICE fo_tiling tiling() const {
    const fo_span span = fo_head_span(&job);
    return {span.bands > 0 ? fo_tiles_over(job.classes, FO_BAND) : 0,
            fo_tiles_over(job.hidden, kWidth),
            max(fo_tiles_over(span.rows, FO_STEP), 1),
            1,
            plan.weight_group,
            0};
  }

  FO_DEVICE void start(const Place& place, float (&sums)[kWidth / 2]) const {
    if (!job.class_weights) return;
    const float weights[] = {-job.class_weights[place.row(0)], -job.class_weights[place.row(1)]};
    FO_UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      if (place.column(i) < job.hidden)
        sums[i] = weights[Place::half_of(i)] * job.states_mass[place.column(i)];
    }
  }

  template <class Writer>
  FO_DEVICE void finish(const Place& place, const float (&sums)[kWidth / 2], Writer& writer) const {
    const auto sum_at = [&](int i) { return sums[i]; };
    if (job.weight_sum.dtype == FO_F32) {
      writer.template write_fp32<kWidth>(place.warp_row, place.first_column, job.index > 0, sum_at);
    } else {
      writer.template write_bf16<kWidth>(place.warp_row, place.first_column, job.index > 0, sum_at);
    }
  }

  Matrices matrices() const { return {job.exponentials, job.states, job.weight_sum}; }
};

template <template <int> class Epilogue>
bool start(int width, const fo_head& head, const fo_launch& where, fo_error* error) {
  const auto with = [&](auto epilogue) {
    return launch_product<typename decltype(epilogue)::Shape>(epilogue.matrices(), epilogue,
                                                              head.plan.workers, where, error);
  };
  if (width == 192) return with(Epilogue<192>{head.job, head.plan});
  if (width == 224) return with(Epilogue<224>{head.job, head.plan});
  return with(Epilogue<256>{head.job, head.plan});
}

bool make_pulls(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start<Pulls>(head->plan.pull_width, *head, *where, error);
}

bool add_to_weight_sum(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start<WeightSum>(head->plan.weight_width, *head, *where, error);
}

}  // namespace fo
