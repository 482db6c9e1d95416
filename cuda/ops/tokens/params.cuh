// A job on logits as a kernel receives it, and core/token_rules.h in each type of arithmetic.
#pragma once

#include <cfloat>

#include "skeletons/totals.cuh"

namespace fo {

template <class Real>
struct Rules {
  using fo_real = Real;
#define FO_RULE static FO_DEVICE
#define FO_STATS_DTYPE(r) (sizeof(Real) == sizeof(double) ? FO_F64 : FO_F32)
#define FO_ROLLED FO_NO_UNROLL
#define fo_exp exponential
#define fo_inverse reciprocal
#define fo_product rounded_product

  FO_RULE Real fo_read(const char* from, int dtype) {
    Real value;
    with_dtype<Real>(dtype, [&](auto type) { value = widen(load<decltype(type)>(from)); });
    return value;
  }

  FO_RULE void fo_write(char* to, int dtype, Real value) {
    with_dtype<Real>(dtype, [&](auto type) { store(to, round_to<decltype(type)>(value)); });
  }

  FO_RULE int64_t fo_read_index(const char* from, int dtype) {
    return dtype == FO_I64 ? load<int64_t>(from) : load<int32_t>(from);
  }

  FO_RULE void fo_write_index(char* to, int64_t index) { store(to, index); }

#include "core/token_steps.h"
};

template <class Real>
struct TokenParams : Params<Real, FO_TOKEN_OPERANDS> {
  typename Rules<Real>::fo_rules rules;
  bool across;   // see fo_plan
  char* totals;  // a fo_token_total for each block of tokens
};

static_assert(sizeof(TokenParams<double>) <= 4096, "the limit on a kernel's arguments");

template <class Real>
TokenParams<Real> make_token_params(const fo_token_job& job, const fo_plan& plan,
                                    const fo_launch& where) {
  TokenParams<Real> p = {{},
                         Rules<Real>::fo_make_rules(&job),
                         plan.across,
                         static_cast<char*>(where.workspace) + plan.totals_offset};
  fill_params(job.operands, plan, where, p);
  return p;
}

// Found anew where it is needed, or each operand's pointer would hold registers all along.
template <class Real>
FO_DEVICE Cursor find_token(const TokenParams<Real>& p, int64_t unit) {
  forget_origin(unit);
  return find_unit<Walk::kRows, 1>(p, unit);
}

// A thread past the last token gets one that is not counted.
template <class Real>
FO_DEVICE auto open_token(const TokenParams<Real>& p, const Cursor& unit) {
  typename Rules<Real>::fo_token token = {-1, 1, 0, 0, false, p.rules.class_count};
  if (unit.width > 0) token = Rules<Real>::fo_open_token(&p.rules, unit.at);
  return token;
}

// fo_token_state as team.cuh wants a state.
template <class Real, bool kEntropy>
struct alignas(FO_VECTOR_BYTES) MomentState : Rules<Real>::fo_token_state {
  static FO_DEVICE MomentState empty() { return {{-MaxSum<Real>::kHighest, 0, 0, 0}}; }

  FO_DEVICE void merge(const MomentState& other) {
    *this = {Rules<Real>::fo_merge_states(*this, other, kEntropy)};
  }

  template <class Team>
  static FO_DEVICE void unite(MomentState (&states)[1], const Team& team) {
    MomentState& state = states[0];
    state = {Rules<Real>::fo_restate(state, team.all_reduce(state.max, Larger()), kEntropy)};
    state.sum = team.all_reduce(state.sum, Add());
    state.moment = team.all_reduce(state.moment, Add());
    if (!kEntropy) state.mass = team.all_reduce(state.mass, Add());
  }
};

// join_team for only the sums that the job has.
template <class Real>
FO_DEVICE bool join_token_team(const TokenParams<Real>& p, const Seat& seat,
                               typename Rules<Real>::fo_token_state& state) {
  bool is_whole;
  const auto join = [&](auto own) {
    decltype(own) states[] = {own};
    is_whole = join_team(p, seat, states);
    return states[0];
  };
  if (p.rules.entropy) {
    state = join(MomentState<Real, true>{state});
  } else if (p.rules.smooths) {
    state = join(MomentState<Real, false>{state});
  } else {
    const MaxSum<Real> joined = join(MaxSum<Real>{state.max, state.sum});
    state = {joined.max, joined.sum, 0, 0};
  }
  return is_whole;
}

template <class Real>
FO_DEVICE void leave_total(const TokenParams<Real>& p, int64_t slot, const Team& holders,
                           const typename Rules<Real>::fo_token_total& own) {
  if (p.rules.extras.total) leave_total(p.totals, slot, holders, own.loss, own.weight);
}

}  // namespace fo
