// passes.cuh on vectors with the usual options, in the fewest instructions and registers.
#include "ops/soft/passes.cuh"

namespace fo {

static SoftLauncher* plain_launcher(const fo_soft_job& job, bool is_narrow) {
  if (!job.extras.measures) {
    return is_narrow ? launcher_for<NarrowShare, Start::kFromStats>(job.options)
                     : launcher_for<SplitShare, Start::kFromStats>(job.options);
  }
  // From 16 bits, the others take one pass.
  return is_narrow ? start_kind<AgainstFittedMixture, NarrowShare, Start::kFromLogits>
                   : launcher_for<SplitShare, Start::kFromLogits>(job.options);
}

bool take_plain_passes(const fo_soft_job& job, const fo_plan& plan, const fo_launch& where,
                       fo_error* error) {
  return plain_launcher(job, plan.width == kSoftPack)(job, plan, where, error);
}

}  // namespace fo
