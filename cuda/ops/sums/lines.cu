// Sums the scores' gradient as it is made, from operands of any dtypes and strides.
#include "ops/sums/line_thread.cuh"

namespace fo {

// One round of one thread. With nothing present, it reads nothing.
template <class Real>
struct Round {
  using Values = LinePack<Real>;
  const fo_line_plan& p;
  const TermPlace& place;
  uint32_t present, kept;

  FO_DEVICE bool has(int operand) const { return p.operand[operand].data != nullptr; }

  FO_DEVICE Fetched<Real> fetch(int operand) const {
    Fetched<Real> fetched;
    fetched.fetch(p.operand[operand], place.at[operand], present);
    return fetched;
  }

  FO_DEVICE Values read(int operand) const { return fetch(operand).values(p.operand[operand]); }

  FO_DEVICE void find_kept() {
    kept = read_kept<Real>(p.operand[FO_SUM_MASK], place.at[FO_SUM_MASK], present);
  }

  // Rounded just as in forward, whose maxima they meet.
  FO_DEVICE Values scores() {
    const Fetched<Real> input = fetch(FO_INPUT);
    Fetched<Real> bias;
    if (has(FO_SUM_BIAS)) bias = fetch(FO_SUM_BIAS);
    find_kept();
    Values z = input.values(p.operand[FO_INPUT]);
    if (has(FO_SUM_SCALE)) {
      const Values scale = read(FO_SUM_SCALE);
      z = pack_of<Real>([&](int v) { return rounded_product(z.item[v], scale.item[v]); });
    }
    const Values shift = bias.values(p.operand[FO_SUM_BIAS]);
    return pack_of<Real>([&](int v) { return fma(z.item[v], Real(p.scale), shift.item[v]); });
  }

  FO_DEVICE Values logsumexp_terms() {
    Real top = 0, norm = 0, upstream = 0;
    if (p.within_slice) {
      top = load<Real>(place.at[FO_SUM_MAX]);
      norm = load<Real>(place.at[FO_SUM_NORM]);
      upstream = read_one<Real>(place.at[FO_SUM_UPSTREAM], p.operand[FO_SUM_UPSTREAM].dtype);
    }
    Values z = scores();
    if (p.within_slice) {
      const Real weight = weight_of(upstream, norm);
      return pack_of<Real>([&](int v) { return exponential(z.item[v] - top) * weight; });
    }
    const Values tops = read(FO_SUM_MAX);
    const Fetched<Real> fetched = fetch(FO_SUM_NORM);
    z = pack_of<Real>([&](int v) { return exponential(z.item[v] - tops.item[v]); });
    const Values upstreams = read(FO_SUM_UPSTREAM), norms = fetched.values(p.operand[FO_SUM_NORM]);
    return pack_of<Real>(
        [&](int v) { return z.item[v] * weight_of(upstreams.item[v], norms.item[v]); });
  }

  // The whole block must call it.
  FO_DEVICE Values softmax_terms(LaneSum<Real>& sum_lanes) {
    Values y = {}, g = {}, norms = {};
    if (present) {
      const Fetched<Real> result = fetch(FO_INPUT), upstream = fetch(FO_SUM_UPSTREAM);
      find_kept();
      if (!p.holds_slices) norms = read(FO_SUM_NORM);
      y = result.values(p.operand[FO_INPUT]);
      g = upstream.values(p.operand[FO_SUM_UPSTREAM]);
    }
    if (p.holds_slices) norms = repeated(held_norm<Real>(p, y, g, kept, sum_lanes));
    return terms_of_softmax<Real>(p, y, g, norms);
  }

  // Those of masked elements are not yet 0. The whole block must call it.
  template <fo_sum_kind kKind>
  FO_DEVICE Values terms(LaneSum<Real>& sum_lanes) {
    if constexpr (kKind == FO_LOGSUMEXP_TERMS) {
      return present ? logsumexp_terms() : Values();
    } else if constexpr (kKind == FO_UPSTREAM_TERMS) {
      if (!present) return Values();
      const Fetched<Real> upstream = fetch(FO_SUM_UPSTREAM);
      find_kept();
      return upstream.values(p.operand[FO_SUM_UPSTREAM]);
    } else {
      return softmax_terms(sum_lanes);
    }
  }
};

// FO_SOFTMAX_TERMS stands for log_softmax's too.
template <fo_sum_kind kKind, class Real>
struct AnyRounds {
  using Values = LinePack<Real>;

  static FO_DEVICE constexpr bool is_read(int operand) {
    const bool is_common =
        operand == FO_SUM_UPSTREAM || operand == FO_SUM_MASK || operand == FO_SUM_FACTOR;
    if (kKind == FO_UPSTREAM_TERMS || is_common) return is_common;
    if (operand == FO_SUM_MAX || operand == FO_SUM_BIAS) return kKind == FO_LOGSUMEXP_TERMS;
    return operand != FO_OUTPUT && operand != FO_SUM_TOTAL;
  }

  // With no registers to spare for later rounds, L2 waits for them.
  static FO_DEVICE void prefetch_ahead(const fo_line_plan& p, const TermPlace& place, int lane) {
    FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
      const fo_line_operand& operand = p.operand[i];
      if (is_read(i) && operand.ahead) prefetch(place.at[i] + operand.ahead + lane * operand.skew);
    }
  }

  // The whole block must call it.
  static FO_DEVICE void add_round(LineThread<Real>& thread, Round<Real> round, Values& sums) {
    const fo_line_plan& p = thread.p;
    Values terms = round.template terms<kKind>(thread.sum_lanes);
    if (!round.present) return;
    terms = only_kept<Real>(terms, round.kept);
    if (kKind != FO_UPSTREAM_TERMS && round.has(FO_OUTPUT)) {
      const Values scaled = round.has(FO_SUM_SCALE) ? times<Real>(terms, round.read(FO_SUM_SCALE))
                                                    : times<Real>(terms, Real(p.scale));
      write_pack<Real>(p.operand[FO_OUTPUT], round.place.at[FO_OUTPUT], round.present, scaled);
    }
    if (round.has(FO_SUM_FACTOR)) terms = times<Real>(terms, round.read(FO_SUM_FACTOR));
    add_to(sums, terms);
  }

  static FO_DEVICE void add(LineThread<Real>& thread, TermPlace place, int count, int own) {
    const fo_line_plan& p = thread.p;
    const int lane = thread.seat().lane;
    Values sums = {};
    FO_NO_UNROLL for (int n = 0; n < count; ++n) {
      if (n + p.ahead < own) prefetch_ahead(p, place, lane);
      add_round(thread, {p, place, n < own ? thread.present_at(place.along) : 0, 0}, sums);
      FO_UNROLL for (int i = 0; i < FO_SUM_OPERANDS; ++i) place.at[i] += p.operand[i].round_step;
      place.along += p.round_advance;
      thread.keep_sums(sums, n + 1, count);
    }
  }
};

template <class Real>
static bool launch_kind(fo_sum_kind kind, const fo_sum_plan& plan, const fo_launch& where,
                        fo_error* error) {
  const auto start =
      kind == FO_LOGSUMEXP_TERMS  ? launch_rounds<Real, AnyRounds<FO_LOGSUMEXP_TERMS, Real>>
      : kind == FO_UPSTREAM_TERMS ? launch_rounds<Real, AnyRounds<FO_UPSTREAM_TERMS, Real>>
                                  : launch_rounds<Real, AnyRounds<FO_SOFTMAX_TERMS, Real>>;
  return start(plan, where, error);
}

bool launch_lines(const fo_sum_job& job, const fo_sum_plan& plan, const fo_launch& where,
                  fo_error* error) {
  return (job.operands.wide ? launch_kind<double> : launch_kind<float>)(job.kind, plan, where,
                                                                        error);
}

}  // namespace fo
