// Cross entropy and either KL from one read, with sums that are restated as the maxima rise.
#include "ops/soft/scores.cuh"

namespace fo {

using R = SoftRules<float>;
using Rate = AtRate<float>;
constexpr int kPacks = 2, kClasses = kPacks * kSoftPack;  // that share a restating
// A divergence's maxima may lag this far behind. Each is still a class's score, so backward finds a
// leader that is the true one, or none.
constexpr float kSlack = 2;
// Packs that weigh up to this many times the divergence so far need no series for their small gaps.
constexpr float kMostCancelled = 4;

struct Packs {
  ScoredPack<float> item[kPacks];

  FO_DEVICE float score(int i) const { return item[i / kSoftPack].scores[i % kSoftPack]; }
  FO_DEVICE float target(int i) const { return item[i / kSoftPack].targets[i % kSoftPack]; }
};

// `mass` sums the targets, and `moment` each times its score's distance below the maximum.
struct alignas(FO_VECTOR_BYTES) EntropyState {
  static constexpr bool kHasTeacher = false;
  using Terms = MaxRest<float>;
  Terms terms;
  float mass, moment;

  static FO_DEVICE EntropyState empty() { return {Terms::empty(), 0, 0}; }

  FO_DEVICE float top() const { return Terms::finite(terms.max); }
  FO_DEVICE float moment_against(float higher) const {
    return moment + R::fo_weighted(mass, higher - top());
  }

  FO_DEVICE void absorb(const Packs& packs, Rate) {
    const EntropyState before = *this;
    terms.absorb(batch_of<float, kClasses>([&](int i) { return packs.score(i); }));
    mass += fold<kClasses>(Add(), [&](int i) { return packs.target(i); });
    moment = before.moment_against(top()) + fold<kClasses>(Add(), [&](int i) {
               return R::fo_weighted(packs.target(i), top() - packs.score(i));
             });
  }

  FO_DEVICE void merge(const EntropyState& other, Rate) {
    const EntropyState before = *this;
    terms.merge(other.terms);
    mass += other.mass;
    moment = before.moment_against(top()) + other.moment_against(top());
  }

  static FO_DEVICE void unite(EntropyState (&states)[1], const Team& team, Rate) {
    Terms all[] = {states[0].terms};
    Terms::unite(all, team);
    Array<float, 2> sums = {{states[0].mass, states[0].moment_against(Terms::finite(all[0].max))}};
    team.all_reduce(sums, Add());
    states[0] = {all[0], sums.item[0], sums.item[1]};
  }

  FO_DEVICE float finish(const R::fo_soft_rules& r, R::fo_soft_stats& stats) const {
    stats = {terms.max, R::fo_defined_rest(terms.max, terms.rest), mass};
    const R::fo_soft_map map = R::fo_make_soft_map(&r, stats);
    return R::fo_entropy_loss(&r, &map, mass, moment);
  }
};

// For KL(a || b). Each model has its maximum and its sum of terms, and a class's gap is between its
// two terms. Then `pulled` sums a's terms times the gaps, and `bent` sums fo_divergence_term. Near
// agreement all gaps are small, and so is what the unequal sums leave to correct.
template <bool kReverses>
struct alignas(FO_VECTOR_BYTES) DivergenceState {
  static constexpr bool kHasTeacher = true;
  MaxSum<float> a, b;
  float pulled, bent;

  static FO_DEVICE DivergenceState empty() {
    return {MaxSum<float>::empty(), MaxSum<float>::empty(), 0, 0};
  }

  // Against maxima that are at least its own, by which every gap moves alike.
  FO_DEVICE DivergenceState against(float top_a, float top_b, Rate term_of) const {
    const float shrink_a = term_of(a.max - top_a), shrink_b = term_of(b.max - top_b);
    const float sum_a = a.sum * shrink_a, sum_b = b.sum * shrink_b;
    const float move = ((b.max - a.max) - (top_b - top_a)) * term_of.rate;
    const float moved = sum_a == 0 ? 0 : fma(move, sum_a, pulled * shrink_a);
    const float bend = move * R::fo_bend_of_exp(move);
    const float slightly = fma(bent, shrink_b, fma((move + bend) * shrink_a, pulled, bend * sum_a));
    const bool is_slight = fabs(move) < 0.5F && fabs(pulled) < INFINITY;
    return {{top_a, sum_a},
            {top_b, sum_b},
            moved,
            R::either(is_slight, slightly, (sum_b - sum_a) - moved)};
  }

  FO_DEVICE void add(const DivergenceState& other) {
    a.sum += other.a.sum, b.sum += other.b.sum, pulled += other.pulled, bent += other.bent;
  }

  FO_DEVICE void absorb(const Packs& packs, Rate term_of) {
    const auto a_at = [&](int i) { return kReverses ? packs.score(i) : packs.target(i); };
    const auto b_at = [&](int i) { return kReverses ? packs.target(i) : packs.score(i); };
    const float top_a = fmin(fmax(a.max, fold<kClasses>(Larger(), a_at)), FLT_MAX);
    const float top_b = fmin(fmax(b.max, fold<kClasses>(Larger(), b_at)), FLT_MAX);
    if (fmax(top_a - a.max, top_b - b.max) * term_of.rate > kSlack)
      *this = against(top_a, top_b, term_of);
    const float shift = b.max - a.max;
    float of_a[kClasses], of_b[kClasses], distances[kClasses], moment = 0;
    FO_UNROLL for (int i = 0; i < kClasses; ++i) {
      of_a[i] = term_of(a_at(i) - a.max), of_b[i] = term_of(b_at(i) - b.max);
      distances[i] = (b_at(i) - a_at(i)) - shift;
      if (of_a[i] != 0) moment = fma(of_a[i], distances[i], moment);
    }
    DivergenceState own = {{0, fold<kClasses>(Add(), [&](int i) { return of_a[i]; })},
                           {0, fold<kClasses>(Add(), [&](int i) { return of_b[i]; })},
                           moment * term_of.rate};
    own.bent = (own.b.sum - own.a.sum) - own.pulled;
    if (own.a.sum > kMostCancelled * (bent + own.bent)) {
      own.bent = fold<kClasses>(Add(), [&](int i) {
        const float gap = distances[i] * term_of.rate;
        return R::fo_divergence_term(of_a[i], of_b[i], gap, R::fo_weighted(of_a[i], gap));
      });
    }
    add(own);
  }

  FO_DEVICE void merge(const DivergenceState& other, Rate term_of) {
    *this = against(fmax(a.max, other.a.max), fmax(b.max, other.b.max), term_of);
    add(other.against(a.max, b.max, term_of));
  }

  static FO_DEVICE void unite(DivergenceState (&states)[1], const Team& team, Rate term_of) {
    Array<float, 2> tops = {{states[0].a.max, states[0].b.max}};
    team.all_reduce(tops, Larger());
    const DivergenceState own = states[0].against(tops.item[0], tops.item[1], term_of);
    Array<float, 4> sums = {{own.a.sum, own.b.sum, own.pulled, own.bent}};
    team.all_reduce(sums, Add());
    states[0] = {{own.a.max, sums.item[0]}, {own.b.max, sums.item[1]}, sums.item[2], sums.item[3]};
  }

  FO_DEVICE float finish(const R::fo_soft_rules&, R::fo_soft_stats& stats) const {
    const float ratio = b.sum / a.sum;
    const bool is_near = fabs(ratio - 1) < 0.35F && fabs(pulled) < a.sum;
    const float gap = is_near ? log1p((pulled + bent) / a.sum) : log(ratio);
    float loss = is_near ? bent / a.sum - gap * R::fo_bend_of_exp(gap) : gap - pulled / a.sum;
    const float defined = ratio > 0 && ratio < INFINITY ? 0 : NAN;
    loss = (loss < 0 ? 0 : loss) + defined;
    const MaxSum<float> student = kReverses ? a : b, teacher = kReverses ? b : a;
    stats = {student.max, student.sum - 1 + defined, loss,
             teacher.max, teacher.sum - 1 + defined, (kReverses ? gap : -gap) + defined};
    return loss;
  }
};

template <class State, class Share>
FO_KERNEL(Share::kBlocks)
void soft_one_pass_kernel(FO_PARAMS(SoftParams<float>) p) {
  using Own = Scorer<Share, State::kHasTeacher>;
  const Seat seat = Share::take_seat(p);
  wait_for_earlier_kernels();
  const SoftToken<float> token(p, seat.unit);
  const bool is_counted = token.is_counted(), reads = is_counted && !p.resumes;
  const Own own(p, token, seat.rank, reads, kPacks);
  State states[] = {State::empty()};
  FO_NO_UNROLL for (int first = 0, end = reads ? own.packs() : 0; first < end; first += kPacks) {
    Packs packs;
    FO_UNROLL for (int k = 0; k < kPacks; ++k) own.take(p, first + k, 1, packs.item[k]);
    states[0].absorb(packs, Rate(p));
  }
  if (!join_team(p, seat, states, Rate(p))) return;
  float loss = 0;
  if (seat.rank == 0 && token.exists()) {
    R::fo_soft_stats stats;
    loss = states[0].finish(p.rules, stats);
    loss = SoftToken<float>(p, seat.unit).write_results<Own::kFields>(is_counted, stats, loss);
  }
  leave_team(p);
  leave_soft_total(p, seat, loss, is_counted);
}

bool measure_in_one_pass(const fo_soft_job& job, const fo_plan& plan, const fo_launch& where,
                         fo_error* error) {
  const auto p = make_soft_params<float>(job, plan, where);
  const auto with = [&](auto* share) {
    const auto start = [&](auto state) {
      return launch_teams<
          soft_one_pass_kernel<decltype(state), std::remove_pointer_t<decltype(share)>>>(
          p, Finishers::kFirstBlock, plan, where, error);
    };
    if (!job.options.has_teacher) return start(EntropyState());
    return p.rules.reverses ? start(DivergenceState<true>()) : start(DivergenceState<false>());
  };
  if (plan.access != FO_VECTOR) return with(static_cast<SingleShare<float>*>(nullptr));
  return plan.width == kSoftPack ? with(static_cast<NarrowShare*>(nullptr))
                                 : with(static_cast<SplitShare*>(nullptr));
}

}  // namespace fo
