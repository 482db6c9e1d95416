// The fused head's two gradient products.
#include <main_loop.cuh>

#include "ops/linear/hopper/running_sum.cuh"

namespace fo {

// E times the weight. Each part of the depth leaves its own sums, which are added in order later.
template <int kWidth>
struct Pulls {
  using Shape = ProductShape<kWidth, false, false, true>;
  fo_head_job job;
  fo_head_plan plan;

  FO_DEVICE fo_tiling tiling() const {
    fo_tiling tiling = fo_pull_tiling(&plan, job.status->span.bands, job.classes, job.hidden);
    tiling.splits = job.status->splits;
    return tiling;
  }

  FO_DEVICE bool starts_sums() const { return false; }
  FO_DEVICE NothingHeld start(const Place&, float (&)[kWidth / 2]) const { return {}; }

  template <class Writer>
  FO_DEVICE void finish(const Place& place, const float (&sums)[kWidth / 2], Writer& writer,
                        NothingHeld) const {
    const int row = place.split * job.status->span.bands * FO_BAND + place.warp_row;
    writer.template write_fp32<kWidth>(row, place.first_column, false,
                                       [&](int i) { return sums[i]; });
  }

  Matrices matrices() const {
    return {job.exponentials, job.weight, job.pulls, int(job.states.rows)};
  }
};

// E's transpose times the weighted hidden states. Chunks add to it one after another, so the bits
// repeat.
template <int kWidth>
struct WeightSum {
  using Shape = ProductShape<kWidth, kWidth <= FO_LOGITS_WIDTH, true, true>;
  using Sums = float[kWidth / 2];
  using Running = RunningSum<kWidth>;
  fo_head_job job;
  fo_head_plan plan;

  FO_DEVICE fo_tiling tiling() const {
    const fo_span span = job.status->span;
    return {span.bands > 0 ? fo_tiles_over(job.classes, FO_BAND) : 0,
            fo_tiles_over(int(job.weighted.columns), kWidth),
            max(fo_tiles_over(span.rows, FO_STEP), 1),
            1,
            plan.weight_group,
            0};
  }

  FO_DEVICE bool starts_sums() const { return job.states_mass; }

  // A running sum is read while the products run: into registers, where there are any to spare.
  FO_DEVICE auto start(const Place& place, Sums& sums) const {
    if (starts_sums()) start_with_smoothing(place, sums);
    const Running running(job, place);
    const bool reads = job.exponents && adds();
    if constexpr (Shape::kTurns) {
      if (reads) running.prefetch_all();
      return NothingHeld();
    } else {
      return typename Running::Rows{{running.read(0, reads), running.read(1, reads)}};
    }
  }

  template <class Writer, class Held>
  FO_DEVICE void finish(const Place& place, Sums& sums, Writer& writer, const Held& held) const {
    const int columns = int(job.weight_sum.columns) - place.first_column;
    if (job.bias_sum && columns < kWidth) add_to_bias(place, sums, columns);
    if (columns <= 0) return;
    if (job.exponents) {
      const bool is_last = job.is_last_range && job.status->span.is_last;
      const Running running(job, place);
      FO_UNROLL for (int h = 0; h < 2; ++h) {
        if constexpr (Shape::kTurns) {
          Running::add(h, running.read(h, adds()), sums);
        } else {
          Running::add(h, held.item[h], sums);
        }
      }
      shuffle_xor(shuffle_xor(0, 1),
                  2);  // or a lane writes over what its neighbour has yet to read
      if (!is_last) return running.replace_with(sums);
    }
    const auto sum_at = [&](int i) { return sums[i]; };
    const bool is_added = adds() && !job.exponents;
    if (job.weight_sum.dtype == FO_F32) {
      writer.template write_fp32<kWidth>(place.warp_row, place.first_column, is_added, sum_at);
    } else {
      writer.template write_bf16<kWidth>(place.warp_row, place.first_column, is_added, sum_at);
    }
  }

  Matrices matrices() const {
    return {job.exponentials, job.weighted, job.weight_sum, int(job.states.rows)};
  }

 private:
  FO_DEVICE bool adds() const { return job.first_token > 0 || job.index > 0; }

  FO_DEVICE void start_with_smoothing(const Place& place, Sums& sums) const {
    const float weights[] = {-job.class_weights[place.row(0)], -job.class_weights[place.row(1)]};
    FO_UNROLL for (int i = 0; i < kWidth / 2; i += 4) {
      const auto mass = load_item<Array<float, 2>>(job.states_mass + place.column(i));
      FO_UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = weights[j / 2] * mass.item[j % 2];
    }
  }

  // The factors' two columns are at `offset` in the tile, and so in the first thread of four.
  FO_DEVICE void add_to_bias(const Place& place, const Sums& sums, int offset) const {
    float found[2] = {};
    FO_UNROLL for (int i = 0; i < kWidth / 2; i += 2) {
      if (Place::offset_of(i) == offset) found[Place::half_of(i)] = sums[i] + sums[i + 1];
    }
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      if (threadIdx.x % 4 != 0 || place.row(h) >= job.classes) continue;
      float* const total = job.bias_sum + place.row(h);
      *total = adds() ? *total + found[h] : found[h];
    }
  }
};

template <template <int> class Epilogue>
bool start(int width, const Workers& workers, const fo_head& head, const fo_launch& where,
           fo_error* error) {
  const auto with = [&](auto epilogue) {
    return launch_product<typename decltype(epilogue)::Shape>(epilogue.matrices(), epilogue,
                                                              workers, where, error);
  };
#define FO_TRY_WIDTH(each) \
  if (width == each) return with(Epilogue<each>{head.job, head.plan});
  FO_GRADIENT_WIDTHS(FO_TRY_WIDTH)
  return fo_fail(error, FO_ERROR_ARGUMENT, "a tile's width is %d: expected a compiled one", width);
}

bool make_pulls(const fo_head* head, const fo_launch* where, fo_error* error) {
  const Workers paced = {head->plan.workers, head->job.progress, head->plan.pull_lead};
  return start<Pulls>(head->plan.pull_width, paced, *head, *where, error);
}

bool add_to_weight_sum(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start<WeightSum>(head->plan.weight_width, {head->plan.workers}, *head, *where, error);
}

}  // namespace fo
