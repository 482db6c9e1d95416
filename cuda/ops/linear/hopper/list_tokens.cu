// The fused head's first step, in one block: which tokens are counted, and smoothing's two sums.
#include "ops/linear/hopper/rows.cuh"

namespace fo {

// The sum of `own` over the threads before this one. `total` gets that of all.
FO_DEVICE int sum_before(int own, int* total) {
  int before = 0;
  *total = own;
  FO_UNROLL for (int bit = 1; bit < FO_WARP; bit *= 2) {
    const int other = shuffle_xor(*total, bit);
    before += threadIdx.x & bit ? other : 0;
    *total += other;
  }
  int* const of_warps = reinterpret_cast<int*>(shared_memory());
  if (threadIdx.x % FO_WARP == 0) of_warps[threadIdx.x / FO_WARP] = *total;
  sync_block();  // or a thread reads a sum before it is written
  *total = 0;
  FO_UNROLL for (unsigned warp = 0; warp < kRowsABlock; ++warp) {
    before += warp < threadIdx.x / FO_WARP ? of_warps[warp] : 0;
    *total += of_warps[warp];
  }
  sync_block();  // or the next round overwrites a sum that a thread has yet to read
  return before;
}

// Puts the range's counted tokens first, and returns their number. A thread takes tokens a block
// apart, so that a warp reads neighbours.
template <class Index>
FO_DEVICE int put_in_order(const RowParams& p) {
  constexpr int kEach = 32;
  const int tokens = p.job.end_token - p.job.first_token;
  const int64_t step = p.job.targets.row_step;
  const char* const indices = p.job.targets.data + p.job.first_token * step;
  int counted = 0, ignored = 0;
  FO_NO_UNROLL for (int done = 0; done < tokens; done += kEach * FO_MAX_THREADS) {
    const auto token_at = [&](int i) { return done + i * FO_MAX_THREADS + int(threadIdx.x); };
    uint32_t flags = 0, present = 0;
    FO_UNROLL for (int i = 0; i < kEach; ++i) {
      const int64_t index = load<Index>(indices + min(token_at(i), tokens - 1) * step);
      present |= uint32_t(token_at(i) < tokens) << i;
      flags |= uint32_t(token_at(i) < tokens && !(p.job.ignores && index == p.job.ignore_index))
               << i;
    }
    int both;  // two counts of 16 bits
    const int before = sum_before(__popc(flags) | __popc(present & ~flags) << 16, &both);
    int front = counted + (before & 0xffff), back = tokens - 1 - ignored - (before >> 16);
    for (int i = 0; i < kEach && has_bit(present, i); ++i) {
      // With none ignored, a warp can write neighbours too.
      const int place = both >> 16 == 0     ? token_at(i) - ignored
                        : has_bit(flags, i) ? front++
                                            : back--;
      p.job.order[place] = p.job.first_token + token_at(i);
    }
    counted += both & 0xffff, ignored += both >> 16;
  }
  return counted;
}

// Of the class weights, and of these times the bias.
FO_DEVICE Array<double, 2> sum_masses(const RowParams& p) {
  constexpr int kEach = 32;
  using Run = Array<float, kEach>;
  const fo_head_job& job = p.job;
  if (!p.rules.has[FO_CLASS_WEIGHT] && !job.bias) return {{double(job.classes), 0}};
  Array<double, 2> masses = {};
  FO_NO_UNROLL for (int first = threadIdx.x * kEach; first < job.classes;
                    first += kEach * FO_MAX_THREADS) {
    const Run weights = load_item<Run>(job.class_weights + first);
    const Run bias = job.bias ? load_item<Run>(job.bias + first) : Run();
    const auto weight = [&](int i) { return first + i < job.classes ? weights.item[i] : 0; };
    masses.item[0] += fold<kEach>(Add(), weight);
    masses.item[1] +=
        fold<kEach>(Add(), [&](int i) { return weight(i) == 0 ? 0 : weight(i) * bias.item[i]; });
  }
  Team{1, FO_MAX_THREADS}.all_reduce(masses, Add());
  return masses;
}

FO_KERNEL(1) void list_tokens_kernel(FO_PARAMS(RowParams) p) {
  fo_head_status* const status = p.job.status;
  wait_for_earlier_kernels();
  const int counted =
      p.job.targets.dtype == FO_I64 ? put_in_order<int64_t>(p) : put_in_order<int32_t>(p);
  if (threadIdx.x == 0) status->counted = counted;
  if (p.job.first_token > 0) return;
  const Array<double, 2> masses = p.job.class_weights ? sum_masses(p) : Array<double, 2>();
  if (threadIdx.x == 0)
    status->mass = float(masses.item[0]), status->bias_mass = float(masses.item[1]);
}

bool list_tokens(const fo_head* head, const fo_launch* where, fo_error* error) {
  return start_rows<list_tokens_kernel>(1, *head, *where, error);
}

}  // namespace fo

#ifndef __CUDA_ARCH__
const fo_head_steps fo_cuda_head = {
    fo::list_tokens,         fo::open_rows,          fo::make_exponentials,   fo::close_rows,
    fo::repeat_exponentials, fo::take_later_indices, fo::smooth_exponentials, fo::make_pulls,
    fo::finish_rows,         fo::add_to_weight_sum,  fo::name_rows,           fo::make_logits,
    fo::deliver_pulls};
#endif
