// Soft targets over so few classes that a team would have little to share. A block stages a box of
// whole tokens, and a thread takes one at a time. Backward makes the stats again, which costs less
// than waiting for them.
#include "device/stage.cuh"
#include "ops/soft/kinds.cuh"
#include "ops/soft/scores.cuh"

namespace fo {
namespace {

using R = SoftRules<float>;
using P = Staged<SoftParams<float>>;

template <class Kind>
class StagedToken {
 public:
  FO_DEVICE StagedToken(const P& params, int logits, int targets)
      : p(params), logits_(logits), targets_(targets) {}

  // Without its `pull`.
  FO_DEVICE R::fo_soft_stats find_softmaxes() const {
    MaxRest<float> student = MaxRest<float>::empty(), teacher = student;
    const auto absorb = [&](MaxRest<float>& terms, const auto& strip) {
      constexpr int kCount = sizeof strip / sizeof(float);
      terms.absorb(batch_of<float, kCount>([&](int i) { return strip[i]; }), AtRate<float>(p));
    };
    for_each_strip([&](int, const auto& scores, const auto& targets) {
      absorb(student, scores);
      if (Kind::kHasTeacher) absorb(teacher, targets);
    });
    return stats_of<Kind::kHasTeacher>(student, teacher);
  }

  FO_DEVICE R::fo_soft_class sum_classes(const R::fo_soft_stats& stats) const {
    const R::fo_soft_map map = R::fo_make_soft_map(&p.rules, stats);
    R::fo_soft_class sums = {};
    for_each_strip([&](int, const auto& scores, const auto& targets) {
      float unused[sizeof scores / sizeof(float)];
      apply_rule<Kind>(p, map, true, scores, targets, sums.pull, sums.other, unused);
    });
    return sums;
  }

  // They may replace the logits.
  FO_DEVICE void write_gradients(const R::fo_soft_stats& stats, float factor, int gradients) const {
    const R::fo_soft_map map = R::fo_make_soft_map(&p.rules, stats);
    const float leading_score = R::fo_has_leader(&map) ? map.max : NAN;
    int leader = -1;
    float others = 0;
    Kind::with_rule(p, map, [&](auto rule) {
      for_each_strip([&](int first, const auto& scores, const auto& targets) {
        constexpr int kCount = sizeof scores / sizeof(float);
        float values[kCount];
        FO_UNROLL for (int i = 0; i < kCount; ++i) {
          values[i] = rule(scores[i], targets[i]).gradient;
          if (scores[i] == leading_score) {
            leader = first + i;
          } else {
            others += values[i];
          }
        }
        if (is_scaled()) {
          FO_UNROLL for (int i = 0; i < kCount; ++i) values[i] =
              R::fo_weighted(R::fo_soft_slope(&p.rules.student, scores[i]), values[i]);
        }
        for_each_place<kCount>(FO_SOFT_GRADIENT, gradients, first, [&](int i, char* to, auto type) {
          store(to, round_to<decltype(type)>(values[i] * factor));
        });
      });
    });
    if (leader < 0) return;
    for_each_place<1>(FO_SOFT_GRADIENT, gradients, leader, [&](int, char* to, auto type) {
      store(to, round_to<decltype(type)>((map.total - others) * factor));
    });
  }

 private:
  FO_DEVICE bool is_scaled() const { return !Kind::kHasTeacher && p.rules.student.applies; }

  // Calls move(i, the address of class first + i, a value of its type).
  template <int kCount, class Move>
  FO_DEVICE void for_each_place(int operand, int start, int first, Move move) const {
    const int step = p.staging.region[operand].step[kAxis];
    char* const at = shared_memory() + start + first * step;
    with_dtype<float>(p.operand[operand].dtype, [&](auto type) {
      FO_UNROLL for (int i = 0; i < kCount; ++i) move(i, at + i * step, type);
    });
  }

  // Calls visit(the first class, a few scores from there, their targets).
  template <class Visit>
  FO_DEVICE void for_each_strip(Visit visit) const {
    const float share = p.rules.smoothing * reciprocal(p.rules.classes);
    in_strips(int(p.dims[kAxis].size), [&](int first, auto count) {
      constexpr int kCount = decltype(count)::value;
      float scores[kCount], targets[kCount];
      for_each_place<kCount>(FO_SOFT_LOGITS, logits_, first, [&](int i, char* from, auto type) {
        scores[i] = widen(load<decltype(type)>(from));
      });
      for_each_place<kCount>(FO_SOFT_TARGET, targets_, first, [&](int i, char* from, auto type) {
        targets[i] = widen(load<decltype(type)>(from));
        if (!Kind::kHasTeacher) targets[i] = R::fo_smoothed_target(&p.rules, share, targets[i]);
      });
      if (is_scaled()) {
        FO_UNROLL for (float& score : scores) score =
            R::fo_soft_scaled(p.rules.student.scale, score);
      }
      visit(first, scores, targets);
    });
  }

  const P& p;
  int logits_, targets_;
};

}  // namespace

template <class Kind, bool kDifferentiates>
FO_KERNEL(FO_STAGED_BLOCKS)
void soft_few_classes_kernel(FO_PARAMS(P) p) {
  Stage<P> stage(p);
  wait_for_earlier_kernels();
  stage.fetch(0);
  stage.await();
  const Cursor first = stage.cursor({});
  const Runs gradients = kDifferentiates ? stage.piece(0) : Runs();
  float total = 0, count = 0;
  stage.for_each_whole_slice([&](const BoxSeat& own) {
    Cursor at = {{}, 0, 1};
    FO_UNROLL for (int operand : {FO_SOFT_LOSS, FO_SOFT_STATS}) at.at[operand] =
        stage.in_global(first, operand, own);
    const SoftToken<float> token(p, at);
    const float factor = kDifferentiates ? token.unweighted_factor() * p.rules.student.scale : 0;
    const StagedToken<Kind> staged(p, stage.start_of(FO_SOFT_LOGITS, own),
                                   stage.start_of(FO_SOFT_TARGET, own));
    R::fo_soft_stats stats = staged.find_softmaxes();
    R::fo_soft_class sums = {};
    if (!kDifferentiates || needs_pull<Kind>(p)) sums = staged.sum_classes(stats);
    stats.pull = sums.pull;
    if constexpr (kDifferentiates) {
      staged.write_gradients(stats, factor,
                             gradients.shared + stage.offset_in_box(FO_SOFT_GRADIENT, own));
    } else {
      const float loss = Kind::loss(p, R::fo_make_soft_map(&p.rules, stats), sums.pull, sums.other);
      token.template write_weighted<kSoftFields<Kind::kHasTeacher>>(stats, loss);
      total += loss, count += 1;
    }
  });
  if constexpr (kDifferentiates) {
    sync_block();  // or a thread copies out a token that its neighbours have not finished
    const fo_runs& layout = p.staging.region[FO_SOFT_GRADIENT].runs;
    with_dtype<float>(p.operand[FO_SOFT_GRADIENT].dtype,
                      [&](auto type) { drain_runs<decltype(type)>(layout, gradients); });
  } else if (p.extras.total) {
    leave_total(p.totals, blockIdx.x, {1, int(blockDim.x)}, total, count);
  }
}

bool take_few_classes(const fo_soft_job& job, const fo_plan& plan, const fo_launch& where,
                      fo_error* error) {
  const auto start = [&](auto kind) {
    using Kind = decltype(kind);
    const auto each = job.extras.differentiates ? launch<soft_few_classes_kernel<Kind, true>, P>
                                                : launch<soft_few_classes_kernel<Kind, false>, P>;
    return each(make_staged(make_soft_params<float>(job, plan, where), plan), shape_of(plan), where,
                error);
  };
  if (!job.options.has_teacher) return start(AgainstProbabilities());
  return fo_mixes(&job.options) ? start(AgainstFittedMixture()) : start(AgainstTeacher());
}

}  // namespace fo
