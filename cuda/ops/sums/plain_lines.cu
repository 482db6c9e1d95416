// The usual sum along lines, with several rounds in flight and few instructions. The line lies
// within a slice. The operands with a value for each element have one dtype and form, and the scale
// is one number for a whole run of rounds, over which the bias does not move either.
#include "ops/sums/line_thread.cuh"

namespace fo {

using Values = LinePack<float>;
constexpr int kWidth = kLinePack<float>;

// A pack of one of those operands, as it lay in memory. Elements that are not present are 0.
template <class T, bool kWhole>
struct PlainPack {
  std::conditional_t<kWhole, Pack<T, kWidth>, Array<T, kWidth>> held;

  FO_DEVICE void fetch(const fo_line_plan& p, const char* from, uint32_t present) {
    held = {};
    if constexpr (kWhole) {
      if (present) held = load<Pack<T, kWidth>>(from);
    } else {
      const int step = int(p.operand[FO_INPUT].element_step);
      FO_UNROLL for (int v = 0; v < kWidth; ++v) {
        if (present >> v & 1) held.item[v] = load<T>(from + v * step);
      }
    }
  }

  FO_DEVICE Values values() const {
    return pack_of<float>([&](int v) {
      if constexpr (kWhole) {
        return held[v];
      } else {
        return widen(held.item[v]);
      }
    });
  }

  static FO_DEVICE void write(const fo_line_plan& p, char* to, uint32_t present,
                              const Values& pack) {
    if constexpr (kWhole) {
      if (present) store(to, Pack<T, kWidth>::rounding([&](int v) { return pack.item[v]; }));
    } else {
      const int step = int(p.operand[FO_INPUT].element_step);
      FO_UNROLL for (int v = 0; v < kWidth; ++v) {
        if (present >> v & 1) store(to + v * step, round_to<T>(pack.item[v]));
      }
    }
  }
};

template <class T, bool kWhole>
struct LogsumexpRound {
  using Stream = PlainPack<T, kWhole>;
  static constexpr int kInFlight = kWhole && sizeof(T) == 2 ? 4 : 2;
  Stream input;
  float top, norm;
  Fetched<float> upstream;

  FO_DEVICE void fetch(const fo_line_plan& p, const TermPlace& place, uint32_t present) {
    input.fetch(p, place.at[FO_INPUT], present);
    top = norm = 0;
    upstream = {};
    if (!present) return;
    top = load<float>(place.at[FO_SUM_MAX]);
    norm = load<float>(place.at[FO_SUM_NORM]);
    upstream.fetch_one(p.operand[FO_SUM_UPSTREAM], place.at[FO_SUM_UPSTREAM]);
  }

  // The scores are rounded just as in forward, whose maxima they meet.
  FO_DEVICE Values terms(LineThread<float>& thread, float scale, const Values& bias,
                         uint32_t) const {
    const float weight = weight_of(upstream.one(thread.p.operand[FO_SUM_UPSTREAM]), norm);
    Values z = input.values();
    if (thread.p.operand[FO_SUM_SCALE].data) {
      z = pack_of<float>([&](int v) { return rounded_product(z.item[v], scale); });
      scale = 1;
    }
    return pack_of<float>(
        [&](int v) { return exponential(fma(z.item[v], scale, bias.item[v]) - top) * weight; });
  }

  // The only one that is like the input.
  FO_DEVICE Values factors() const { return input.values(); }
};

template <class T, bool kWhole>
struct SoftmaxRound {
  using Stream = PlainPack<T, kWhole>;
  static constexpr int kInFlight = kWhole && sizeof(T) == 2 ? 2 : 1;
  Stream result, upstream, factor;
  float norm;

  FO_DEVICE void fetch(const fo_line_plan& p, const TermPlace& place, uint32_t present) {
    result.fetch(p, place.at[FO_INPUT], present);
    upstream.fetch(p, place.at[FO_SUM_UPSTREAM], present);
    factor = {};
    if (p.operand[FO_SUM_FACTOR].data) factor.fetch(p, place.at[FO_SUM_FACTOR], present);
    norm = present && !p.holds_slices ? load<float>(place.at[FO_SUM_NORM]) : 0;
  }

  // The whole block must call it.
  FO_DEVICE Values terms(LineThread<float>& thread, float, const Values&, uint32_t kept) const {
    const fo_line_plan& p = thread.p;
    const Values y = result.values(), g = upstream.values();
    const float whole = p.holds_slices ? held_norm<float>(p, y, g, kept, thread.sum_lanes) : norm;
    return terms_of_softmax<float>(p, y, g, repeated(whole));
  }

  FO_DEVICE Values factors() const { return factor.values(); }
};

template <class Round>
struct PlainRounds {
  static constexpr int kInFlight = Round::kInFlight;

  static FO_DEVICE void add(LineThread<float>& thread, TermPlace place, int count, int own) {
    const fo_line_plan& p = thread.p;
    const fo_line_operand* operand = p.operand;
    uint32_t first_present = own > 0 ? thread.present_at(place.along) : 0;
    float scale = float(p.scale);
    Values bias = {}, sums = {};
    if (first_present && operand[FO_SUM_SCALE].data)
      scale = read_one<float>(place.at[FO_SUM_SCALE], operand[FO_SUM_SCALE].dtype);
    if (first_present && operand[FO_SUM_BIAS].data)
      bias = read_pack<float>(operand[FO_SUM_BIAS], place.at[FO_SUM_BIAS], first_present);
    // Rounds along the line itself have whole packs, but for the last.
    const uint32_t last_present = thread.present_at(place.along + (own - 1) * p.round_advance);
    FO_NO_UNROLL for (int done = 0; done < count; done += kInFlight) {
      const auto present = [&](int k) {
        return done + k + 1 < own ? first_present : done + k < own ? last_present : 0;
      };
      Round rounds[kInFlight];
      FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
        rounds[k].fetch(p, place, present(k));
        FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
          if (i != FO_OUTPUT && i != FO_SUM_MASK) place.at[i] += operand[i].round_step;
        }
      }
      FO_UNROLL for (int k = 0; k < kInFlight; ++k) {
        if (k > 0 && done + k >= count) break;
        uint32_t kept = present(k);
        if (kept) kept = read_kept<float>(operand[FO_SUM_MASK], place.at[FO_SUM_MASK], kept);
        Values terms = only_kept<float>(rounds[k].terms(thread, scale, bias, kept), kept);
        if (operand[FO_OUTPUT].data)
          Round::Stream::write(p, place.at[FO_OUTPUT], present(k), times<float>(terms, scale));
        if (operand[FO_SUM_FACTOR].data) terms = times<float>(terms, rounds[k].factors());
        add_to(sums, terms);
        place.at[FO_OUTPUT] += operand[FO_OUTPUT].round_step;
        place.at[FO_SUM_MASK] += operand[FO_SUM_MASK].round_step;
      }
      thread.keep_sums(sums, done + kInFlight, count);
    }
  }
};

template <class T, bool kWhole>
static bool launch_kind(fo_sum_kind kind, const fo_sum_plan& plan, const fo_launch& where,
                        fo_error* error) {
  return kind == FO_LOGSUMEXP_TERMS
             ? launch_rounds<float, PlainRounds<LogsumexpRound<T, kWhole>>>(plan, where, error)
             : launch_rounds<float, PlainRounds<SoftmaxRound<T, kWhole>>>(plan, where, error);
}

template <bool kWhole>
static auto launcher_of(fo_dtype dtype) {
  return dtype == FO_F32    ? launch_kind<float, kWhole>
         : dtype == FO_BF16 ? launch_kind<BFloat, kWhole>
                            : launch_kind<Half, kWhole>;
}

bool launch_plain_lines(const fo_sum_job& job, const fo_sum_plan& plan, const fo_launch& where,
                        fo_error* error) {
  const fo_line_operand& input = plan.lines.operand[FO_INPUT];
  const auto choose = input.form == FO_WHOLE_PACK ? launcher_of<true> : launcher_of<false>;
  return choose(input.dtype)(job.kind, plan, where, error);
}

}  // namespace fo
