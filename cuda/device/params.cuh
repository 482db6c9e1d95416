// A job and its plan as a kernel receives them.
#pragma once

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

template <class Real>
struct Params {
  int64_t units, units_per_line;
  int64_t weave;
  int64_t weave_mask;  // the bits of a unit's place in its line that count whole woven runs
  int kept_end, dims_end;
  int lane_bits, unit_bits;  // log2 of a team's lanes, and of a block's units
  int splits, join;
  int partials;  // the states that a unit's blocks leave for each other
  bool resumes;  // this is the second of a grid's launches
  bool scaled, factored;
  int axis_lanes;
  int axis_lane_bits;  // negative if that is no power of two
  int segment_lanes;
  int peel, cached_tiles, scratch_bytes, groups;
  int64_t segments, stats_gap;
  char* workspace;
  Real scale, factor;
  Operand operand[FO_OPERANDS];
  fo_dim dims[sizeof(Real) == sizeof(double) ? FO_MANY_DIMS : FO_FEW_DIMS];
};

static_assert(sizeof(Params<double>) <= 4096, "the limit on a kernel's arguments");

// What FO_SHORT_ROWS may take for granted. These constants hide the members of the same name, so
// its kernel drops the set-up that other plans need.
struct SimpleRows : Params<float> {
  static constexpr int splits = 1, kept_end = kLine + 1;
};

template <class P>
constexpr bool kIsSimple = std::is_same_v<P, SimpleRows>;

template <class Real>
void describe_operands(const fo_job& job, const fo_plan& plan, Params<Real>* p) {
  const bool rows = plan.strategy == FO_ROWS || plan.strategy == FO_SHORT_ROWS;
  const fo_dim& axis = job.layout.reduced[0];
  const fo_dim& along_pack = rows ? axis : job.layout.kept[0];
  const int64_t pack_distance = plan.axis_lanes * (rows ? plan.width : 1);
  for (int i = 0; i < FO_OPERANDS; ++i) {
    p->operand[i] = {job.data[i], pack_distance * axis.stride[i], plan.weave * along_pack.stride[i],
                     job.dtype[i], plan.form[i]};
  }
}

template <class Real>
Params<Real> make_params(const fo_job& job, const fo_plan& plan, const fo_launch& where) {
  const fo_layout& layout = job.layout;
  Params<Real> p = {};
  p.units = plan.units;
  p.units_per_line = plan.units_per_line;
  p.weave = plan.weave;
  p.weave_mask = plan.weave == plan.units_per_line ? 0 : -plan.weave;
  p.lane_bits = fo_floor_log2(plan.lanes);
  p.unit_bits = fo_floor_log2(plan.threads) - p.lane_bits;
  p.partials = p.splits = plan.splits;
  p.join = plan.join;
  p.scaled = job.scale != 1;
  p.factored = job.factor != 1;
  p.axis_lanes = int(plan.axis_lanes);
  const bool power_of_two = fo_floor_pow2(plan.axis_lanes) == plan.axis_lanes;
  p.axis_lane_bits = power_of_two ? fo_floor_log2(plan.axis_lanes) : -1;
  p.segment_lanes = plan.lanes * plan.splits / p.axis_lanes;
  p.peel = plan.peel;
  p.cached_tiles = plan.cached_tiles;
  p.scratch_bytes = plan.scratch_bytes;
  p.groups = plan.groups;
  p.segments = layout.segments;
  p.stats_gap = job.stats_gap;
  p.workspace = static_cast<char*>(where.workspace);
  p.scale = Real(job.scale);
  p.factor = Real(job.factor);
  describe_operands(job, plan, &p);

  p.dims[p.dims_end++] = layout.reduced[0];
  for (int d = 0; d < layout.kept_count; ++d) p.dims[p.dims_end++] = layout.kept[d];
  p.kept_end = p.dims_end;
  for (int d = 1; d < layout.reduced_count; ++d) p.dims[p.dims_end++] = layout.reduced[d];
  return p;
}

}  // namespace fo
