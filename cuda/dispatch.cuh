// From a plan to the one kernel that it names.
//
// An operator is a struct with kInputs, kFiller, kMaps and State<Real>. One that reduces has
// finish. One that maps has Map<Real>, make_maps, masked_result, prefetch_slices and kReadsStats,
// and with that maps_from_stats.
#pragma once

#include "skeleton_packed.cuh"
#include "skeleton_registers.cuh"
#include "skeleton_team.cuh"

namespace fo {

template <class Op>
class Dispatch {
 public:
  static bool run(const fo_job* job, const fo_plan* plan, const fo_launch* where, fo_error* error) {
    const Dispatch dispatch = {*job, *plan, *where, error};
    if (plan->access == FO_WIDE) return dispatch.template general<double>();
    if (plan->access == FO_GENERAL) return dispatch.template general<float>();
    if (job->dtype[FO_INPUT] == FO_F16) return dispatch.template plain<Half>();
    if (job->dtype[FO_INPUT] == FO_BF16) return dispatch.template plain<BFloat>();
    return dispatch.template plain<float>();
  }

  const fo_job& job;
  const fo_plan& plan;
  const fo_launch& where;
  fo_error* error;

 private:
  template <auto kKernel, class Real = float>
  bool start() const {
    const LaunchShape shape = {plan.blocks,          plan.threads,
                               plan.shared_bytes,    plan.join == FO_CLUSTER ? plan.splits : 1,
                               plan.join == FO_GRID, plan.early_launch};
    return launch<kKernel>(make_params<Real>(job, plan, where), shape, where, error);
  }

  template <Walk kWalk, class Tile>
  bool team() const {
    if constexpr (Op::kMaps) {
      if constexpr (Op::kReadsStats) {
        if (fo_reads_stats(&job)) return start<map_kernel<Op, kWalk, Tile>, typename Tile::Real>();
      }
      return start<normalise_kernel<Op, kWalk, Tile>, typename Tile::Real>();
    } else {
      return start<reduce_kernel<Op, kWalk, Tile>, typename Tile::Real>();
    }
  }

  template <class Real>
  bool general() const {
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, GeneralTile<Op, Real, Walk::kRows>>();
    return team<Walk::kColumns, GeneralTile<Op, Real, Walk::kColumns>>();
  }

  template <class T, int kDepth>
  bool registers() const {
    if (plan.access == FO_VECTOR) return start<registers_kernel<Op, VectorTile<Op, T, kDepth>>>();
    return start<registers_kernel<Op, ScalarTile<Op, T, kDepth>>>();
  }

  template <class T>
  bool plain() const {
    if (plan.strategy == FO_PACKED) return start<packed_kernel<Op, T>>();
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, VectorTile<Op, T>>();
    if (plan.strategy == FO_COLUMNS) {
      return plan.access == FO_VECTOR ? team<Walk::kColumns, VectorTile<Op, T>>()
                                      : team<Walk::kColumns, ScalarTile<Op, T>>();
    }
    if (plan.access == FO_SINGLE) {
      return start<registers_kernel<Op, ScalarTile<Op, T, FO_REGISTER_AXIS, 1>>>();
    }
    return plan.depth == FO_REGISTER_AXIS ? registers<T, FO_REGISTER_AXIS>()
                                          : registers<T, FO_REGISTER_AXIS / 2>();
  }
};

}  // namespace fo
