// log(sum(weights * exp(input))). With room for the sums' signs, the log of their magnitudes.
#include "ops/slices/stats.cuh"
#include "skeletons/dispatch.cuh"

namespace fo {

// As lane_weighted_sums in cpu/vector/weighted_sums.h. It is padded to the planner's four values.
template <class Real>
struct alignas(FO_VECTOR_BYTES) LeadRest {
  static constexpr Real kHighest = MaxSum<Real>::kHighest;
  Real max, lead, rest;

  static FO_DEVICE LeadRest empty() { return {-kHighest, 0, 0}; }

  FO_DEVICE LeadRest against(Real top) const {
    return max < top ? LeadRest{top, 0, (lead + rest) * exponential(max - top)} : *this;
  }

  // For one with the same maximum.
  FO_DEVICE LeadRest plus(const LeadRest& other) const {
    return {other.max, lead + other.lead, rest + other.rest};
  }

  template <class Batch>
  static FO_DEVICE LeadRest of(const Batch& batch) {
    LeadRest state = empty();
    state.template absorb<true>(batch);
    return state;
  }

  // In parts, since a tile of 16 bits that is widened all at once spills registers.
  template <bool kIsEmpty = false, int kFirst = 0, class Batch>
  FO_DEVICE void absorb(const Batch& batch) {
    constexpr int kEnd = Batch::kCount < kFirst + 16 ? Batch::kCount : kFirst + 16;
    // A weight of 0 removes its element, even a NaN.
    const auto value = [&](int i) { return batch.get(1, i) == 0 ? -INFINITY : batch.get(0, i); };
    const Real top = fmin(fmax(max, fold<kEnd - kFirst, kFirst>(Larger(), value)), kHighest);
    LeadRest part = {top, 0, 0};
    FO_UNROLL for (int i = kFirst; i < kEnd; ++i) {
      const Real weight = batch.get(1, i), gap = value(i) - top;
      // Outside the choice, or each exponential of fp64 gets a branch.
      const Real with_term = fma(weight, exponential(gap), part.rest);
      part.lead = gap == 0 ? part.lead + weight : part.lead;
      part.rest = gap == 0 ? part.rest : with_term;
    }
    *this = kIsEmpty ? part : against(top).plus(part);
    if constexpr (kEnd < Batch::kCount) absorb<false, kEnd>(batch);
  }

  FO_DEVICE void merge(const LeadRest& other) {
    const Real top = fmax(max, other.max);
    *this = against(top).plus(other.against(top));
  }

  template <int kSlices, class Team>
  static FO_DEVICE void unite(LeadRest (&states)[kSlices], const Team& team) {
    Array<Real, kSlices> tops, leads, rests;
    FO_UNROLL for (int s = 0; s < kSlices; ++s) tops.item[s] = states[s].max;
    team.all_reduce(tops, Larger());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      const LeadRest own = states[s].against(tops.item[s]);
      leads.item[s] = own.lead;
      rests.item[s] = own.rest;
    }
    team.all_reduce(leads, Add());
    team.all_reduce(rests, Add());
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      states[s] = {tops.item[s], leads.item[s], rests.item[s]};
    }
  }

  FO_DEVICE MaxSum<Real> whole() const { return {max, lead + rest}; }

  // Near 1, the rounded sum would lose the small terms that are all of the result.
  FO_DEVICE Real log_of_magnitude() const {
    const Real sum = lead + rest;
    const Real lost = fabs(lead) < fabs(rest) ? lead - (sum - rest) : rest - (sum - lead);
    return max + (log(fabs(sum)) + (fabs(fabs(sum) - 1) < Real(0.5) ? lost * reciprocal(sum) : 0));
  }
};

struct weighted_logsumexp : SliceOperator<fo_weighted_logsumexp_op> {
  template <class Real>
  using State = LeadRest<Real>;

  template <class Real, int kSlices>
  static FO_DEVICE void finish(const SliceParams<Real>& p, const Cursor& unit,
                               const LeadRest<Real> (&states)[kSlices]) {
    const uint32_t present = low_bits(unit.width);
    const bool has_signs = p.operand[FO_SIGNS].data != nullptr;
    Real results[1][kSlices];
    Real signs[1][kSlices];
    FO_UNROLL for (int s = 0; s < kSlices; ++s) {
      const Real sum = states[s].whole().sum;
      signs[0][s] = sum < 0 ? -1 : sum > 0 ? 1 : sum;
      results[0][s] = sum < 0 && !has_signs ? NAN : states[s].log_of_magnitude();
    }
    write_values(p.operand[FO_PER_SLICE], unit.at[FO_PER_SLICE], present, results);
    if (has_signs) write_values(p.operand[FO_SIGNS], unit.at[FO_SIGNS], present, signs);
    if (p.operand[FO_STATS].data) write_stats(p, unit, states);
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(weighted_logsumexp)
