// The passes over logits that lie across memory, as the panels strategy's work.
#include "skeletons/panels.cuh"

#include "ops/tokens/forms.cuh"
#include "tiles/vector.cuh"

namespace fo {

template <class T>
struct PanelTokens {
  struct Op {
    static constexpr int kInputs = 1;
    static constexpr Filler kFiller = Filler::kMinusInfinity;
  };
  using P = Paneled<TokenParams<float>>;
  using Element = T;
  using Carried = R::fo_token_total;
  using Own = Panel<T, 1>;
  using Packed = typename Own::Packed;
  static constexpr int kInputs = 1;
  static constexpr int kWidth = Own::kWidth;

  template <class Fetch>
  static FO_DEVICE void start(const P&, const Own&, Fetch fetch) {
    fetch();
  }

  // Which of a thread's rows holds a token's target, or -1.
  static FO_DEVICE int turn_of(const P& p, const Own& panel, int64_t target) {
    const uint64_t ahead = R::fo_place_of(&p.rules, target) - panel.first_row - panel.lane;
    if (ahead >= uint64_t(panel.count * p.paneling.lanes)) return -1;
    const unsigned turn = quotient(unsigned(ahead), p.paneling.by_lanes);
    return turn * p.paneling.lanes == ahead ? int(turn) : -1;
  }

  template <int kDepth>
  static FO_DEVICE VectorTile<Op, T, kDepth> read(const P& p, const Own& panel, int slot) {
    VectorTile<Op, T, kDepth> tile;
    FO_UNROLL for (int k = 0; k < kDepth; ++k) {
      tile.items[0][k] = load<Packed>(panel.held(p, slot + k));
    }
    return tile;
  }

  // The options that these kernels don't serve, as constants. They keep the form's.
  static FO_DEVICE R::fo_rules rules(const P& p) {
    R::fo_rules r = p.rules;
    r.finishes = false, r.softcap = 0, r.extras.picks = 1;
    r.has[FO_TOKEN_SCALE] = r.has[FO_CLASS_MASK] = false;
    return r;
  }
};

// What a sum has beside a maximum and its terms.
enum class Moment { kNone, kSmoothing, kEntropy };

template <class T, Moment kMoment>
struct PanelForward : PanelTokens<T> {
  using Base = PanelTokens<T>;
  using P = typename Base::P;
  using Own = typename Base::Own;
  using Base::kWidth;
  using State = std::conditional_t<kMoment == Moment::kNone, MaxSum<float>,
                                   MomentState<float, kMoment == Moment::kEntropy>>;
  static constexpr bool kMaps = false;

  static FO_DEVICE bool sums(const P&) { return true; }

  static FO_DEVICE R::fo_token_state whole(const State& state) {
    if constexpr (kMoment == Moment::kNone) {
      return {state.max, state.sum, 0, 0};
    } else {
      return state;
    }
  }

  // A block that has all of a token's rows keeps it, since by the end it may have left L2.
  static FO_DEVICE char* target_logit(const P& p, int column) {
    return shared_memory() + p.paneling.offers_offset + column * sizeof(T);
  }

  static FO_DEVICE void sum(const P& p, const Own& panel, State (&states)[kWidth]) {
    if (panel.count == 0) return;
    int turns[kWidth];
    const char* const indices = panel.slice(p, panel.column).at[FO_INDEX];
    int64_t targets[kWidth];
    FO_UNROLL for (int v = 0; v < kWidth; ++v) {
      const char* const from = indices + v * p.dims[kLine].stride[FO_INDEX];
      targets[v] = -1;
      if (unsigned(panel.column + v) < unsigned(panel.columns))
        targets[v] = R::fo_read_index(from, p.rules.dtype[FO_INDEX]);
    }
    FO_UNROLL for (int v = 0; v < kWidth; ++v) turns[v] = Base::turn_of(p, panel, targets[v]);
    const float scale = p.rules.scale;
    panel.template sweep<Own::kDepth>(p, [&](auto depth, int first, int slot, auto release) {
      constexpr int kDepth = decltype(depth)::value;
      // The sums pass over a target.
      FO_UNROLL for (int v = 0; v < kWidth; ++v) {
        if (unsigned(turns[v] - first) >= kDepth) continue;
        char* const target = panel.held(p, slot + turns[v] - first) + v * sizeof(T);
        if (p.join == FO_UNJOINED) store(target_logit(p, panel.column + v), load<T>(target));
        store(target, filler<T, Filler::kMinusInfinity>());
      }
      const auto tile = Base::template read<kDepth>(p, panel, slot);
      release();
      FO_UNROLL for (int v = 0; v < kWidth; ++v) {
        const TileBatch<std::decay_t<decltype(tile)>, kWidth> batch = {tile, v};
        R::fo_token_state state = whole(states[v]);
        const float largest = rounded_product(batch.largest(), scale);
        const float top = fmin(fmax(state.max, largest), MaxSum<float>::kHighest);
        state = R::fo_restate(state, top, kMoment == Moment::kEntropy);
        const int turn = turns[v] - first;
        state.sum += fold<kDepth>(Add(), [&](int k) {
          const float distance = rounded_product(batch.get(0, k), scale) - top;
          const float term = exponential(distance);
          if (kMoment == Moment::kEntropy) state.moment += term * R::fo_finite_distance(distance);
          if (kMoment == Moment::kSmoothing && k != turn) state.moment += distance;
          return term;
        });
        if (kMoment == Moment::kSmoothing) state.mass += kDepth - (unsigned(turn) < kDepth);
        memcpy(&states[v], &state, sizeof(State));
      }
    });
  }

  static FO_DEVICE void finish(const P& p, const Cursor& at, int column, const State& state,
                               R::fo_token_total& total) {
    R::fo_rules r = Base::rules(p);
    r.differentiates = false;
    r.smooths = kMoment == Moment::kSmoothing, r.entropy = kMoment == Moment::kEntropy;
    const R::fo_token token = R::fo_open_token(&r, at.at);
    R::fo_token_state others = whole(state);
    const int64_t place = R::fo_place_of(&r, token.target);
    float score = NAN;
    if (token.counted && place >= 0) {
      const T logit = p.join == FO_UNJOINED ? load<T>(target_logit(p, column))
                                            : load<T>(at.at[FO_LOGITS] + place * r.class_step);
      score = R::fo_target_score(&r, token, widen(logit), &others);
    }
    const auto added = R::fo_write_results(&r, at.at, token, others, score, 0, 1);
    total = {total.loss + added.loss, total.weight + added.weight};
  }

  static FO_DEVICE void close(const P& p, const Own& panel, const R::fo_token_total& total) {
    if (panel.split == 0) leave_total(p, panel.index, {1, int(blockDim.x)}, total);
  }
};

template <class T, bool kEntropy>
struct PanelBackward : PanelTokens<T> {
  using Base = PanelTokens<T>;
  using P = typename Base::P;
  using Own = typename Base::Own;
  using Packed = typename Base::Packed;
  using Base::kWidth;
  using State = MaxSum<float>;
  static constexpr bool kMaps = true;
  static constexpr int kIgnored = -2;

  // `extra` is the entropy's slope, or smoothing's share.
  struct alignas(8) Map {
    float max, flat, extra;
    int place;  // of the target, or -1 if it is not here, or kIgnored
    float target;
  };
  static_assert(sizeof(Map) == FO_PANEL_TOKEN_MAP_BYTES);

  static FO_DEVICE bool sums(const P&) { return false; }
  static FO_DEVICE void sum(const P&, const Own&, State (&)[kWidth]) {}

  static FO_DEVICE Map make_map(const P& p, const Cursor& at, const State&) {
    R::fo_rules r = Base::rules(p);
    r.differentiates = true, r.entropy = kEntropy;
    const R::fo_token_stats stats = R::fo_read_stats(&r, at.at);
    const R::fo_token token = R::fo_open_token(&r, at.at);
    if (!token.counted) return {0, 0, 0, kIgnored, 0};
    const R::fo_token_map map = through_scale(r, R::fo_make_map_of_one(&r, at.at, token, stats));
    Map made = {map.max, map.flat, kEntropy ? map.slope : map.share,
                int(R::fo_place_of(&r, token.target)), 0};
    const int64_t first_row = PanelPlace(p).split * p.paneling.rows;
    if (uint64_t(made.place - first_row) >= uint64_t(p.paneling.rows)) return made;
    const float logit = widen(load<T>(at.at[FO_LOGITS] + made.place * r.class_step));
    made.target = R::fo_named_gradient(&map, rounded_product(logit, r.scale), true, 0) - map.share;
    return made;
  }

  static FO_DEVICE void map(const P& p, const Own& panel) {
    // A copy that is still under way would land in the next block's memory.
    if (panel.count == 0 || !panel.writes()) return wait_for_own_copies();
    const auto map_of = [&](int v) {
      return load<Map>(map_address<Map, Own>(p, panel.column + v));
    };
    R::fo_token_map maps[kWidth];
    Array<T, kWidth> counted;  // all bits, or none
    FO_UNROLL for (int v = 0; v < kWidth; ++v) {
      const Map made = map_of(v);
      maps[v] = {made.max, made.flat, made.extra, made.extra};
      memset(&counted.item[v], made.place == kIgnored ? 0 : 0xff, sizeof(T));
    }
    using Words = Array<uint32_t, FO_VECTOR_BYTES / 4>;
    const auto keep = same_bits<Words>(counted);
    char* const first_row = panel.own_row(p).at[FO_GRADIENT] + panel.column * int(sizeof(T));
    const int64_t step = p.operand[FO_GRADIENT].pack_step;
    char* to = first_row;
    panel.template sweep<4>(p, [&](auto depth, int, int slot, auto release) {
      constexpr int kDepth = decltype(depth)::value;
      const auto tile = Base::template read<kDepth>(p, panel, slot);
      release();
      FO_UNROLL for (int k = 0; k < kDepth; ++k, to += step) {
        auto words = same_bits<Words>(Packed::rounding([&](int v) {
          const float score = rounded_product(tile.get(0, k, v), p.rules.scale);
          const float gradient = R::fo_class_gradient(&maps[v], score, kEntropy);
          return kEntropy ? gradient : R::fo_smoothed(&maps[v], gradient, 1);
        }));
        FO_UNROLL for (int i = 0; i < 4; ++i) words.item[i] &= keep.item[i];
        panel.write(to, same_bits<Packed>(words));
      }
    });
    FO_NO_UNROLL for (int v = max(-panel.column, 0); v < min(panel.reach - panel.column, kWidth);
                      ++v) {
      const Map made = map_of(v);
      const int turn =
          made.place < 0 ? -1 : Base::turn_of(p, panel, made.place + p.rules.first_class);
      if (turn >= 0) store(first_row + turn * step + v * sizeof(T), round_to<T>(made.target));
    }
  }
};

}  // namespace fo

bool fo_cuda_tokens_panels(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                           fo_error* error) {
  using namespace fo;
  const auto p = make_token_params<float>(*job, *plan, *where);
  return with_packed_dtype(job->operands.dtype[FO_LOGITS], [&](auto type) {
    using T = decltype(type);
    using Base = TokenParams<float>;
    const auto forward = p.rules.entropy ? launch_panels<PanelForward<T, Moment::kEntropy>, Base>
                         : p.rules.smooths
                             ? launch_panels<PanelForward<T, Moment::kSmoothing>, Base>
                             : launch_panels<PanelForward<T, Moment::kNone>, Base>;
    const auto backward = p.rules.entropy ? launch_panels<PanelBackward<T, true>, Base>
                                          : launch_panels<PanelBackward<T, false>, Base>;
    return (p.rules.differentiates ? backward : forward)(p, *plan, *where, error);
  });
}
