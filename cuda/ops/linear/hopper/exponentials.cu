// The fused head's first product, whose epilogue turns the logits into E and its sums.
#include <main_loop.cuh>

#include "ops/linear/hopper/head.cuh"
#include "ops/linear/hopper/scores.cuh"
#include "ops/tokens/params.cuh"

namespace fo {

constexpr int kWidth = FO_LOGITS_WIDTH, kSums = kWidth / 2;
using Scores = float[kSums];
using R = Rules<float>;
// It stands in for 0, so that a score still tells its logit.
constexpr float kLeastScale = 0x1p-80F;
constexpr float kLargestSum = 1e13F;  // just under exp(FO_FARTHEST_ABOVE_SHIFT)

// Of one of a thread's rows.
struct HeldRow {
  float shift;
  int target;
};

// A thread's share of one piece of a tile. `z` holds logits, and from make_scores on scores.
// kRare adds what would make every call spill: the scale's gradient, and smoothing under a cap.
template <bool kRare>
class Piece {
 public:
  FO_DEVICE Piece(const fo_head_job& job, const Place& place, Scores& z, const HeldRow& held)
      : job_(job), place_(place), z_(z) {
    const HeldRow other = {shuffle_xor(held.shift, 1), shuffle_xor(held.target, 1)};
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      const HeldRow row = int(threadIdx.x % 2) == h ? held : other;
      shifts_[h] = row.shift, targets_[h] = row.target - place.column(0);
      const float scale = job.has_scales ? job.rows[place.row(h)].scale : job.scale;
      scales_[h] = fabs(scale) < kLeastScale ? kLeastScale : scale;
    }
  }

  // The scale's terms are against the row's shift, since a row that overflows comes here again.
  // With no cap and no map, they come with the sums.
  FO_DEVICE bool sums_scale_terms() const {
    return kRare && job_.fields[FO_TILE_SCALE_TERM] && job_.softcap == 0 && !job_.is_whole;
  }

  FO_DEVICE void leave_scale_terms() const {
    if (!kRare || !job_.fields[FO_TILE_SCALE_TERM] || sums_scale_terms()) return;
    const Whole whole(*this);
    leave_total(FO_TILE_SCALE_TERM, [&](int i) {
      const float logit = z_[i], scale = scales_[Place::half_of(i)];
      const float score = job_.softcap == 0 ? rounded_product(logit, scale)
                                            : capped(logit, scale * inverse_cap(), job_.softcap);
      const float term = whole.at(i, score) * logit;
      return Place::offset_of(i) != targets_[Place::half_of(i)] && logit != -INFINITY ? term : 0;
    });
  }

  // Only a bias brings -inf.
  FO_DEVICE void make_scores() {
    const float cap = job_.softcap;
    const float rates[] = {scales_[0] * inverse_cap(), scales_[1] * inverse_cap()};
    if (cap == 0 && !job_.has_scales && job_.scale == 1) return;
    if (cap == 0) {
      // -inf must stay, whatever the scale. One select after the product would spill.
      if (job_.bias)
        change([&](float z, int h) { return z == -INFINITY ? copysign(z, -scales_[h]) : z; });
      change([&](float z, int h) { return rounded_product(z, scales_[h]); });
    } else if (cap <= kLargestRoughCap && !job_.bias) {
      change([&](float z, int h) { return roughly_capped(z, rates[h], cap); });
    } else {
      change([&](float z, int h) { return capped(z, rates[h], cap); });
    }
  }

  FO_DEVICE void drop_columns_past_the_classes() {
    if (end() >= kWidth) return;
    FO_UNROLL for (int i = 0; i < kSums; ++i) z_[i] =
        Place::offset_of(i) < end() ? z_[i] : -INFINITY;
  }

  FO_DEVICE Pair shifts() const { return {{shifts_[0], shifts_[1]}}; }

  // What takes in the target too. Returns the largest scores.
  FO_DEVICE Pair survey() {
    Pair best;
    FO_UNROLL for (int h = 0; h < 2; ++h) best.item[h] =
        fold<kSums / 2>(Larger(), [&](int i) { return z_[Place::sum_at(h, i)]; });
    best = across_quad(best, Larger());
    FO_UNROLL for (int h = 0; h < 2; ++h) shifts_[h] = shift_of_tile(shifts_[h], best.item[h]);
    if (job_.fields[FO_TILE_BEST_CLASS]) leave_best_classes(best);
    if (job_.fields[FO_TILE_TOTAL]) leave_total_of_scores();
    if (kRare && job_.fields[FO_TILE_WEIGHTED_TOTAL])
      leave_total(FO_TILE_WEIGHTED_TOTAL, [&](int i) { return z_[i] * class_weight(i); });
    return best;
  }

  FO_DEVICE void drop_targets() {
    if (unsigned(targets_[0]) >= kWidth && unsigned(targets_[1]) >= kWidth) return;
    FO_UNROLL for (int i = 0; i < kSums; ++i) {
      if (Place::offset_of(i) == targets_[Place::half_of(i)]) z_[i] = -INFINITY;
    }
  }

  template <class Writer>
  FO_DEVICE void write_whole(Writer& writer) const {
    const Whole whole(*this);
    write(writer, [&](int i) { return whole.at(i, z_[i]); });
  }

  // Writes E if it is wanted, and returns its sums.
  template <class Writer>
  FO_DEVICE Pair take_terms(Writer& writer, bool has_sums) const {
    Pair sums = {}, moments = {}, squares = {}, scored = {};
    const auto term_at = [&](int i) {
      const float term = exponential(distance(i, z_[i]));
      sums.item[Place::half_of(i)] += term;
      return term;
    };
    const auto measured_at = [&](int i) {
      const float term = term_at(i);
      moments.item[Place::half_of(i)] += term * R::fo_finite_distance(distance(i, z_[i]));
      squares.item[Place::half_of(i)] += term * term;
      if (kRare) scored.item[Place::half_of(i)] += term * fmax(z_[i], -FLT_MAX);
      return term;
    };
    const auto take = [&](auto value_at) {
      const float inverse = inverse_cap();
      if (!job_.exponentials.data) {
        FO_UNROLL for (int i = 0; i < kSums; ++i) value_at(i);
      } else if (job_.softcap == 0 || job_.class_weights) {  // see smooth_exponentials.cu
        write(writer, value_at);
      } else {
        write(writer, [&](int i) { return value_at(i) * cap_slope(z_[i], inverse); });
      }
    };
    if (sums_scale_terms() ||
        (has_sums && (job_.fields[FO_TILE_MOMENT] || job_.fields[FO_TILE_SQUARES]))) {
      take(measured_at);
      FO_UNROLL for (int h = 0; h < 2; ++h) scored.item[h] *= reciprocal(scales_[h]);
      if (sums_scale_terms()) leave(FO_TILE_SCALE_TERM, across_quad(scored, Add()));
      if (has_sums && job_.fields[FO_TILE_MOMENT])
        leave(FO_TILE_MOMENT, across_quad(moments, Add()));
      if (has_sums && job_.fields[FO_TILE_SQUARES])
        leave(FO_TILE_SQUARES, across_quad(squares, Add()));
    } else {
      take(term_at);
    }
    return sums;
  }

  FO_DEVICE void leave_sums(const Pair& best, const Pair& own_sums) const {
    const Pair sums = across_quad(own_sums, Add());
    if (writes()) store(reinterpret_cast<char*>(job_.sums + slot()), Pair{{own(best), own(sums)}});
  }

 private:
  // A score's entry of E, by the rows' maps.
  struct Whole {
    const Piece& piece;
    fo_head_map maps[2] = {{1, 0, 0}, {1, 0, 0}};

    FO_DEVICE explicit Whole(const Piece& of) : piece(of) {
      if (!of.job_.is_whole) return;
      FO_UNROLL for (int h = 0; h < 2; ++h) maps[h] = of.job_.maps[of.place_.row(h)];
    }

    FO_DEVICE float at(int i, float score) const {
      const fo_head_map& map = maps[Place::half_of(i)];
      const float distance = piece.distance(i, score);
      float entry =
          exponential(distance) * fma(map.slope, R::fo_finite_distance(distance), map.flat);
      if (piece.job_.softcap == 0) return entry;
      if (kRare && piece.job_.class_weights && Place::offset_of(i) < piece.end())
        entry -= map.share * piece.class_weight(i);
      return entry * cap_slope(score, piece.inverse_cap());
    }
  };

  FO_DEVICE int end() const { return job_.classes - place_.column(0); }
  FO_DEVICE float inverse_cap() const { return job_.inverse_softcap; }
  FO_DEVICE float distance(int i, float score) const { return score - shifts_[Place::half_of(i)]; }
  FO_DEVICE float class_weight(int i) const {
    return (job_.class_weights + place_.column(0))[Place::offset_of(i)];
  }

  template <class Change>
  FO_DEVICE void change(Change changed) {
    FO_UNROLL for (int i = 0; i < kSums; ++i) z_[i] = changed(z_[i], Place::half_of(i));
  }

  template <class Writer, class ValueAt>
  FO_DEVICE void write(Writer& writer, ValueAt value_at) const {
    writer.template write_bf16<kWidth>(place_.warp_row, place_.first_column, false, value_at);
  }

  // Two threads of four write, a row each.
  static FO_DEVICE bool writes() { return threadIdx.x % 4 < 2; }
  static FO_DEVICE float own(const Pair& pair) {
    return threadIdx.x % 2 ? pair.item[1] : pair.item[0];
  }
  FO_DEVICE int64_t slot() const {
    return tile_slot(job_, place_.column_tile, place_.row(threadIdx.x % 2));
  }

  FO_DEVICE void leave(int field, const Pair& values) const {
    if (writes()) job_.fields[field][slot()] = own(values);
  }

  template <class ValueAt>
  FO_DEVICE void leave_total(int field, ValueAt value_at) const {
    Pair totals = {};
    FO_UNROLL for (int i = 0; i < kSums; ++i) {
      const float value = value_at(i);
      if (Place::offset_of(i) < end()) totals.item[Place::half_of(i)] += value;
    }
    leave(field, across_quad(totals, Add()));
  }

  // The same in half the instructions, for all tiles but the last.
  FO_DEVICE void leave_total_of_scores() const {
    if (place_.first_column + kWidth > job_.classes)
      return leave_total(FO_TILE_TOTAL, [&](int i) { return z_[i]; });
    Pair totals;
    FO_UNROLL for (int h = 0; h < 2; ++h) totals.item[h] =
        fold<kSums / 2>(Add(), [&](int i) { return z_[Place::sum_at(h, i)]; });
    leave(FO_TILE_TOTAL, across_quad(totals, Add()));
  }

  FO_DEVICE void leave_best_classes(const Pair& best) const {
    Pair offsets = {{kWidth, kWidth}};
    FO_UNROLL for (int i = kSums - 1; i >= 0; --i) {
      if (!(z_[i] < best.item[Place::half_of(i)]))
        offsets.item[Place::half_of(i)] = float(Place::offset_of(i));
    }
    FO_UNROLL for (float& offset : offsets.item) offset += float(threadIdx.x % 4 * 2);
    leave(FO_TILE_BEST_CLASS, across_quad(offsets, [](float a, float b) { return fmin(a, b); }));
  }

  const fo_head_job& job_;
  const Place& place_;
  Scores& z_;
  float shifts_[2], scales_[2];
  int targets_[2];  // from this thread's first column
};

template <bool kRare>
struct Exponentials {
  fo_head_job job;
  int group;
  bool repeats;  // only the bands that overflowed, with no sums
  bool always_surveys;

  FO_DEVICE fo_tiling tiling() const {
    const uint64_t chosen = repeats ? job.status->overflowed : 0;
    return {repeats ? __popc(uint32_t(chosen)) + __popc(uint32_t(chosen >> 32))
                    : job.status->span.bands,
            fo_tiles_over(job.classes, kWidth),
            fo_tiles_over(job.hidden, FO_STEP),
            1,
            group,
            chosen};
  }

  FO_DEVICE bool starts_sums() const { return job.bias; }

  // The bias goes in first, when all of its loads have registers to wait in. There are none for
  // both of a thread's rows, so its neighbour reads the other.
  FO_DEVICE HeldRow start(const Place& place, Scores& z) const {
    if (starts_sums()) start_with_bias(job, place, z);
    const fo_head_row& row = job.rows[place.row(threadIdx.x % 2)];
    return {row.shift, row.target};
  }

  template <class Writer>
  FO_DEVICE void finish(const Place& place, Scores& z, Writer& writer, const HeldRow& held) const {
    const bool has_sums = job.sums && !repeats;
    Piece<kRare> piece(job, place, z, held);
    piece.leave_scale_terms();
    piece.make_scores();
    piece.drop_columns_past_the_classes();
    if (job.is_whole) {
      piece.drop_targets();
      if (job.exponentials.data) piece.write_whole(writer);
      return;
    }
    // Most tiles can do without their largest scores. One whose sums overflow goes round again.
    for (bool surveys = has_sums && always_surveys;; surveys = true) {
      const Pair best = surveys ? piece.survey() : piece.shifts();
      piece.drop_targets();
      const Pair sums = piece.take_terms(writer, has_sums);
      if (!has_sums) return;
      if (surveys || !is_any_in_warp(fmax(sums.item[0], sums.item[1]) > kLargestSum))
        return piece.leave_sums(best, sums);
    }
  }
};

static bool start(const fo_head& head, bool repeats, const fo_launch& where, fo_error* error) {
  const fo_head_job& job = head.job;
  const auto with = [&](auto epilogue) {
    return launch_product<ProductShape<kWidth, true, false, false>>(
        {job.states, job.weight, job.exponentials, int(job.states.rows)}, epilogue,
        {head.plan.workers}, where, error);
  };
  const int group = head.plan.logits_group;
  const bool surveys = job.is_shard || job.fields[FO_TILE_BEST_CLASS] ||
                       job.fields[FO_TILE_TOTAL] || job.fields[FO_TILE_WEIGHTED_TOTAL];
  return job.fields[FO_TILE_SCALE_TERM] || (job.class_weights && job.softcap != 0)
             ? with(Exponentials<true>{job, group, repeats, surveys})
             : with(Exponentials<false>{job, group, repeats, surveys});
}

bool make_exponentials(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start(*head, false, *where, error);
}

bool repeat_exponentials(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start(*head, true, *where, error);
}

}  // namespace fo
