// passes.cuh with every option.
#include "ops/soft/passes.cuh"

namespace fo {

bool take_passes(const fo_soft_job& job, const fo_plan& plan, const fo_launch& where,
                 fo_error* error) {
  constexpr Start kStart = Start::kAsTheJobSays;
  const auto choose = plan.access == FO_WIDE ? launcher_for<SingleShare<double>, kStart>
                      : plan.access == FO_SCALED
                          ? launcher_for<VectorShare<kHalfPack, false>, kStart>
                          : launcher_for<SingleShare<float>, kStart>;
  return choose(job.options)(job, plan, where, error);
}

}  // namespace fo
