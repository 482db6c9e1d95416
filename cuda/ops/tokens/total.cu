// The second launch of a mean or a sum.
#include "ops/tokens/params.cuh"

namespace fo {

template <class Real>
struct TokensTotal {
  typename Rules<Real>::fo_rules rules;

  FO_DEVICE void operator()(double loss, double weight) const {
    Rules<Real>::fo_write_total(&rules, loss, weight);
  }
};

}  // namespace fo

bool fo_cuda_tokens_total(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                          fo_error* error) {
  using namespace fo;
  const auto start = [&](auto real) {
    using Real = decltype(real);
    const TokensTotal<Real> finish = {Rules<Real>::fo_make_rules(job)};
    return launch_total<Real>(finish, *plan, *where, error);
  };
  return job->operands.wide ? start(double()) : start(float());
}
