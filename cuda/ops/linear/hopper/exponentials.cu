// The fused head's first product, whose epilogue turns the logits into E and its sums.
#include <main_loop.cuh>

#include "ops/linear/hopper/head.cuh"
#include "ops/tokens/params.cuh"

namespace fo {

// A score may be this far above its row's shift. The hidden states are later divided by the row's
// sum, and must stay within bf16's range.
constexpr float kFarthestAboveShift = 30;

// cap * tanh(rate * logit), within 2^-22 of the cap.
constexpr float kLargestRoughCap = 64;
FO_DEVICE float roughly_capped(float logit, float rate, float cap) {
  return fma(reciprocal(1 + exp2_approx(logit * (rate * (2 * 1.4426950408889634F)))), -2 * cap,
             cap);
}

// The same within 2^-20 of itself, and -inf stays.
FO_DEVICE float capped(float logit, float rate, float cap) {
  const float x = logit * rate, square = x * x;
  const float series =
      fma(square, fma(square, fma(square, -17.0F / 315, 2.0F / 15), -1.0F / 3), 1.0F);
  const float score = square < 1.0F / 16 ? cap * x * series : roughly_capped(logit, rate, cap);
  return logit == -INFINITY ? logit : score;
}

template <int kWidth>
struct Exponentials {
  static constexpr int kSums = kWidth / 2;
  using Scores = float[kSums];
  using Pair = Array<float, 2>;  // for a thread's two rows

  fo_head_job job;
  int group;
  bool repeats;  // only the bands that overflowed, with no sums

  FO_DEVICE fo_tiling tiling() const {
    const uint64_t chosen = repeats ? job.status->overflowed : 0;
    return {repeats ? __popc(uint32_t(chosen)) + __popc(uint32_t(chosen >> 32))
                    : fo_head_span(&job).bands,
            fo_tiles_over(job.classes, kWidth),
            fo_tiles_over(job.hidden, FO_STEP),
            1,
            group,
            chosen};
  }

  // The bias goes in first, when all of its loads have registers to wait in.
  FO_DEVICE void start(const Place& place, Scores& z) const {
    prefetch_near(&job.rows[place.warp_row + threadIdx.x % kWarpRows]);
    if (!job.bias) return;
    const char* bias = reinterpret_cast<const char*>(job.bias + place.column(0));
    FO_UNROLL for (int i = 0; i < kSums; i += 4) {
      const Pair pair = load<Pair>(bias + Place::offset_of(i) * sizeof(float));
      FO_UNROLL for (int j = 0; j < 4; ++j) z[i + j] = pair.item[j % 2];
    }
  }

  template <class Writer>
  FO_DEVICE void finish(const Place& place, Scores& z, Writer& writer) const {
    fo_head_row rows[2];
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      rows[h] = same_bits<fo_head_row>(
          load<Array<float, 4>>(reinterpret_cast<const char*>(&job.rows[place.row(h)])));
    }
    make_scores(z);
    leave_out(place, rows, z);
    const bool has_sums = job.sums && !repeats;
    Pair tops = {{rows[0].shift, rows[1].shift}}, sums = {}, moments = {};
    if (has_sums) raise_to_maxima(z, tops);

    const auto distance_at = [&](int i) { return z[i] - tops.item[Place::half_of(i)]; };
    const auto term_at = [&](int i) {
      const float term = exponential(distance_at(i));
      sums.item[Place::half_of(i)] += term;
      return term;
    };
    const float inverse_cap = job.softcap == 0 ? 0 : 1 / job.softcap;
    const auto cap_slope_at = [&](int i) {
      return saturated(fma(z[i] * inverse_cap, -(z[i] * inverse_cap), 1.0F));
    };
    const auto write = [&](auto value_at) {
      writer.template write_bf16<kWidth>(place.warp_row, place.first_column, false, value_at);
    };
    const auto measured_at = [&](int i) {
      const float term = term_at(i);
      moments.item[Place::half_of(i)] += term * Rules<float>::fo_finite_distance(distance_at(i));
      return term;
    };
    if (!job.exponentials.data && job.moments) {
      FO_UNROLL for (int i = 0; i < kSums; ++i) measured_at(i);
    } else if (!job.exponentials.data) {
      FO_UNROLL for (int i = 0; i < kSums; ++i) term_at(i);
    } else if (job.moments && job.softcap == 0) {
      write(measured_at);
    } else if (job.moments) {
      write([&](int i) { return measured_at(i) * cap_slope_at(i); });
    } else if (job.slopes) {
      write([&](int i) {
        const fo_head_row& row = rows[Place::half_of(i)];
        const float gradient =
            exponential(distance_at(i)) *
            fma(row.slope, Rules<float>::fo_finite_distance(distance_at(i)), row.flat);
        return gradient * (job.softcap != 0 ? cap_slope_at(i) : 1);
      });
    } else if (job.softcap != 0) {
      write([&](int i) { return term_at(i) * cap_slope_at(i); });
    } else {
      write(term_at);
    }
    if (has_sums) write_sums(place, tops, sums, moments);
  }

 private:
  FO_DEVICE void make_scores(Scores& z) const {
    if (job.softcap == 0) {
      if (job.scale == 1) return;
      FO_UNROLL for (float& each : z) each = rounded_product(each, job.scale);
    } else if (job.softcap <= kLargestRoughCap && !job.bias) {
      const float rate = job.scale / job.softcap;
      FO_UNROLL for (float& each : z) each = roughly_capped(each, rate, job.softcap);
    } else {
      const float rate = job.scale / job.softcap;
      FO_UNROLL for (float& each : z) each = capped(each, rate, job.softcap);
    }
  }

  FO_DEVICE void leave_out(const Place& place, const fo_head_row (&rows)[2], Scores& z) const {
    const int end = job.classes - place.column(0);
    const int targets[] = {rows[0].target - place.column(0), rows[1].target - place.column(0)};
    if (end >= kWidth && unsigned(targets[0]) >= kWidth && unsigned(targets[1]) >= kWidth) return;
    FO_UNROLL for (int i = 0; i < kSums; ++i) {
      if (Place::offset_of(i) == targets[Place::half_of(i)] || Place::offset_of(i) >= end)
        z[i] = -INFINITY;
    }
  }

  // Only where a shift is too low, since that has the row's E made again.
  static FO_DEVICE void raise_to_maxima(const Scores& z, Pair& tops) {
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      float largest =
          fold<kSums / 2>(Larger(), [&](int i) { return z[i / 2 * 4 + 2 * h + i % 2]; });
      FO_UNROLL for (int bit = 1; bit < 4; bit *= 2) largest =
          fmax(largest, shuffle_xor(largest, bit));
      if (largest - tops.item[h] > kFarthestAboveShift) tops.item[h] = fmin(largest, FLT_MAX);
    }
  }

  FO_DEVICE void write_sums(const Place& place, Pair tops, Pair sums, Pair moments) const {
    add_across_quad(sums);
    if (job.moments) add_across_quad(moments);
    if (threadIdx.x % 4 >= 2) return;
    const bool second = threadIdx.x % 2;
    const auto own = [&](const Pair& pair) { return second ? pair.item[1] : pair.item[0]; };
    const int64_t at = int64_t(place.column_tile) * (job.most_bands * FO_BAND) + place.row(second);
    store(reinterpret_cast<char*>(job.sums + at), Pair{{own(tops), own(sums)}});
    if (job.moments) job.moments[at] = own(moments);
  }

  static FO_DEVICE void add_across_quad(Pair& pair) {
    FO_UNROLL for (int i = 0; i < 4; ++i) pair.item[i % 2] +=
        shuffle_xor(pair.item[i % 2], 1 + i / 2);
  }
};

static bool start(const fo_head& head, bool repeats, const fo_launch& where, fo_error* error) {
  const fo_head_job& job = head.job;
  const Exponentials<FO_LOGITS_WIDTH> epilogue = {job, head.plan.logits_group, repeats};
  return launch_product<ProductShape<FO_LOGITS_WIDTH, true, false, false>>(
      {job.states, job.weight, job.exponentials}, epilogue, head.plan.workers, where, error);
}

bool make_exponentials(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start(*head, false, *where, error);
}

bool repeat_exponentials(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start(*head, true, *where, error);
}

}  // namespace fo
