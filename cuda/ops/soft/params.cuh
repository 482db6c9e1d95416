// A job against soft targets as a kernel receives it, and what it reads and writes of a token.
#pragma once

#include <cfloat>

#include "device/operands.cuh"
#include "ops/soft/mixture.cuh"
#include "skeletons/totals.cuh"

extern "C" {
#include "core/head/tiles.h"
#include "plan/soft.h"
}

namespace fo {

template <class Real>
struct SoftRules {
  using fo_real = Real;
  using fo_number = Real;
  using fo_truth = bool;
#define FO_RULE static FO_DEVICE
#define FO_UNROLLED FO_UNROLL
#define FO_ALL(number) Real(number)
#define FO_SELECT(truth, a, b) either(truth, a, b)
#define fo_abs_of fabs
#define fo_tanh tanh
#define fo_log1p log1p
#define fo_inverse reciprocal
#define fo_larger fmax
#define fo_smaller smaller_or_nan
#define fo_product rounded_product
#define fo_fma fma
#define fo_multiply_add fma

  // With both at hand, the compiler makes no branch.
  FO_RULE Real either(bool truth, Real a, Real b) { return truth ? a : b; }

  template <class Options>
  FO_RULE float fo_exp_at_rate(const Options* r, float x) {
    return exp2_approx(x * r->binary_rate);
  }

  template <class Options>
  FO_RULE double fo_exp_at_rate(const Options* r, double x) {
    return exp(x * r->rate);
  }

  FO_RULE float fo_rough_log1p(float x) { return log2_approx(1 + x) * 0.6931471805599453F; }
  FO_RULE double fo_rough_log1p(double x) { return log1p(x); }

#include "core/soft/rules.h"
};

template <class Real>
struct SoftParams : Params<Real, FO_SOFT_OPERANDS> {
  typename SoftRules<Real>::fo_soft_rules rules;
  fo_soft_extras extras;
  bool across;  // see fo_plan
  Real absent_target;
  char* totals;
  Mixture mixture;

  FO_DEVICE bool has(int operand) const { return this->operand[operand].data; }
};

static_assert(sizeof(SoftParams<double>) <= 4096, "the limit on a kernel's arguments");

template <class Real>
SoftParams<Real> make_soft_params(const fo_soft_job& job, const fo_plan& plan,
                                  const fo_launch& where) {
  SoftParams<Real> p = {{},
                        SoftRules<Real>::fo_make_soft_rules(&job),
                        job.extras,
                        plan.across,
                        job.options.has_teacher ? -INFINITY : 0,
                        static_cast<char*>(where.workspace) + plan.totals_offset,
                        fo_mixes(&job.options) ? Mixture(job.options.beta) : Mixture()};
  fill_params(job.operands, plan, where, p);
  if (job.extras.slab_step != 0)
    p.operand[FO_SOFT_GRADIENT].pack_step =
        plan.axis_lanes * plan.width / FO_STEP * job.extras.slab_step;
  return p;
}

// The temperature, for a state's merge and unite.
template <class Real>
struct AtRate {
  Real rate, binary_rate;

  FO_DEVICE explicit AtRate(const SoftParams<Real>& p)
      : rate(p.rules.rate), binary_rate(p.rules.binary_rate) {}
  FO_DEVICE Real operator()(Real x) const { return SoftRules<Real>::fo_exp_at_rate(this, x); }
};

template <class Real>
FO_DEVICE void write_number(char* to, int dtype, Real value) {
  with_dtype<Real>(dtype, [&](auto type) { store(to, round_to<decltype(type)>(value)); });
}

template <bool kHasTeacher>
constexpr int kSoftFields = kHasTeacher ? FO_STATS_OF_TEACHER : FO_STATS_OF_PROBABILITIES;

// All but `pull`, from each model's terms.
template <bool kHasTeacher, class Real>
FO_DEVICE typename SoftRules<Real>::fo_soft_stats stats_of(MaxRest<Real> student,
                                                           MaxRest<Real> teacher) {
  using R = SoftRules<Real>;
  const Real rest = R::fo_defined_rest(student.max, student.rest);
  if (!kHasTeacher) return {student.max, rest};
  const Real teacher_rest = R::fo_defined_rest(teacher.max, teacher.rest);
  return {student.max, rest, 0, teacher.max, teacher_rest, R::fo_gap_of_sums(rest, teacher_rest)};
}

// Found anew where it is needed, or each operand's pointer would hold registers all along.
template <class Real>
struct SoftToken : Cursor {
  using R = SoftRules<Real>;
  using Stats = typename R::fo_soft_stats;
  const SoftParams<Real>& p;

  FO_DEVICE SoftToken(const SoftParams<Real>& params, int64_t unit) : p(params) {
    forget_origin(unit);
    static_cast<Cursor&>(*this) = find_unit<Walk::kRows, 1>(p, unit);
    if (p.extras.end && p.extras.first + unit >= *p.extras.end) width = 0;
  }

  FO_DEVICE SoftToken(const SoftParams<Real>& params, const Cursor& at) : Cursor(at), p(params) {}

  FO_DEVICE bool exists() const { return width > 0; }

  FO_DEVICE bool is_counted() const {
    if (!exists() || !p.has(FO_SOFT_TOKEN_MASK)) return exists();
    const char* flag = at[FO_SOFT_TOKEN_MASK];
    return (p.operand[FO_SOFT_TOKEN_MASK].dtype == FO_BOOL ? load<uint8_t>(flag)
                                                           : load<int32_t>(flag)) != 0;
  }

  FO_DEVICE Real read(int operand, Real otherwise) const {
    if (!exists() || !p.has(operand)) return otherwise;
    Real value;
    with_dtype<Real>(p.operand[operand].dtype,
                     [&](auto type) { value = widen(load<decltype(type)>(at[operand])); });
    return value;
  }

  // By which each score's gradient is multiplied.
  FO_DEVICE Real factor() const { return unweighted_factor() * read(FO_SOFT_TOKEN_WEIGHT, 1); }

  FO_DEVICE Real unweighted_factor() const {
    const Real upstream = read(FO_SOFT_LOSS, 0) * p.rules.rate;
    return p.extras.divisor ? upstream / load<Real>(p.extras.divisor) : upstream;
  }

  // Calls move(field, address).
  template <int kFields, class Move>
  FO_DEVICE void for_each_field(Stats& stats, Move move) const {
#define FO_MOVE_FIELD(place, name) \
  if (place < kFields) move(stats.name, at[FO_SOFT_STATS] + place * p.extras.stats_step);
    FO_SOFT_STATS_FIELDS(FO_MOVE_FIELD)
  }

  template <int kFields>
  FO_DEVICE Stats read_stats() const {
    Stats stats = {};
    if (exists())
      for_each_field<kFields>(stats, [](Real& field, char* from) { field = load<Real>(from); });
    return stats;
  }

  // Into an array that is laid out as the stats, if there is one.
  template <class T>
  FO_DEVICE void note(char* array, T value) const {
    const int64_t place = (at[FO_SOFT_STATS] - p.operand[FO_SOFT_STATS].data) / int(sizeof(Real));
    if (array) store(array + place * int(sizeof(T)), value);
  }

  // Returns the weighted loss.
  template <int kFields>
  FO_DEVICE Real write_results(bool is_counted, Stats stats, Real loss) const {
    loss = is_counted ? loss * read(FO_SOFT_TOKEN_WEIGHT, 1) : 0;
    write_weighted<kFields>(stats, loss);
    return loss;
  }

  template <int kFields>
  FO_DEVICE void write_weighted(Stats stats, Real loss) const {
    if (p.has(FO_SOFT_STATS))
      for_each_field<kFields>(stats, [](Real field, char* to) { store(to, field); });
    if (p.has(FO_SOFT_LOSS) && !p.extras.differentiates)
      write_number(at[FO_SOFT_LOSS], p.operand[FO_SOFT_LOSS].dtype, loss);
  }
};

// A kernel's last step. Only a token's first thread has a loss and is counted.
template <class Real>
FO_DEVICE void leave_soft_total(const SoftParams<Real>& p, const Seat& seat, Real loss,
                                bool is_counted) {
  if (!p.extras.total || seat.split != 0) return;
  const Team holders = {1, p.unit_bits > 0 ? int(blockDim.x) : 1};
  leave_total(p.totals, seat.unit >> p.unit_bits, holders, loss,
              Real(is_counted && seat.rank == 0));
}

using SoftLauncher = bool(const fo_soft_job&, const fo_plan&, const fo_launch&, fo_error*);
SoftLauncher measure_in_one_pass, take_plain_passes, take_passes, take_few_classes;

}  // namespace fo
