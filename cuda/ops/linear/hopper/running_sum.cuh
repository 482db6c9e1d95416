// The sum of a bf16 weight's gradient over many chunks, in the gradient's own memory.
//
// Until the last chunk rounds it to bf16, it is fp16, which has three bits more. A rare class's
// gradient would underflow there, so each row of each tile has a power of two of its own. Only the
// thread that wrote an element reads it, so four of a thread's pairs lie together, where they fit.
#pragma once

#include <main_loop.cuh>

#include "ops/linear/hopper/head.cuh"

namespace fo {

template <int kWidth>
class RunningSum {
 public:
  static constexpr int kPairs = kWidth / 8;  // that a thread has of a row
  using Sums = float[kWidth / 2];
  using Words = uint32_t[kPairs];

  struct Row {
    Words words;
    int exponent;
  };

  struct Rows {
    Row item[2];
  };

  FO_DEVICE RunningSum(const fo_head_job& job, const Place& place) : job_(job), place_(place) {}

  FO_DEVICE void prefetch_all() const {
    const int half = threadIdx.x % 2;
    if (!has_row(half)) return;
    if (threadIdx.x % 4 < 2) {
      prefetch_run(row_at(half), min(kWidth, columns()) * 2);
    } else {
      prefetch_near(exponent_at(half));
    }
  }

  FO_DEVICE Row read(int half, bool exists) const {
    Row row = {{}, kHeadroom};
    if (!exists || !has_row(half)) return row;
    row.exponent = *exponent_at(half);
    for_each_run(half, row.words,
                 [](auto& run, const char* at) { run = load<std::decay_t<decltype(run)>>(at); });
    return row;
  }

  static FO_DEVICE void add(int half, const Row& row, Sums& sums) {
    const float unit = power_of_two(row.exponent - kHeadroom);
    FO_UNROLL for (int i = 0; i < 2 * kPairs; ++i) {
      float& sum = sums[Place::sum_at(half, i)];
      sum = fma(widen_f16(uint16_t(row.words[i / 2] >> i % 2 * 16)), unit, sum);
    }
  }

  FO_DEVICE void replace_with(const Sums& sums) const {
    FO_UNROLL for (int h = 0; h < 2; ++h) {
      float largest = fold<kWidth / 4>(Larger(), [&](int i) {
        return i / 2 * 8 < columns() ? fabs(sums[Place::sum_at(h, i)]) : 0;
      });
      FO_UNROLL for (int bit = 1; bit < 4; bit *= 2) largest =
          fmax(largest, shuffle_xor(largest, bit));
      if (!has_row(h)) continue;
      const int exponent = min(max(same_bits<int>(largest) >> 23 & 0xff, kHeadroom + 1), 254);
      if (threadIdx.x % 4 == 0) *exponent_at(h) = uint8_t(exponent);
      const float inverse_unit = power_of_two(254 + kHeadroom - exponent);
      Words words;
      FO_UNROLL for (int i = 0; i < kPairs; ++i) {
        words[i] = round_to_f16_pair(sums[Place::sum_at(h, 2 * i)] * inverse_unit,
                                     sums[Place::sum_at(h, 2 * i + 1)] * inverse_unit);
      }
      for_each_run(h, words, [](const auto& run, char* at) { store(at, run); });
    }
  }

 private:
  static constexpr int kHeadroom = 14;  // a row's largest is stored with this exponent

  static FO_DEVICE float power_of_two(int biased) { return same_bits<float>(biased << 23); }

  FO_DEVICE bool has_row(int half) const {
    return place_.row(half) < job_.classes && columns() > 0;
  }
  FO_DEVICE int columns() const { return job_.hidden - place_.first_column; }
  FO_DEVICE char* row_at(int half) const {
    return job_.weight_sum.data + place_.row(half) * job_.weight_sum.row_step +
           place_.first_column * 2;
  }
  FO_DEVICE uint8_t* exponent_at(int half) const {
    return job_.exponents + int64_t(place_.column_tile) * job_.classes + place_.row(half);
  }

  // Calls move(run, address), with a run of four words or of one.
  template <class Move>
  FO_DEVICE void for_each_run(int half, Words& words, Move move) const {
    char* const row = row_at(half);
    const int lane = threadIdx.x % 4;
    FO_UNROLL for (int first = 0; first < kPairs; first += 4) {
      if (first + 4 <= kPairs && (first + 4) * 8 <= columns()) {
        Array<uint32_t, 4> run;
        FO_UNROLL for (int i = 0; i < 4; ++i) run.item[i] = words[first + i];
        move(run, row + first * 16 + lane * 16);
        FO_UNROLL for (int i = 0; i < 4; ++i) words[first + i] = run.item[i];
      } else {
        FO_UNROLL for (int i = first; i < first + 3; ++i) {
          if (i < kPairs && i * 8 < columns()) move(words[i], row + i * 16 + lane * 4);
        }
      }
    }
  }

  const fo_head_job& job_;
  const Place& place_;
};

}  // namespace fo
