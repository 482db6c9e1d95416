// From a plan to the one kernel that it names.
#pragma once

#include "skeletons/operator.cuh"
#include "skeletons/packed.cuh"
#include "skeletons/panel_slices.cuh"
#include "skeletons/registers.cuh"
#include "skeletons/staged_slices.cuh"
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
    if (plan->strategy == FO_STAGED) {
      using Work = StagedSlices<Op>;
      return launch_staged<Work>(Work::make_params(*job, *plan, *where), *plan, *where, error);
    }
    const Dispatch dispatch = {*job, *plan, *where, error};
    if (plan->access == FO_WIDE) return dispatch.template general<double>();
    if (plan->access == FO_GENERAL) return dispatch.template general<float>();
    return with_packed_dtype(job->operands.dtype[FO_INPUT], [&](auto type) {
      if constexpr (Op::kWeighs) {
        return dispatch.template weighted<decltype(type)>();
      } else {
        return dispatch.template uniform<decltype(type)>();
      }
    });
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

  template <template <class, class, int> class Tile, class T>
  bool rows() const {
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, Tile<Op, T, FO_VECTOR_DEPTH>>();
    const SimpleRows params = {make_params<float>(job, plan, where)};
    if (plan.depth == 2) return start<short_rows_kernel<Op, Tile<Op, T, 2>>>(params);
    if (plan.depth == 3) return start<short_rows_kernel<Op, Tile<Op, T, 3>>>(params);
    return start<short_rows_kernel<Op, Tile<Op, T, FO_VECTOR_DEPTH>>>(params);
  }

  template <class Real>
  bool general() const {
    if (plan.strategy == FO_ROWS) return team<Walk::kRows, GeneralTile<Op, Real, Walk::kRows>>();
    return team<Walk::kColumns, GeneralTile<Op, Real, Walk::kColumns>>();
  }

  template <class T, int kDepth = 2>
  bool registers() const {
    if constexpr (kDepth < (Op::kInputs == 1 ? FO_LONG_REGISTER_AXIS : FO_REGISTER_AXIS)) {
      if (plan.depth > kDepth) return registers<T, kDepth + 2>();
    }
    using Vector = VectorTile<Op, T, kDepth>;
    using Scalar = ScalarTile<Op, T, kDepth>;
    if constexpr (kDepth <= FO_SHIFTED_VECTOR_AXIS) {
      if (plan.access == FO_VECTOR && plan.shifts)
        return start<registers_kernel<Op, ShiftedTile<Op, Vector>>>();
    }
    if constexpr (!Op::kWeighs) {
      if constexpr (kDepth <= FO_REGISTER_AXIS || !Op::kMaps) {
        if (plan.access == FO_VECTOR) return start<registers_kernel<Op, Vector>>();
      }
      if (!plan.shifts) return start<registers_kernel<Op, Scalar>>();
    }
    // Fewer of the long ones, which take long to compile.
    using Shifted = ScalarTile<Op, T, kDepth <= FO_REGISTER_AXIS ? kDepth : (kDepth + 3) / 4 * 4>;
    return start<registers_kernel<Op, ShiftedTile<Op, Shifted>>>();
  }

  template <class T>
  bool panels() const {
    return launch_panels<PanelSlices<Op, T>>(make_params<float>(job, plan, where), plan, where,
                                             error);
  }

  template <class T, bool kOptions>
  bool packed() const {
    return start<packed_kernel<Op, T, kOptions>>(
        PackedParams{make_params<float>(job, plan, where), plan.packing});
  }

  // Weights take a bias's place, so only the kernels for a bias are compiled.
  template <class T>
  bool weighted() const {
    if (plan.strategy == FO_PANELS) return panels<T>();
    if (plan.strategy == FO_PACKED) return packed<T, true>();
    if (plan.strategy == FO_REGISTERS) return registers<T>();
    if (plan.strategy == FO_COLUMNS)
      return team<Walk::kColumns, ShiftedTile<Op, ScalarTile<Op, T>>>();
    return rows<BiasedTile, T>();
  }

  // For streams of one dtype.
  template <class T>
  bool uniform() const {
    if (plan.strategy == FO_PANELS) return panels<T>();
    if (plan.strategy == FO_PACKED) return plan.shifts ? packed<T, true>() : packed<T, false>();
    if (plan.access == FO_SINGLE) {
      if (plan.depth < FO_REGISTER_AXIS)
        return start<registers_kernel<Op, ScalarTile<Op, T, FO_REGISTER_AXIS / 2, 1>>>();
      return start<registers_kernel<Op, ScalarTile<Op, T, FO_REGISTER_AXIS, 1>>>();
    }
    if (plan.strategy == FO_REGISTERS) return registers<T>();
    if (plan.strategy == FO_COLUMNS) {
      if constexpr (!Op::kMaps) {
        if (plan.shifts) return team<Walk::kColumns, ShiftedTile<Op, ScalarTile<Op, T>>>();
      }
      return plan.access == FO_VECTOR ? team<Walk::kColumns, VectorTile<Op, T>>()
                                      : team<Walk::kColumns, ScalarTile<Op, T>>();
    }
    if constexpr (Op::kInputs == 1) {
      if (plan.access == FO_BIASED) return rows<BiasedTile, T>();
    }
    return plan.access == FO_SCALED ? rows<ScaledTile, T>() : rows<VectorTile, T>();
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
