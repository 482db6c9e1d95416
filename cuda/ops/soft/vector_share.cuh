// A share of aligned runs. They come through a ring in shared memory, so that those in flight take
// no registers. A thread reads only its own slots, and the ring ends a pass with the packs that a
// pass in the other direction starts with.
#pragma once

#include "ops/soft/shares.cuh"

namespace fo {

// A pack is one run, if both inputs have 16 bits, or else two. After the whole packs may come one
// with a single run, and one with a class from before the first run and one from after the last.
template <int kRun, bool kIsPlain_>
class VectorShare : public Share<float> {
 public:
  static constexpr bool kIsPlain = kIsPlain_;
  static constexpr int kBlocks = kIsPlain ? 3 : 2;

  static FO_DEVICE Seat take_seat(const P& p) { return find_seat<Walk::kRows>(p); }

  FO_DEVICE VectorShare(const P& p, const Cursor& row, int lane) : Share(row), lane_(lane) {
    const int64_t classes = row.width > 0 ? p.dims[kAxis].size : 0;
    const auto start =
        reinterpret_cast<uintptr_t>(row.at[FO_SOFT_LOGITS]) >> (is_wide(p, 0) ? 2 : 1);
    head_ = p.peel > 0 ? int(min(int64_t(-start & (p.peel - 1)), classes)) : 0;
    runs_ = share_of(p, uint64_t(classes - head_) / kRun, lane);
    packs_ = runs_end() + (row.width > 0 && edges(p) != 0);
    FO_UNROLL for (int stream = 0; stream < 3; ++stream) first_[stream] =
        settled(address(p, stream, head_ + lane * kRun));
    slots_ = copy_target(own_offset(p));
  }

  FO_DEVICE void start_reading(const P& p, int packs_at_once) {
    packs_ += -packs_ & (packs_at_once - 1);
    FO_NO_UNROLL for (int pack = 0; pack < FO_SOFT_RING; ++pack) fetch(p, pack);
  }

  FO_DEVICE int packs() const { return packs_; }

  FO_DEVICE Spot spot(const P& p, int pack) const {
    if (pack >= runs_end()) {
      const int64_t body = (p.dims[kAxis].size - head_) & -kRun;
      return {lane_, head_ + body, 0, pack == runs_end() ? edges(p) : 0, false};
    }
    return {head_ + lane_ * kRun + int64_t(pack) * (kSoftPack * p.axis_lanes),
            kRuns == 1 ? kHalfPack : kHalfPack * p.axis_lanes, 1,
            is_whole(pack) ? kWholePack : low_bits(kHalfPack), true};
  }

  // `direction` is 1 or -1.
  FO_DEVICE void take(const P& p, int pack, int direction, PackValues<float>& logits,
                      PackValues<float>& targets) const {
    wait_for_copy_groups_but<FO_SOFT_RING - 1>();
    widen_slot(p, 0, pack, logits);
    widen_slot(p, 1, pack, targets);
    fetch(p, pack + direction * FO_SOFT_RING);
  }

  FO_DEVICE void write_gradients(const P& p, int pack, PackValues<float>& values) const {
    const int dtype = p.operand[FO_SOFT_GRADIENT].dtype;
    with_stream_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      const auto run_from = [&](int first) {
        return Pack<T, kRun>::rounding([&](int v) { return values[first + v]; });
      };
      if (pack < runs_end()) {
        store(run_address(p, FO_SOFT_GRADIENT, pack * kRuns), run_from(0));
        if (kRuns > 1 && is_whole(pack))
          store(run_address(p, FO_SOFT_GRADIENT, pack * kRuns + 1), run_from(kSoftPack - kRun));
        return;
      }
      for_each_edge(p, pack, FO_SOFT_GRADIENT,
                    [&](int v, char* to) { store(to, round_to<T>(values[v])); });
    });
  }

  // From the lane's first run, so that the token's own pointers need no registers.
  FO_DEVICE char* class_address(const P& p, int stream, int64_t place) const {
    return first_[stream] +
           (offset_of(p, stream, place) - offset_of(p, stream, head_ + lane_ * kRun));
  }

 private:
  static constexpr int kRuns = kSoftPack / kRun;

  template <class Use>
  static FO_DEVICE void with_stream_dtype(int dtype, Use use) {
    if constexpr (kRuns == 1) {
      dtype == FO_BF16 ? use(BFloat()) : use(Half());
    } else {
      with_dtype<float>(dtype, use);
    }
  }

  static FO_DEVICE bool is_wide(const P& p, int input) {
    return kRuns > 1 && p.operand[operand_of(input)].dtype == FO_F32;
  }
  static FO_DEVICE int own_offset(const P& p) {
    return p.scratch_bytes + threadIdx.x * FO_VECTOR_BYTES;
  }
  static FO_DEVICE int layer_bytes() { return blockDim.x * FO_VECTOR_BYTES; }

  // A layer has 16 bytes for each thread, and an input of 32 bits takes two.
  static FO_DEVICE int slot_offset(const P& p, int input, int pack) {
    const int layers = 2 + is_wide(p, 0) + is_wide(p, 1);
    return unsigned(pack) % FO_SOFT_RING * (layers * layer_bytes()) +
           input * (1 + is_wide(p, 0)) * layer_bytes();
  }

  FO_DEVICE int runs_end() const { return unsigned(runs_ + kRuns - 1) / kRuns; }
  FO_DEVICE bool is_whole(int pack) const { return unsigned(pack) < unsigned(runs_) / kRuns; }

  FO_DEVICE uint32_t edges(const P& p) const {
    return (lane_ < head_) | (lane_ < ((p.dims[kAxis].size - head_) & (kRun - 1))) << kHalfPack;
  }

  FO_DEVICE char* run_address(const P& p, int stream, int run) const {
    return first_[stream] + unsigned(run) * p.operand[stream].pack_step;
  }

  template <class Visit>
  FO_DEVICE void for_each_edge(const P& p, int pack, int stream, Visit visit) const {
    const Spot place = spot(p, pack);
    FO_UNROLL for (int v = 0; v < kSoftPack; v += kHalfPack) {
      if (has_bit(place.present, v)) visit(v, class_address(p, stream, place.class_at(v)));
    }
  }

  FO_DEVICE void fetch(const P& p, int pack) const {
    if (is_whole(pack)) {
      FO_UNROLL for (int i = 0; i < 2 * kRuns; ++i) fetch_run(p, i / kRuns, pack, i % kRuns);
    } else if (unsigned(pack) < unsigned(packs_)) {
      FO_UNROLL for (int input = 0; input < 2; ++input) fetch_ragged(p, input, pack);
    }
    end_copy_group();
  }

  FO_DEVICE void fetch_run(const P& p, int input, int pack, int run) const {
    const char* from = run_address(p, operand_of(input), pack * kRuns + run);
    const uint32_t to = slots_ + slot_offset(p, input, pack);
    if (kRuns == 1 || is_wide(p, input)) {
      start_copy_to(to + run * layer_bytes(), from);
    } else {
      start_half_copy_to(to + run * (FO_VECTOR_BYTES / 2), from);
    }
  }

  FO_DEVICE void fetch_ragged(const P& p, int input, int pack) const {
    char* const slot = shared_memory() + own_offset(p) + slot_offset(p, input, pack);
    with_stream_dtype(p.operand[operand_of(input)].dtype, [&](auto type) {
      using T = decltype(type);
      using Items = Array<T, kHalfPack>;
      const T absent =
          input == 0 || p.absent_target != 0 ? filler<T, Filler::kMinusInfinity>() : T(0);
      Items halves[2] = {{{absent, absent, absent, absent}}, {{absent, absent, absent, absent}}};
      if (pack < runs_end()) {
        halves[0] = load<Items>(run_address(p, operand_of(input), pack * kRuns));
      } else {
        for_each_edge(p, pack, operand_of(input),
                      [&](int v, char* from) { halves[v / kHalfPack].item[0] = load<T>(from); });
      }
      store(slot, halves[0]);
      store(slot + (sizeof(T) == 2 ? sizeof(Items) : layer_bytes()), halves[1]);
    });
  }

  static FO_DEVICE void widen_slot(const P& p, int input, int pack, PackValues<float>& values) {
    const char* slot = shared_memory() + own_offset(p) + slot_offset(p, input, pack);
    with_stream_dtype(p.operand[operand_of(input)].dtype, [&](auto type) {
      constexpr int kWidth = FO_VECTOR_BYTES / sizeof(type);
      FO_UNROLL for (int first = 0; first < kSoftPack; first += kWidth) {
        const auto items =
            load<Pack<decltype(type), kWidth>>(slot + first / kWidth * layer_bytes());
        FO_UNROLL for (int v = 0; v < kWidth; ++v) values[first + v] = items[v];
      }
    });
  }

  int lane_, head_, runs_, packs_;
  char* first_[3];  // of each stream
  uint32_t slots_;
};

using NarrowShare = VectorShare<kSoftPack, true>;
using SplitShare = VectorShare<kHalfPack, true>;

}  // namespace fo
