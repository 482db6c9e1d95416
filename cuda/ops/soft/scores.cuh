// From a pack as it lies in memory to the scores and targets that the rules take.
#pragma once

#include "ops/soft/vector_share.cuh"

namespace fo {

// A class that is absent or masked out has a score of -inf. An absent one adds to no sum.
template <class Real>
struct ScoredPack {
  int index;
  PackValues<Real> logits, scores, targets;
};

// A pack's values as states.cuh wants them.
template <class Real, int kCount_, class ValueAt>
struct ValueBatch {
  static constexpr int kCount = kCount_;
  ValueAt value_at;

  FO_DEVICE Real largest(Real* others) const { return knock_out<kCount>(others, value_at); }
};

template <class Real, int kCount, class ValueAt>
FO_DEVICE auto batch_of(ValueAt value_at) {
  return ValueBatch<Real, kCount, ValueAt>{value_at};
}

template <class Share, bool kHasTeacher>
class Scorer : public Share {
 public:
  using Real = typename Share::Real;
  using R = SoftRules<Real>;
  using P = SoftParams<Real>;
  static constexpr int kFields = kSoftFields<kHasTeacher>;

  FO_DEVICE Scorer(const P& p, const SoftToken<Real>& token, int lane, bool reads,
                   int packs_at_once = 1)
      : Share(p, token, lane) {
    if (reads) this->start_reading(p, packs_at_once);
    if constexpr (!kHasTeacher) {
      scale_ = token.read(FO_SOFT_SCALE, p.rules.student.scale);
      share_ = p.rules.smoothing / fmax(token.read(FO_SOFT_CLASS_COUNT, p.rules.classes), Real(1));
    }
  }

  FO_DEVICE Real scale(const P& p) const { return kHasTeacher ? p.rules.student.scale : scale_; }

  FO_DEVICE void take(const P& p, int pack, int direction, ScoredPack<Real>& into) const {
    into.index = pack;
    Share::take(p, pack, direction, into.logits, into.targets);
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) into.scores[v] = into.logits[v];
    transform(p.rules.student, scale(p), into.scores);
    if constexpr (kHasTeacher) {
      transform(p.rules.teacher, p.rules.teacher.scale, into.targets);
    } else if (p.rules.smoothing != 0 || has(p, FO_SOFT_CLASS_MASK) ||
               has(p, FO_SOFT_CLASS_WEIGHT)) {
      const Spot spot = this->spot(p, pack);
      const uint32_t kept = has(p, FO_SOFT_CLASS_MASK) ? this->read_kept(p, spot) : spot.present;
      FO_UNROLL for (int v = 0; v < kSoftPack; ++v) {
        into.targets[v] =
            R::fo_smoothed_target(&p.rules, has_bit(kept, v) ? share_ : 0, into.targets[v]);
        if (!Share::kIsPlain && !has_bit(kept, v)) into.scores[v] = -INFINITY;
      }
      weigh(p, spot, into.targets);
    }
  }

  // For the operands that only probabilities come with.
  static FO_DEVICE bool has(const P& p, int operand) {
    return !kHasTeacher && !Share::kIsPlain && p.has(operand);
  }

  FO_DEVICE void weigh(const P& p, const Spot& spot, PackValues<Real>& values) const {
    if (!has(p, FO_SOFT_CLASS_WEIGHT)) return;
    PackValues<Real> weights;
    this->read(p, FO_SOFT_CLASS_WEIGHT, spot, weights);
    FO_UNROLL for (int v = 0; v < kSoftPack; ++v) values[v] *= weights[v];
  }

 private:
  static FO_DEVICE void transform(const typename R::fo_soft_transform& by, Real scale,
                                  PackValues<Real>& values) {
    if (!by.applies || (Share::kIsPlain && kHasTeacher)) return;
    if (!Share::kIsPlain && by.softcap != 0) {
      FO_UNROLL for (Real& value : values) value = R::fo_soft_capped(&by, scale, value);
    } else {
      FO_UNROLL for (Real& value : values) value = R::fo_soft_scaled(scale, value);
    }
  }

  Real scale_ = 1, share_ = 0;  // the second is smoothing's, of each class
};

}  // namespace fo
