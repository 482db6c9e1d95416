// A job and its plan as a kernel receives them.
#pragma once

#include <cstring>
#include <type_traits>

#include "runtime/launch.cuh"

namespace fo {

struct Operand {
  char* data;            // null when absent
  int64_t pack_step;     // bytes between a thread's successive packs
  int64_t element_step;  // bytes between a pack's elements
  int dtype;
  int form;  // fo_pack_form
};

// dims[kAxis] is the axis and dims[kLine] the innermost kept dim. The other kept dims follow, up
// to kept_end, and then the segments' dims, up to dims_end.
constexpr int kAxis = 0;
constexpr int kLine = 1;

// fo_dim, with room for one family's operands.
template <int kOperands>
struct Dim {
  int64_t size;
  int64_t stride[kOperands];
};

// What the cursors, teams and tiles need of any family.
template <class Real, int kOperands>
struct Params {
  int64_t units, units_per_line;
  int64_t spacing;
  int64_t spacing_mask;  // the bits of a unit's place in its line that count whole runs of
                         // `spacing` units
  int kept_end, dims_end;
  int lane_bits, unit_bits;  // log2 of a team's lanes, and of a block's units
  int splits, join;
  int partials;  // the states that a unit's blocks leave for each other
  bool resumes;  // this is the second of a grid's launches
  int axis_lanes;
  int axis_lane_bits;  // negative if that is no power of two
  int segment_lanes;
  int peel, reserve, cached_tiles, scratch_bytes;
  int64_t segments;
  char* workspace;
  Operand operand[kOperands];
  Dim<kOperands> dims[sizeof(Real) == sizeof(double) ? FO_MANY_DIMS(kOperands) : FO_FEW_DIMS];
};

// A base, so that they come first, in the cache line that every thread reads anyway.
template <class Real>
struct SliceNumbers {
  Real scale, factor;
  bool scaled, factored;
  int64_t stats_gap;
};

template <class Real>
struct SliceParams : SliceNumbers<Real>, Params<Real, FO_SLICE_OPERANDS> {};

static_assert(sizeof(SliceParams<double>) <= 4096, "the limit on a kernel's arguments");

// What FO_SHORT_ROWS may take for granted. These constants hide the members of the same name, so
// its kernel drops the set-up that other plans need.
struct SimpleRows : SliceParams<float> {
  static constexpr int splits = 1, reserve = 0;
};

template <class P>
constexpr bool kIsSimple = std::is_same_v<P, SimpleRows>;

template <class Real, int kOperands>
void describe_operands(const fo_operands& operands, const fo_plan& plan,
                       Params<Real, kOperands>* p) {
  const bool rows = plan.strategy == FO_ROWS || plan.strategy == FO_SHORT_ROWS;
  const fo_dim& axis = operands.layout.reduced[0];
  const fo_dim& along_pack = rows ? axis : operands.layout.kept[0];
  const int64_t pack_distance = plan.axis_lanes * (rows ? plan.width : 1);
  for (int i = 0; i < kOperands; ++i) {
    p->operand[i] = {operands.data[i], pack_distance * axis.stride[i],
                     plan.spacing * along_pack.stride[i], operands.dtype[i], plan.form[i]};
  }
}

template <class Real, int kOperands>
void fill_params(const fo_operands& operands, const fo_plan& plan, const fo_launch& where,
                 Params<Real, kOperands>& p) {
  const fo_layout& layout = operands.layout;
  p.units = plan.units;
  p.units_per_line = plan.units_per_line;
  p.spacing = plan.spacing;
  p.spacing_mask = plan.spacing == plan.units_per_line ? 0 : -plan.spacing;
  p.lane_bits = fo_floor_log2(plan.lanes);
  p.unit_bits = fo_floor_log2(plan.threads) - p.lane_bits;
  p.partials = p.splits = plan.splits;
  p.join = plan.join;
  p.axis_lanes = int(plan.axis_lanes);
  const bool power_of_two = fo_floor_pow2(plan.axis_lanes) == plan.axis_lanes;
  p.axis_lane_bits = power_of_two ? fo_floor_log2(plan.axis_lanes) : -1;
  p.segment_lanes = plan.lanes * plan.splits / p.axis_lanes;
  p.peel = plan.peel;
  p.reserve = plan.reserve;
  p.cached_tiles = plan.cached_tiles;
  p.scratch_bytes = plan.scratch_bytes;
  p.segments = layout.segments;
  p.workspace = static_cast<char*>(where.workspace);
  describe_operands(operands, plan, &p);

  const auto append = [&](const fo_dim& dim) {
    memcpy(&p.dims[p.dims_end++], &dim, sizeof *p.dims);
  };
  append(layout.reduced[0]);
  for (int d = 0; d < layout.kept_count; ++d) append(layout.kept[d]);
  p.kept_end = p.dims_end;
  for (int d = 1; d < layout.reduced_count; ++d) append(layout.reduced[d]);
}

template <class Real>
SliceParams<Real> make_params(const fo_slice_job& job, const fo_plan& plan,
                              const fo_launch& where) {
  SliceParams<Real> p = {
      {Real(job.scale), Real(job.factor), job.scale != 1, job.factor != 1, job.stats_gap}, {}};
  fill_params(job.operands, plan, where, p);
  return p;
}

}  // namespace fo
