// After the fused head's first product: from the sums of a row's tiles to its token's partial
// state.
#include "ops/linear/hopper/rows.cuh"

namespace fo {

// Of some of a row's tiles. Its exponentials leave the target out.
struct TileSums : R::fo_token_details {
  float weighted_total;

  // Nearly always, both are against the row's shift.
  FO_DEVICE void merge(const TileSums& other) {
    R::fo_offer_best(this, other.best, other.argmax);
    weighted_total += other.weighted_total;
    if (other.sums.max != sums.max) return void(sums = R::fo_merge_sums(sums, other.sums));
    sums.sum += other.sums.sum, sums.moment += other.sums.moment;
    sums.squares += other.sums.squares, sums.total += other.sums.total;
  }

  FO_DEVICE void unite(const Team& team) {
    const float own_best = best;
    best = team.all_reduce(best, Larger());
    // A float holds any class that this route takes.
    argmax = int(-team.all_reduce(own_best == best ? -float(argmax) : -FLT_MAX, Larger()));
    sums = R::fo_restate_sums(sums, team.all_reduce(sums.max, Larger()));
    Array<float, 4> all = {{sums.sum, sums.moment, sums.squares, sums.total}};
    team.all_reduce(all, Add());
    sums = {sums.max, all.item[0], all.item[1], all.item[2], all.item[3], 0};
    weighted_total = team.all_reduce(weighted_total, Add());
  }
};

template <bool kHasFields>
FO_DEVICE TileSums read_tile(const fo_head_job& job, int tile, int row, float shift) {
  const int64_t slot = tile_slot(job, tile, row);
  const auto field = [&](int which) {
    return kHasFields && job.fields[which] ? job.fields[which][slot] : 0;
  };
  const auto own = same_bits<fo_head_sum>(load_item<Array<float, 2>>(job.sums + slot));
  return {{own.best,
           tile * FO_LOGITS_WIDTH + int(field(FO_TILE_BEST_CLASS)),
           {shift_of_tile(shift, own.best), own.sum, field(FO_TILE_MOMENT), field(FO_TILE_SQUARES),
            field(FO_TILE_TOTAL), 0}},
          field(FO_TILE_WEIGHTED_TOTAL)};
}

// Smoothing's sums over all classes but the target.
FO_DEVICE void add_masses(const RowParams& p, const RowToken& own, const fo_head_logits& logits,
                          float score, float weighted_total, R::fo_token_state& others) {
  const float weight = own.place < 0 ? 0 : own.token.weight;
  const float total =
      p.job.weight_mass ? R::fo_scaled_score(own.token.scale, logits.total) : weighted_total;
  others.mass = p.job.status->mass - weight;
  others.moment = (total == -INFINITY || weight == 0 ? total : total - weight * score) -
                  others.mass * others.max;
}

FO_DEVICE void write_state(const RowParams& p, int row, TileSums all) {
  const fo_head_job& job = p.job;
  const RowToken own(p, job.rows[row].token);
  if (all.sums.max > job.rows[row].shift) {
    job.rows[row].shift = all.sums.max;
    set_bits(&job.status->overflowed, uint64_t(1) << row / FO_BAND);
  }
  // A state's maximum must not lie above every score, as a stand-in's shift may.
  if (job.is_shard && own.place < 0)
    all.sums = R::fo_restate_sums(all.sums, MaxRest<float>::finite(all.best));
  R::fo_token_state others = {all.sums.max, all.sums.sum, p.rules.entropy ? all.sums.moment : 0, 0};
  const fo_head_logits logits = job.logits[row];
  const float score = R::fo_target_score(&p.rules, own.token, logits.target, &others);
  if (job.class_weights) add_masses(p, own, logits, score, all.weighted_total, others);
  // As the first of so many lanes that it gets no later index.
  R::fo_write_partial(&p.rules, own.cursor.at, own.token, others, score, 0, INT32_MAX);
  if (!p.rules.extras.describes) return;
  if (own.place >= 0) all.sums = R::fo_add_target_term(&p.rules, all.sums, score);
  R::fo_write_partial_details(&p.rules, own.cursor.at, all);
}

template <bool kHasFields>
FO_KERNEL(3)
void close_rows_kernel(FO_PARAMS(RowParams) p) {
  constexpr int kLanes = FO_MAX_THREADS / kRowsABlock, kInFlight = 4;
  const fo_head_job& job = p.job;
  const int row = blockIdx.x * kRowsABlock + threadIdx.x % kRowsABlock;
  const int tiles = fo_tiles_over(job.classes, FO_LOGITS_WIDTH);
  wait_for_earlier_kernels();
  const fo_span span = job.status->span;
  if (int(blockIdx.x) * kRowsABlock >= span.rows) return;
  const float shift = job.rows[row].shift;
  TileSums all = {{-INFINITY, 0, {shift, 0, 0, 0, 0, 0}}, 0};
  FO_NO_UNROLL for (int first = threadIdx.x / kRowsABlock; first < tiles;
                    first += kInFlight * kLanes) {
    TileSums parts[kInFlight];
    FO_UNROLL for (int i = 0; i < kInFlight; ++i) parts[i] =
        read_tile<kHasFields>(job, min(first + i * kLanes, tiles - 1), row, shift);
    FO_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kLanes < tiles) all.merge(parts[i]);
    }
  }
  all.unite({kRowsABlock, FO_MAX_THREADS});
  if (threadIdx.x < kRowsABlock && row < span.rows) write_state(p, row, all);
}

bool close_rows(const fo_head* head, const fo_launch* where, fo_error* error) {
  bool has_fields = false;
  for (const float* field : head->job.fields) has_fields = has_fields || field;
  return (has_fields ? on_rows<close_rows_kernel<true>>
                     : on_rows<close_rows_kernel<false>>)(head, where, error);
}

}  // namespace fo
