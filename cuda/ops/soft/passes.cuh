// All that needs a token's softmaxes first: gradients, details, and the divergences from a mixture.
// A pass finds the softmaxes, unless the stats or a head's tiles have them. One more takes the sums
// and writes the gradient, or two if the gradient needs a sum.
#pragma once

#include "ops/soft/kinds.cuh"
#include "ops/soft/scores.cuh"

namespace fo {

// Numbers that start at 0, as team.cuh wants a state.
template <class Real, int kCount, class Combine>
struct Combined {
  Array<Real, kCount> values;

  static FO_DEVICE Combined empty() { return {}; }

  FO_DEVICE void merge(const Combined& other) {
    FO_UNROLL for (int i = 0; i < kCount; ++i) values.item[i] =
        Combine()(values.item[i], other.values.item[i]);
  }

  static FO_DEVICE void unite(Combined (&states)[1], const Team& team) {
    team.all_reduce(states[0].values, Combine());
  }
};

enum class Start { kFromStats, kFromLogits, kAsTheJobSays };

template <class Kind, class Share, Start kStart>
class SoftPasses {
 public:
  using Own = Scorer<Share, Kind::kHasTeacher>;
  using Real = typename Share::Real;
  using R = SoftRules<Real>;
  using P = SoftParams<Real>;
  using Token = SoftToken<Real>;
  using Stats = typename R::fo_soft_stats;

  FO_DEVICE SoftPasses(const P& params, const Seat& seat, const Token& token, bool is_counted)
      : p(params), seat_(seat), own_(p, token, seat.rank, is_counted), is_counted_(is_counted) {}

  // Returns the weighted loss, in a token's first thread.
  FO_DEVICE Real run(const Token& token) {
    if (!is_counted_) write_zeros();
    const Real factor = differentiates() ? token.factor() : 0;
    // Where a block has one token, all of its team skip the joins alike.
    if (!is_counted_ && p.unit_bits == 0) return deliver({}, {}, {}), 0;
    Stats stats =
        starts_from_logits() ? find_softmaxes() : token.template read_stats<Own::kFields>();
    Real loss = 0;
    FO_NO_UNROLL for (bool measures = starts_from_logits();; measures = false) {
      const bool writes = differentiates() && !(measures && needs_pull<Kind>(p));
      const Map map = R::fo_make_soft_map(&p.rules, stats);
      const Sums sums = take_classes(map, measures, writes, factor);
      if (measures) stats.pull = sums.item[kPull], loss = deliver(stats, map, sums);
      if (writes) finish_gradient(map, sums, factor);
      if (writes || !differentiates()) break;
    }
    leave_team(p);
    return loss;
  }

 private:
  using Map = typename R::fo_soft_map;
  using Sums = Array<Real, 4>;
  enum { kPull, kOther, kGradients, kScaleTerms };
  static constexpr int64_t kNowhere = INT64_MAX;

  FO_DEVICE bool starts_from_logits() const {
    return kStart == Start::kAsTheJobSays ? p.extras.measures : kStart == Start::kFromLogits;
  }

  FO_DEVICE bool differentiates() const {
    return kStart == Start::kFromStats || p.extras.differentiates;
  }
  FO_DEVICE bool sums_scale_terms() const {
    return !Kind::kHasTeacher && !Share::kIsPlain && p.extras.scale_gradient;
  }

  template <class State, int kSlices, class... Options>
  FO_DEVICE void join(State (&states)[kSlices], Options... options) {
    if (has_joined_) leave_team(p);  // or this one overwrites what a peer still reads of the last
    has_joined_ = true;
    join_team(p, seat_, states, options...);
  }

  template <class Combine, class Item, int kCount>
  FO_DEVICE Array<Item, kCount> joined(const Array<Item, kCount>& own) {
    Combined<Item, kCount, Combine> states[] = {{own}};
    join(states);
    return states[0].values;
  }

  template <class Visit>
  FO_DEVICE void sweep(Visit visit) {
    const int packs = is_counted_ ? own_.packs() : 0;
    FO_NO_UNROLL for (int pack = direction_ > 0 ? 0 : packs - 1; unsigned(pack) < unsigned(packs);
                      pack += direction_) {
      ScoredPack<Real> taken;
      own_.take(p, pack, direction_, taken);
      visit(taken);
    }
    direction_ = -direction_;
  }

  FO_DEVICE void write_zeros() const {
    if (!Kind::kHasTeacher || !p.has(FO_SOFT_GRADIENT)) return;
    PackValues<Real> zeros = {};
    FO_NO_UNROLL for (int pack = 0; pack < own_.packs(); ++pack)
        own_.write_gradients(p, pack, zeros);
  }

  FO_DEVICE Stats find_softmaxes() {
    constexpr int kModels = 1 + Kind::kHasTeacher;
    const AtRate<Real> term_of(p);
    MaxRest<Real> terms[kModels];
    FO_UNROLL for (auto& each : terms) each = MaxRest<Real>::empty();
    if (p.extras.tiles > 0) {
      FO_NO_UNROLL for (int tile = seat_.rank; is_counted_ && tile < p.extras.tiles;
                        tile += int(p.axis_lanes)) {
        FO_UNROLL for (int m = 0; m < kModels; ++m) {
          const auto own =
              load<MaxRest<float>>(p.extras.tile_sums[m] +
                                   (seat_.unit * p.extras.tiles + tile) * sizeof(MaxRest<float>));
          terms[m].merge({own.max, own.rest}, term_of);
        }
      }
    } else {
      sweep([&](const ScoredPack<Real>& pack) {
        FO_UNROLL for (int m = 0; m < kModels; ++m) {
          terms[m].absorb(batch_of<Real, kSoftPack>(
                              [&](int v) { return m == 0 ? pack.scores[v] : pack.targets[v]; }),
                          term_of);
        }
      });
    }
    join(terms, term_of);
    return stats_of<Kind::kHasTeacher>(terms[0], terms[kModels - 1]);
  }

  FO_DEVICE Sums take_classes(const Map& map, bool measures, bool writes, Real factor) {
    Sums sums = {}, described = {};
    const bool describes = !Share::kIsPlain && measures && p.extras.describes;
    sweep([&](const ScoredPack<Real>& pack) {
      PackValues<Real> gradients = {};
      apply_rule<Kind>(p, map, measures, pack.scores, pack.targets, sums.item[kPull],
                       sums.item[kOther], gradients);
      if (fold<kSoftPack>(Larger(), [&](int v) { return pack.scores[v]; }) == map.max)
        meet_largest(map, pack, gradients);
      if (describes) describe(map, pack, described);
      if (writes) write(map, pack, factor, gradients, sums);
    });
    if (describes) deliver_details(map, described);
    if constexpr (kStart == Start::kFromStats) {
      static_assert(Share::kIsPlain, "or it would need the scale's terms too");
      return {{0, 0, joined<Add>(Array<Real, 1>{{sums.item[kGradients]}}).item[0], 0}};
    } else {
      return joined<Add>(sums);
    }
  }

  FO_DEVICE void meet_largest(const Map& map, const ScoredPack<Real>& pack,
                              PackValues<Real>& gradients) {
    int first = 0;
    FO_UNROLL for (int v = kSoftPack - 1; v >= 0; --v) {
      if (pack.scores[v] != map.max) continue;
      first = v, best_logit_ = pack.logits[v];
      if (R::fo_has_leader(&map)) gradients[v] = 0;
    }
    best_ = min(best_, own_.spot(p, pack.index).class_at(first));
  }

  FO_DEVICE void describe(const Map& map, const ScoredPack<Real>& pack, Sums& sums) const {
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) {
      const auto own = R::fo_describe_class(&p.rules, &map, pack.scores[v]);
      sums.item[0] += own.entropy, sums.item[1] += own.squares;
      if (has_bit(own_.spot(p, pack.index).present, v)) sums.item[2] += own.total;
    }
  }

  FO_DEVICE void write(const Map& map, const ScoredPack<Real>& pack, Real factor,
                       PackValues<Real>& gradients, Sums& sums) const {
    sums.item[kGradients] += fold<kSoftPack>(Add(), [&](int v) { return gradients[v]; });
    if ((p.rules.student.applies && !(Share::kIsPlain && Kind::kHasTeacher)) ||
        Own::has(p, FO_SOFT_CLASS_MASK)) {
      FO_UNROLL for (int v = 0; v < kSoftPack; ++v) gradients[v] =
          R::fo_weighted(R::fo_soft_slope(&p.rules.student, pack.scores[v]), gradients[v]);
    }
    if (sums_scale_terms()) {
      sums.item[kScaleTerms] += fold<kSoftPack>(
          Add(), [&](int v) { return R::fo_weighted(gradients[v], pack.logits[v]); });
    }
    FO_UNROLL for (Real& gradient : gradients) gradient *= factor * own_.scale(p);
    if (Share::kIsPlain || p.has(FO_SOFT_GRADIENT)) own_.write_gradients(p, pack.index, gradients);
    if (Own::has(p, FO_SOFT_TARGET_GRADIENT)) write_target_gradients(map, pack, factor);
  }

  FO_DEVICE void write_target_gradients(const Map& map, const ScoredPack<Real>& pack,
                                        Real factor) const {
    PackValues<Real> gradients;
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) gradients[v] =
        R::fo_surprisal(&map, pack.scores[v], pack.targets[v]) *
        (factor * p.rules.one_less_smoothing);
    const Spot spot = own_.spot(p, pack.index);
    own_.weigh(p, spot, gradients);
    own_.write(p, FO_SOFT_TARGET_GRADIENT, spot, gradients);
  }

  // The thread that wrote a leader's place writes it again, so nothing needs to order the two.
  FO_DEVICE void finish_gradient(const Map& map, const Sums& sums, Real factor) const {
    const bool has_leader = is_counted_ && R::fo_has_leader(&map);
    if (!is_counted_ || (has_leader ? best_ == kNowhere : seat_.rank != 0)) return;
    const Real led = has_leader ? (map.total - sums.item[kGradients]) *
                                      R::fo_soft_slope(&p.rules.student, map.max)
                                : 0;
    if (has_leader && p.has(FO_SOFT_GRADIENT)) {
      write_number(own_.class_address(p, FO_SOFT_GRADIENT, best_),
                   p.operand[FO_SOFT_GRADIENT].dtype, led * factor * own_.scale(p));
    }
    if (sums_scale_terms()) {
      Token(p, seat_.unit)
          .note(p.extras.scale_gradient,
                (sums.item[kScaleTerms] + R::fo_weighted(led, best_logit_)) * factor);
    }
  }

  FO_DEVICE void deliver_details(const Map& map, const Sums& own) {
    const Sums sums = joined<Add>(own);
    const double classes = double(p.dims[kAxis].size);
    const auto from_end =
        joined<Larger>(Array<double, 1>{{best_ == kNowhere ? 0 : classes - double(best_)}});
    if (seat_.rank != 0 || !is_counted_) return;
    note_details(from_end.item[0] > 0 ? int64_t(classes - from_end.item[0]) : 0,
                 R::fo_finish_details(&p.rules, &map, {sums.item[0], sums.item[1], sums.item[2]}));
  }

  FO_DEVICE void note_details(int64_t argmax, const typename R::fo_soft_details& details) const {
    const Token token(p, seat_.unit);
    token.note(p.extras.details[FO_ARGMAX_PLACE], argmax);
    token.note(p.extras.details[FO_MEAN_LOGIT_PLACE], details.total);
    token.note(p.extras.details[FO_LOG_SUM_SQ_PROBS_PLACE], details.squares);
    token.note(p.extras.details[FO_ENTROPY_PLACE], details.entropy);
  }

  FO_DEVICE Real deliver(const Stats& stats, const Map& map, const Sums& sums) const {
    if (seat_.rank != 0 || !starts_from_logits()) return 0;
    const Token token(p, seat_.unit);
    if (!token.exists()) return 0;
    if (!Share::kIsPlain && !is_counted_) note_details(0, {});
    const Real loss = Kind::loss(p, map, sums.item[kPull], sums.item[kOther]);
    return token.template write_results<Own::kFields>(is_counted_, stats, loss);
  }

  const P& p;
  const Seat& seat_;
  const Own own_;
  const bool is_counted_;
  bool has_joined_ = false;
  int direction_ = 1;
  int64_t best_ = kNowhere;  // the first of this thread's classes with the largest score
  Real best_logit_ = 0;
};

template <class Kind, class Share, Start kStart>
FO_KERNEL(Share::kBlocks)
void soft_passes_kernel(FO_PARAMS(SoftParams<typename Share::Real>) p) {
  const Seat seat = Share::take_seat(p);
  wait_for_earlier_kernels();
  const SoftToken<typename Share::Real> token(p, seat.unit);
  const bool is_counted = token.is_counted();
  const auto loss = SoftPasses<Kind, Share, kStart>(p, seat, token, is_counted).run(token);
  if (kStart != Start::kFromStats) leave_soft_total(p, seat, loss, is_counted);
}

template <class Kind, class Share, Start kStart>
bool start_kind(const fo_soft_job& job, const fo_plan& plan, const fo_launch& where,
                fo_error* error) {
  return launch<soft_passes_kernel<Kind, Share, kStart>>(
      make_soft_params<typename Share::Real>(job, plan, where), shape_of(plan), where, error);
}

template <class Share, Start kStart>
SoftLauncher* launcher_for(const fo_soft_options& options) {
  if (!options.has_teacher) return start_kind<AgainstProbabilities, Share, kStart>;
  using Mixed = std::conditional_t<Share::kIsPlain, AgainstFittedMixture, AgainstMixture>;
  return fo_mixes(&options) ? start_kind<Mixed, Share, kStart>
                            : start_kind<AgainstTeacher, Share, kStart>;
}

}  // namespace fo
