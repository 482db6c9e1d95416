// Tokens with few classes, whose set-up would outweigh their logits in a team. A block copies a run
// of them into shared memory, and a thread takes whole tokens from there.
#include "ops/tokens/strips.cuh"
#include "skeletons/packed.cuh"

namespace fo {

using S = Strips<float, true>;
using P = TokenParams<float>;

// A block's tokens, as they lie in memory: row after row, or with `across` class after class.
template <class T>
class Stage {
 public:
  Cursor first;
  int tokens;

  FO_DEVICE explicit Stage(const P& p) : first(origin(p)), p_(p) {
    const unsigned line = blockIdx.x / unsigned(p.units_per_line);
    const int64_t start = int64_t(blockIdx.x - line * unsigned(p.units_per_line)) * p.groups;
    first.seek(p.dims, kLine + 1, p.kept_end, line);
    first.step(p.dims[kLine], start);
    tokens = int(min(int64_t(p.groups), p.dims[kLine].size - start));
  }

  FO_DEVICE int classes() const { return int(p_.rules.width); }
  FO_DEVICE char* memory() const { return shared_memory() + p_.scratch_bytes; }
  FO_DEVICE unsigned class_step() const { return (p_.across ? p_.groups : 1) * sizeof(T); }
  FO_DEVICE char* row(int token) const {
    return memory() + token * (p_.across ? 1 : classes()) * int(sizeof(T));
  }

  FO_DEVICE Cursor cursor(int token) const {
    Cursor own = first;
    own.step(p_.dims[kLine], token);
    return own;
  }

  // The whole block must call these two.
  FO_DEVICE void copy_in() const {
    for_each(
        FO_LOGITS, [](char* staged, const char* global) { start_copy(staged, global); },
        [](char* staged, const char* global) { store(staged, load<T>(global)); });
    FO_NO_UNROLL for (int token = threadIdx.x; token < tokens; token += blockDim.x) {
      const Cursor own = cursor(token);
      prefetch(own.at[FO_INDEX]);
      if (!p_.rules.differentiates) continue;
      prefetch(own.at[FO_TOKEN_STATS]);
      prefetch(own.at[FO_TOKEN_STATS] + p_.rules.stats_step);
    }
    wait_for_own_copies();
    sync_block();  // or a thread reads a token that its neighbours are still copying in
  }

  FO_DEVICE void copy_out() const {
    using Word = Array<uint32_t, FO_VECTOR_BYTES / 4>;
    sync_block();  // or a thread copies out a token that its neighbours have not finished
    for_each(
        FO_GRADIENT, [](const char* staged, char* global) { store(global, load<Word>(staged)); },
        [](const char* staged, char* global) { store(global, load<T>(staged)); });
  }

  // Calls visit(offsets) for a token's classes, a few at a time. Rows of an even length would meet
  // in a few banks of shared memory, so threads start at different classes and wrap round.
  template <class Visit>
  FO_DEVICE void for_each_strip(Visit visit) const {
    const unsigned step = class_step();
    const unsigned end = classes() * step;
    const unsigned sharing = p_.across ? 0 : min(end & -end, 4U * FO_WARP);
    unsigned offset = threadIdx.x % FO_WARP * sharing / (4 * FO_WARP) * 4;
    const auto take = [&](auto offsets) {
      FO_UNROLL for (unsigned& each : offsets.item) {
        each = offset;
        offset = min(offset + step, offset + step - end);
      }
      visit(offsets.item);
    };
    FO_NO_UNROLL for (int left = classes(); left >= 8; left -= 8) take(Array<unsigned, 8>());
    if (classes() & 4) take(Array<unsigned, 4>());
    if (classes() & 2) take(Array<unsigned, 2>());
    if (classes() & 1) take(Array<unsigned, 1>());
  }

 private:
  const P& p_;

  template <class MoveVector, class MoveElement>
  FO_DEVICE void for_each(int operand, MoveVector move_vector, MoveElement move_element) const {
    char* const global = first.at[operand];
    if (!p_.across) {
      for_each_piece<T>(
          tokens * classes() * int(sizeof(T)),
          [&](int at) { move_vector(memory() + at, global + at); },
          [&](int at) { move_element(memory() + at, global + at); });
      return;
    }
    // Each class is a run of a power of two of vectors, and the block takes several runs at once.
    const int run_bits = 31 - __clz(class_step() / FO_VECTOR_BYTES);
    const int at = (threadIdx.x & low_bits(run_bits)) * FO_VECTOR_BYTES;
    if (at >= tokens * int(sizeof(T))) return;
    const int64_t stride = p_.dims[kAxis].stride[operand];
    FO_NO_UNROLL for (int run = threadIdx.x >> run_bits; run < classes();
                      run += blockDim.x >> run_bits) {
      move_vector(memory() + run * class_step() + at, global + run * stride + at);
    }
  }
};

template <int kCount, class T>
struct StagedStrip {
  float logits[kCount];

  FO_DEVICE StagedStrip(const char* row, const unsigned (&offsets)[kCount], T) {
    FO_UNROLL for (int i = 0; i < kCount; ++i) logits[i] = widen(load<T>(row + offsets[i]));
  }
};

template <class T>
FO_KERNEL(4)
void staged_tokens_forward_kernel(FO_PARAMS(P) p) {
  const Stage<T> stage(p);
  wait_for_earlier_kernels();
  stage.copy_in();
  S::fo_token_total total = {0, 0};
  FO_NO_UNROLL for (int index = threadIdx.x; index < stage.tokens; index += blockDim.x) {
    const Cursor own = stage.cursor(index);
    const S::Token token = S::fo_open_token(&p.rules, own.at);
    const int64_t place = S::fo_place_of(&p.rules, token.target);
    const unsigned target = place < 0 ? ~0U : unsigned(place) * stage.class_step();
    char* const row = stage.row(index);
    S::State others = {-p.rules.highest, 0, 0, 0};
    float score = NAN;
    if (token.counted && place >= 0) {
      score = S::fo_target_score(&p.rules, token, widen(load<T>(row + target)), &others);
      store(row + target, filler<T, Filler::kMinusInfinity>());
    }
    if (token.counted) {
      stage.for_each_strip([&](const auto& offsets) {
        constexpr int kCount = sizeof offsets / sizeof(unsigned);
        const StagedStrip strip(row, offsets, T());
        uint32_t present = 0;
        if (p.rules.smooths) {
          FO_UNROLL for (int i = 0; i < kCount; ++i) present |= uint32_t(offsets[i] != target) << i;
        }
        const auto logit_at = [&](int i) { return strip.logits[i]; };
        S::absorb_usual<kCount>(p.rules, token, others, fold<kCount>(Larger(), logit_at), present,
                                logit_at);
      });
    }
    const auto added = S::fo_write_results(&p.rules, own.at, token, others, score, 0, 1);
    total = {total.loss + added.loss, total.weight + added.weight};
  }
  leave_total(p, blockIdx.x, {1, int(blockDim.x)}, total);
}

template <class T>
FO_KERNEL(4)
void staged_tokens_backward_kernel(FO_PARAMS(P) p) {
  const Stage<T> stage(p);
  wait_for_earlier_kernels();
  stage.copy_in();
  FO_NO_UNROLL for (int index = threadIdx.x; index < stage.tokens; index += blockDim.x) {
    const Cursor own = stage.cursor(index);
    const auto stats = S::fo_read_stats(&p.rules, own.at);
    const S::Token token = S::fo_open_token(&p.rules, own.at);
    const S::Map map = S::fo_make_map_of_one(&p.rules, own.at, token, stats);
    const int64_t place = token.counted ? S::fo_place_of(&p.rules, token.target) : -1;
    char* const row = stage.row(index);
    char* const target = row + unsigned(max(place, int64_t(0))) * stage.class_step();
    const float logit = widen(load<T>(target));
    S::differentiate_usual(p.rules, token, map, [&](auto gradient_of) {
      stage.for_each_strip([&](const auto& offsets) {
        const StagedStrip strip(row, offsets, T());
        FO_UNROLL for (unsigned i = 0; i < sizeof offsets / sizeof(unsigned); ++i) {
          store(row + offsets[i], round_to<T>(token.counted ? gradient_of(strip.logits[i]) : 0));
        }
      });
    });
    if (place < 0) continue;
    float slope;
    const float gradient =
        S::fo_picked_gradient(&p.rules, own.at, token, &map, token.target, logit, 0, &slope);
    store(target, round_to<T>(gradient));
  }
  stage.copy_out();
}

template <class T>
bool start_staged(const P& p, const fo_plan& plan, const fo_launch& where, fo_error* error) {
  const auto start = p.rules.differentiates ? launch<staged_tokens_backward_kernel<T>, P>
                                            : launch<staged_tokens_forward_kernel<T>, P>;
  return start(p, shape_of(plan), where, error);
}

}  // namespace fo

bool fo_cuda_tokens_staged(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                           fo_error* error) {
  using namespace fo;
  const P p = make_token_params<float>(*job, *plan, *where);
  const fo_dtype dtype = job->operands.dtype[FO_LOGITS];
  if (dtype == FO_F16) return start_staged<Half>(p, *plan, *where, error);
  if (dtype == FO_BF16) return start_staged<BFloat>(p, *plan, *where, error);
  return start_staged<float>(p, *plan, *where, error);
}
