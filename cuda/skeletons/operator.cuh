// What the skeletons ask of a slice operator.
#pragma once

#include "device/states.cuh"

namespace fo {

// An operator's struct has the operator's name, which a profiler then shows. It derives from this,
// so that its traits are its descriptor's, and adds what check_operator lists.
template <const fo_slice_operator& kOp>
struct SliceOperator {
  static constexpr int kInputs = 1 + kOp.from_result;
  static constexpr bool kWeighs = kOp.weighs;
  // That a batch gives for each element. Weights come by a bias's way, and stay apart as a second.
  static constexpr int kValues = kInputs + kWeighs;
  static constexpr bool kMaps = kOp.maps;
  static constexpr bool kIsGradient = kOp.is_gradient;
  static constexpr bool kTransposes = kOp.maps && !kOp.is_gradient;  // see fo_planner
  static constexpr bool kReadsStats = kOp.maps && kOp.has_stats;
  static constexpr Filler kFiller = kValues == 2 ? Filler::kZero : Filler::kMinusInfinity;
  static constexpr float kMaskedResult = kOp.masks_to_minus_infinity ? -INFINITY : 0;

  // An operator may hide these two with its own. The first says that no tile need apply the factor
  // that is a number: there is none, or the maps hold it.
  static constexpr bool kFoldsFactor = !kOp.is_gradient;

  template <class Real>
  static FO_DEVICE void prefetch_slices(const SliceParams<Real>&, const Cursor&) {}
};

namespace asked {

template <class T>
T& any();

template <template <class> class Use, class Op, class = void>
constexpr bool kHas = false;

template <template <class> class Use, class Op>
constexpr bool kHas<Use, Op, std::void_t<Use<Op>>> = true;

template <class Op>
using State = typename Op::template State<float>;

template <class Op>
using Map = typename Op::template Map<float>;

template <class Op>
using Finish = decltype(Op::finish(any<SliceParams<float>>(), any<Cursor>(), any<State<Op>[1]>()));

template <class Op>
using MakeMaps = decltype(Op::make_maps(any<SliceParams<float>>(), any<Cursor>(),
                                        any<State<Op>[1]>(), any<Map<Op>[1]>()));

template <class Op>
using MapsFromStats =
    decltype(Op::maps_from_stats(any<SliceParams<float>>(), any<Cursor>(), any<Map<Op>[1]>()));

template <class Op>
using MapCall = decltype(any<const Map<Op>>()(any<float (*)(int)>()));

template <class Op>
Map<Op> map_or_nothing(int);

template <class Op>
std::false_type map_or_nothing(...);

}  // namespace asked

template <class Op>
using MapOf = decltype(asked::map_or_nothing<Op>(0));

template <class Op, const fo_slice_operator& kOp>
constexpr bool check_operator() {
  using asked::kHas;
  static_assert(std::is_base_of_v<SliceOperator<kOp>, Op>, "derive from SliceOperator<fo_NAME_op>");
  static_assert(Op::kMaps == kOp.maps && Op::kInputs == SliceOperator<kOp>::kInputs &&
                    Op::kReadsStats == SliceOperator<kOp>::kReadsStats,
                "an operator's traits belong in core/slice_operators.h");
  static_assert(kHas<asked::State, Op>, "an operator needs State<Real>: see device/states.cuh");
  static_assert(kOp.maps || kHas<asked::Finish, Op>,
                "an operator that reduces needs finish(p, unit, states)");
  static_assert(!kOp.maps || kHas<asked::MapCall, Op>,
                "an operator that maps needs Map<Real>, whose call takes value_of(input)");
  static_assert(!kOp.maps || kHas<asked::MakeMaps, Op>,
                "an operator that maps needs make_maps(p, unit, states, maps)");
  static_assert(!(kOp.maps && kOp.has_stats) || kHas<asked::MapsFromStats, Op>,
                "an operator that reads stats needs maps_from_stats(p, unit, maps)");
  return true;
}

}  // namespace fo
