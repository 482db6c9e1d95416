// log(sum(exp(scores))), and the stats if there is room for them.
#include "ops/slices/stats.cuh"
#include "skeletons/dispatch.cuh"

namespace fo {

// Within 2^-15 of itself.
FO_DEVICE float rough_log1p(float x) {
  return x < 0x1p-7F ? fma(x, -0.5F * x, x) : 0.6931471805599453F * log2_approx(1 + x);
}

struct logsumexp : SliceOperator<fo_logsumexp_op> {
  template <class Real>
  using State = MaxRest<Real>;

  template <class Real, int kSlices>
  static FO_DEVICE void finish(const SliceParams<Real>& p, const Cursor& unit,
                               const MaxRest<Real> (&states)[kSlices]) {
    const uint32_t present = low_bits(unit.width);
    Real results[1][kSlices];
    // Over a few ranks the log is most of the work, and 16 bits show nothing of a rough one's
    // error.
    if (sizeof(Real) == sizeof(float) && FO_IS_16_BITS(p.operand[FO_PER_SLICE].dtype)) {
      FO_UNROLL for (int s = 0; s < kSlices; ++s) {
        results[0][s] = states[s].max + rough_log1p(float(states[s].rest));
      }
    } else {
      FO_UNROLL for (int s = 0; s < kSlices; ++s) results[0][s] =
          states[s].max + log1p(states[s].rest);
    }
    write_values(p.operand[FO_PER_SLICE], unit.at[FO_PER_SLICE], present, results);
    if (p.operand[FO_STATS].data) write_stats(p, unit, states);
  }
};

}  // namespace fo

FO_DEFINE_SLICE_OPERATOR(logsumexp)
