// A thread's elements in shared memory: a few places along the axis, of each of its slices. Dtypes
// and options are chosen at run time, once for all of these.
#pragma once

#include "device/stage.cuh"
#include "device/states.cuh"

namespace fo {

template <int kDepth>
using StagedValues = float[kDepth][kStagedSlices];

// Where a thread is in a chunk's operands.
template <class P>
class StagedWalk {
 public:
  int left;   // of the places that are its own
  int place;  // of the next, in the chunk

  // Over the chunk's places from `from` up to `end`.
  FO_DEVICE StagedWalk(const P& p, const Stage<P>& stage, const BoxSeat& own, int from, int end)
      : place(from + own.lane), p_(p), stage_(stage), own_(own) {
    const fo_divisor& lanes = p.staging.lanes;
    left = own.width > 0 ? quotient(end - place + lanes.count - 1, lanes) : 0;
  }

  FO_DEVICE void advance(int places) { left -= places, place += places * p_.staging.lanes.count; }

  // Results are then written to the piece that starts at `from`.
  FO_DEVICE void aim(const Runs& piece, int from) {
    output_ = piece.shared + stage_.offset_in_box(FO_OUTPUT, own_) -
              from * p_.staging.region[FO_OUTPUT].step[kAxis];
  }

  FO_DEVICE char* address(int operand, int at, int slice) const {
    const fo_region& region = p_.staging.region[operand];
    const int start = operand == FO_OUTPUT ? output_ : stage_.start_of(operand, own_);
    return shared_memory() + start + at * region.step[kAxis] +
           own_.existing(slice) * region.slice_step;
  }

  // Calls take(k, s, element) for the first kSlices slices.
  template <int kDepth, int kSlices = kStagedSlices, class Take>
  FO_DEVICE void read(int operand, Take take) const {
    with_dtype<float>(p_.operand[operand].dtype, [&](auto type) {
      for_each<kDepth, kSlices>(operand, [&](int k, int s, const char* from) {
        take(k, s, widen(load<decltype(type)>(from)));
      });
    });
  }

  // The same for one that may be broadcast, which is then read once.
  template <int kDepth, class Take>
  FO_DEVICE void read_option(int operand, Take take) const {
    with_dtype<float>(p_.operand[operand].dtype, [&](auto type) {
      const auto read_one = [](const char* from) { return widen(load<decltype(type)>(from)); };
      if (p_.staging.region[operand].step[kAxis] != 0) {
        read_along<kDepth>(operand, read_one, take);
        return;
      }
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) {
        const float value = read_one(address(operand, 0, s));
        FO_UNROLL for (int k = 0; k < kDepth; ++k) take(k, s, value);
      }
    });
  }

  // Calls drop(k, s) for the elements that a mask leaves out.
  template <int kDepth, class Drop>
  FO_DEVICE void mask(int operand, Drop drop) const {
    if (!p_.operand[operand].data) return;
    read_along<kDepth>(
        operand, [](const char* from) { return load<Bool>(from) != Bool(0); },
        [&](int k, int s, bool kept) {
          if (!kept) drop(k, s);
        });
  }

  template <int kDepth>
  FO_DEVICE void write(const StagedValues<kDepth>& results) const {
    with_dtype<float>(p_.operand[FO_OUTPUT].dtype, [&](auto type) {
      for_each<kDepth>(FO_OUTPUT, [&](int k, int s, char* to) {
        store(to, round_to<decltype(type)>(results[k][s]));
      });
    });
  }

  // Calls visit(depth), with a constant depth, until it has advanced over all that is left.
  template <int kDeepest, class Visit>
  FO_DEVICE void in_batches(Visit visit) {
    const auto take = [&](auto depth) { visit(depth), advance(decltype(depth)::value); };
    const int odd = left % 4;
    if (odd == 1) {
      take(std::integral_constant<int, 1>());
    } else if (odd == 2) {
      take(std::integral_constant<int, 2>());
    } else if (odd == 3) {
      take(std::integral_constant<int, 3>());
    }
    if constexpr (kDeepest == 8) {
      if (left & 4) take(std::integral_constant<int, 4>());
    }
    FO_NO_UNROLL while (left > 0) take(std::integral_constant<int, kDeepest>());
  }

 private:
  const P& p_;
  const Stage<P>& stage_;
  const BoxSeat& own_;
  int output_ = 0;

  template <int kDepth, int kSlices = kStagedSlices, class Visit>
  FO_DEVICE void for_each(int operand, Visit visit) const {
    const int step = p_.staging.region[operand].step[kAxis] * p_.staging.lanes.count;
    // The first slice last, so that it overwrites what was made for those that stand for it.
    FO_UNROLL for (int s = kSlices - 1; s >= 0; --s) {
      char* const first = address(operand, place, s);
      FO_UNROLL for (int k = 0; k < kDepth; ++k) visit(k, s, first + k * step);
    }
  }

  template <int kDepth, class ReadOne, class Take>
  FO_DEVICE void read_along(int operand, ReadOne read_one, Take take) const {
    const fo_region& region = p_.staging.region[operand];
    if (region.slice_step != 0) {
      for_each<kDepth>(operand,
                       [&](int k, int s, const char* from) { take(k, s, read_one(from)); });
      return;
    }
    const char* const first = address(operand, place, 0);
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      const auto value = read_one(first + k * region.step[kAxis] * p_.staging.lanes.count);
      FO_UNROLL for (int s = 0; s < kStagedSlices; ++s) take(k, s, value);
    }
  }
};

template <int kDepth, class Visit>
FO_DEVICE void for_each_staged(Visit visit) {
  FO_UNROLL for (int i = 0; i < kDepth * kStagedSlices; ++i) {
    visit(i / kStagedSlices, i % kStagedSlices);
  }
}

}  // namespace fo
