// From a plan to the one kernel that it names.
#pragma once

#include "skeletons/operator.cuh"
#include "skeletons/packed.cuh"
#include "skeletons/registers.cuh"
#include "skeletons/team.cuh"
#include "tiles/general.cuh"
#include "tiles/scalar.cuh"
#include "tiles/vector.cuh"

namespace fo {

template <class Op>
class Dispatch {
 public:
  static bool run(const fo_slice_job* job, const fo_plan* plan, const fo_launch* where,
                  fo_error* error) {
    const Dispatch dispatch = {*job, *plan, *where, error};
    if (plan->access == FO_WIDE) return dispatch.template general<double>();
    if (plan->access == FO_GENERAL) return dispatch.template general<float>();
    if (job->operands.dtype[FO_INPUT] == FO_F16) return dispatch.template plain<Half>();
    if (job->operands.dtype[FO_INPUT] == FO_BF16) return dispatch.template plain<BFloat>();
    return dispatch.template plain<float>();
  }

  const fo_slice_job& job;
  const fo_plan& plan;
  const fo_launch& where;
  fo_error* error;

 private:
  template <auto kKernel, class P>
  bool start(const P& params) const {
    return launch<kKernel>(params, shape_of(plan), where, error);
  }

  template <auto kKernel>
  bool start() const {
    return start<kKernel>(make_params<float>(job, plan, where));
  }

  template <Walk kWalk, class Tile>
  bool team() const {
    const auto params = make_params<typename Tile::Real>(job, plan, where);
    if constexpr (Op::kReadsStats) {
      if (fo_reads_stats(&job)) return start<map_kernel<Op, kWalk, Tile>>(params);
    }
    if constexpr (Op::kMaps) {
      return launch_teams<normalise_kernel<Op, kWalk, Tile>>(params, Finishers::kAllBlocks, plan,
                                                             where, error);
    } else {
      return launch_teams<reduce_kernel<Op, kWalk, Tile>>(params, Finishers::kFirstBlock, plan,
                                                          where, error);
    }
  }

  template <class T>
  bool short_rows() const {
    const SimpleRows params = {make_params<float>(job, plan, where)};
    if (plan.access == FO_SCALED) return start<short_rows_kernel<Op, ScaledTile<Op, T>>>(params);
    if (plan.depth == 2) return start<short_rows_kernel<Op, VectorTile<Op, T, 2>>>(params);
    if (plan.depth == 3) return start<short_rows_kernel<Op, VectorTile<Op, T, 3>>>(params);
    return start<short_rows_kernel<Op, VectorTile<Op, T>>>(params);
  }

  template <class Real>
  bool general() const {
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, GeneralTile<Op, Real, Walk::kRows>>();
    return team<Walk::kColumns, GeneralTile<Op, Real, Walk::kColumns>>();
  }

  template <class T, int kDepth = 2>
  bool registers() const {
    if constexpr (kDepth < (Op::kInputs == 1 ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS)) {
      if (plan.depth > kDepth) return registers<T, FO_REGISTER_DEPTH(kDepth + 1)>();
    }
    if constexpr (kDepth <= FO_REGISTER_AXIS || !Op::kMaps) {
      if (plan.access == FO_VECTOR) return start<registers_kernel<Op, VectorTile<Op, T, kDepth>>>();
    }
    return start<registers_kernel<Op, ScalarTile<Op, T, kDepth>>>();
  }

  template <class T>
  bool plain() const {
    if (plan.strategy == FO_PACKED) return start<packed_kernel<Op, T>>();
    if (plan.strategy == FO_SHORT_ROWS) return short_rows<T>();
    if (plan.access == FO_SCALED) return team<Walk::kRows, ScaledTile<Op, T>>();
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, VectorTile<Op, T>>();
    if (plan.strategy == FO_COLUMNS) {
      return plan.access == FO_VECTOR ? team<Walk::kColumns, VectorTile<Op, T>>()
                                      : team<Walk::kColumns, ScalarTile<Op, T>>();
    }
    if (plan.access == FO_SINGLE) {
      if (plan.depth < FO_REGISTER_AXIS)
        return start<registers_kernel<Op, ScalarTile<Op, T, FO_REGISTER_AXIS / 2, 1>>>();
      return start<registers_kernel<Op, ScalarTile<Op, T, FO_REGISTER_AXIS, 1>>>();
    }
    return registers<T>();
  }
};

}  // namespace fo

// Ends an operator's file: checks its struct, and defines its entry in the back end.
#define FO_DEFINE_SLICE_OPERATOR(name)                                                      \
  static_assert(fo::check_operator<fo::name, fo_##name##_op>());                            \
  bool fo_cuda_##name(const fo_slice_job* job, const fo_plan* plan, const fo_launch* where, \
                      fo_error* error) {                                                    \
    return fo::Dispatch<fo::name>::run(job, plan, where, error);                            \
  }
