// A slice operator as the staged strategy's work.
#pragma once

#include "skeletons/operator.cuh"
#include "skeletons/staged.cuh"
#include "tiles/tiles.cuh"

namespace fo {

template <class Op>
class StagedSlices {
 public:
  using P = Staged<SliceParams<float>>;
  using State = typename Op::template State<float>;
  using Walk = StagedWalk<P>;
  struct Carried {};
  static constexpr bool kMaps = Op::kMaps;
  static constexpr int kResidentBlocks = FO_STAGED_BLOCKS;

  // An operator that maps finds its slices' upstream gradients in shared memory.
  static P make_params(const fo_slice_job& job, const fo_plan& plan, const fo_launch& where) {
    P p = make_staged(fo::make_params<float>(job, plan, where), plan);
    if (kMaps) p.operand[FO_PER_SLICE].element_step = p.staging.region[FO_PER_SLICE].slice_step;
    return p;
  }

  static FO_DEVICE bool sums(const P& p) { return !Op::kReadsStats || !p.operand[FO_STATS].data; }

  static FO_DEVICE void close(const P&, const Stage<P>&, const Carried&) {}

  FO_DEVICE StagedSlices(const P& p, const Stage<P>& stage, const BoxSeat& own)
      : p_(p), stage_(stage), own_(own) {}

  FO_DEVICE void absorb(Walk& walk, StagedStates<State>& states) const {
    bool is_first = stage_.chunk() == stage_.first_chunk;
    walk.template in_batches<8 / Op::kValues>([&](auto depth) {
      constexpr int kDepth = decltype(depth)::value;
      StagedValues<kDepth> inputs[Op::kValues];
      read(walk, inputs);
      walk.template mask<kDepth>(FO_MASK, [&](int k, int s) {
        FO_UNROLL for (auto& values : inputs) values[k][s] = filler<float, Op::kFiller>();
      });
      const auto batch_of = [&](int s) {
        PlainBatch<Op::kValues, kDepth> batch;
        FO_UNROLL for (int i = 0; i < Op::kValues * kDepth; ++i) {
          batch.values[i / kDepth][i % kDepth] = inputs[i / kDepth][i % kDepth][s];
        }
        return batch;
      };
      // On a short axis, what it takes to add to a state is most of the work.
      if (kDepth <= 4 && Op::kInputs == 1 && is_first) {
        FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) states[s] = State::of(batch_of(s));
      } else {
        FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) states[s].absorb(batch_of(s));
      }
      is_first = false;
    });
  }

  FO_DEVICE void finish(const StagedStates<State>& states, Carried&) const {
    Op::finish(p_, stage_.cursor(own_), states);
  }

  FO_DEVICE void make_maps(const StagedStates<State>& states) {
    Cursor unit = stage_.cursor(own_);
    unit.at[FO_PER_SLICE] = shared_memory() + stage_.start_of(FO_PER_SLICE, own_);
    if constexpr (Op::kReadsStats) {
      if (!sums(p_)) Op::maps_from_stats(p_, unit, maps_);
    }
    if (sums(p_)) Op::make_maps(p_, unit, states, maps_);
  }

  FO_DEVICE void map(Walk& walk) const {
    walk.template in_batches<4>([&](auto depth) {
      constexpr int kDepth = decltype(depth)::value;
      StagedValues<kDepth> inputs[Op::kInputs];
      StagedValues<kDepth> results;
      read(walk, inputs);
      for_each_staged<kDepth>([&](int k, int s) {
        results[k][s] = maps_[s]([&](int input) { return inputs[input][k][s]; });
      });
      if constexpr (Op::kIsGradient) {
        // An entry of no weight has no gradient, even where the factor is infinite.
        const auto times = [&](int k, int s, float factor) {
          results[k][s] *= results[k][s] == 0 ? 1 : factor;
        };
        if (p_.operand[FO_FACTOR].data) {
          walk.template read_option<kDepth>(FO_FACTOR, times);
        } else if (!Op::kFoldsFactor && p_.factored) {
          for_each_staged<kDepth>([&](int k, int s) { times(k, s, p_.factor); });
        }
      }
      walk.template mask<kDepth>(FO_MASK, [&](int k, int s) { results[k][s] = Op::kMaskedResult; });
      walk.write(results);
    });
  }

 private:
  const P& p_;
  const Stage<P>& stage_;
  const BoxSeat& own_;
  MapOf<Op> maps_[kStagedSlices];

  // With the general tile's roundings, since either may read the other's stats.
  template <int kDepth>
  FO_DEVICE void read(const Walk& walk, StagedValues<kDepth> (&inputs)[Op::kValues]) const {
    FO_UNROLL for (int input = 0; input < Op::kInputs; ++input) {
      walk.template read<kDepth>(operand_of(input),
                                 [&](int k, int s, float value) { inputs[input][k][s] = value; });
    }
    if constexpr (Op::kWeighs) {
      walk.template read_option<kDepth>(
          FO_WEIGHTS, [&](int k, int s, float weight) { inputs[1][k][s] = weight; });
    } else if constexpr (Op::kInputs == 1) {
      auto& z = inputs[0];
      if (p_.operand[FO_SCALE].data) {
        walk.template read_option<kDepth>(FO_SCALE, [&](int k, int s, float scale) {
          z[k][s] = rounded_product(z[k][s], scale);
        });
      }
      if (p_.operand[FO_BIAS].data) {
        walk.template read_option<kDepth>(
            FO_BIAS, [&](int k, int s, float bias) { z[k][s] = fma(z[k][s], p_.scale, bias); });
      } else if (p_.scaled) {
        for_each_staged<kDepth>(
            [&](int k, int s) { z[k][s] = rounded_product(z[k][s], p_.scale); });
      }
    }
  }
};

}  // namespace fo
