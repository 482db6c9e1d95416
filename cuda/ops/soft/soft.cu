// The launches of a job against soft targets.
#include "ops/soft/params.cuh"

namespace fo {

template <class Real>
struct SoftTotal {
  typename SoftRules<Real>::fo_soft_rules rules;
  fo_soft_extras extras;

  FO_DEVICE void operator()(double loss, double count) const {
    const double total = SoftRules<Real>::fo_carry_total(&rules, extras.carried, loss, &count);
    write_number(extras.total, extras.total_dtype, Real(total));
    if (extras.count) store(extras.count, Real(count));
  }
};

}  // namespace fo

bool fo_cuda_soft(const fo_soft_job* job, const fo_plan* plan, const fo_launch* where,
                  fo_error* error) {
  using namespace fo;
  const auto add_up = [&](auto real) {
    using Real = decltype(real);
    const SoftTotal<Real> finish = {SoftRules<Real>::fo_make_soft_rules(job), job->extras};
    return launch_total<Real>(finish, *plan, *where, error);
  };
  SoftLauncher* start = plan->access == FO_VECTOR ? take_plain_passes : take_passes;
  if (fo_measures_in_one_pass(job, plan)) start = measure_in_one_pass;
  if (plan->strategy == FO_PACKED) start = take_few_classes;
  return (plan->blocks == 0 || start(*job, *plan, *where, error)) &&
         (!job->extras.total || (job->operands.wide ? add_up(double()) : add_up(float())));
}
