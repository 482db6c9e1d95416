// Plans logsumexp over the sum of two factors, and its gradients, in tiles as a matrix product is.
#include <math.h>

#include "core/integers.h"
#include "plan/sums/dims.h"
#include "plan/sums/join.h"
#include "plan/sums/tuning.h"

enum { LEFT = FO_INPUT, RIGHT = FO_SUM_BIAS, TO_LEFT = FO_OUTPUT, TO_RIGHT = FO_SUM_TOTAL };

// Whether a factor, and its gradient if it has one, is broadcast over the dim.
static bool skips(const fo_sum_job* job, const fo_dim* dim, int factor, int gradient) {
  return dim->stride[factor] == 0 && (job->kind == FO_LOG_PRODUCT || dim->stride[gradient] == 0);
}

static int longest_skipped(const fo_sum_job* job, int factor, int gradient, int taken) {
  const fo_layout* layout = &job->operands.layout;
  int found = -1;
  for (int d = 0; d < layout->kept_count; ++d) {
    if (d == taken || !skips(job, &layout->kept[d], factor, gradient)) continue;
    if (found < 0 || layout->kept[d].size > layout->kept[found].size) found = d;
  }
  return found;
}

// Whether a gradient is summed over just the dim `summed` of the kept ones.
static bool has_one_sum(const fo_operands* operands, int gradient, int summed) {
  const fo_layout* layout = &operands->layout;
  bool moves = layout->reduced[0].stride[gradient] != 0;
  for (int d = 0; d < layout->kept_count; ++d)
    moves &= d == summed || layout->kept[d].stride[gradient] != 0;
  return moves || !fo_has(operands, gradient);
}

static bool fits_32_bits(const fo_sum_dim* dim) {
  int64_t bits = dim->size;
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) bits |= fo_abs(dim->stride[i]);
  return bits >> 29 == 0;
}

static bool find_factors(const fo_sum_job* job, fo_log_product_plan* p) {
  const fo_operands* operands = &job->operands;
  const fo_layout* layout = &operands->layout;
  const int rows = longest_skipped(job, RIGHT, TO_RIGHT, -1);
  const int columns = longest_skipped(job, LEFT, TO_LEFT, rows);
  if (rows < 0 || columns < 0 || layout->kept_count > 2 + FO_PRODUCT_BATCH_DIMS) return false;
  if (job->kind == FO_LOG_PRODUCT_GRADIENTS &&
      !(has_one_sum(operands, TO_LEFT, columns) && has_one_sum(operands, TO_RIGHT, rows)))
    return false;
  *p = (fo_log_product_plan){.scale = (float)job->scale,
                             .rows = fo_sum_dim_of(&layout->kept[rows]),
                             .columns = fo_sum_dim_of(&layout->kept[columns]),
                             .depth = fo_sum_dim_of(&layout->reduced[0])};
  memcpy(p->data, operands->data, sizeof p->data);
  memcpy(p->dtype, operands->dtype, sizeof p->dtype);
  for (int d = 0; d < layout->kept_count; ++d) {
    if (d != rows && d != columns) p->batch[p->batch_count++] = fo_sum_dim_of(&layout->kept[d]);
  }
  return fo_min(p->rows.size, p->columns.size) >= FO_FEWEST_PRODUCT_LINES &&
         fits_32_bits(&p->rows) && fits_32_bits(&p->columns) && fits_32_bits(&p->depth);
}

#define SWAP(type, a, b)    \
  do {                      \
    const type first = (a); \
    (a) = (b);              \
    (b) = first;            \
  } while (0)

static void swap_strides(fo_sum_dim* dim, int a, int b) {
  SWAP(int64_t, dim->stride[a], dim->stride[b]);
}

static void swap_operands(fo_log_product_plan* p, int a, int b) {
  char* data = p->data[a];
  p->data[a] = p->data[b];
  p->data[b] = data;
  SWAP(fo_dtype, p->dtype[a], p->dtype[b]);
  swap_strides(&p->rows, a, b);
  swap_strides(&p->columns, a, b);
  swap_strides(&p->depth, a, b);
  for (int d = 0; d < p->batch_count; ++d) swap_strides(&p->batch[d], a, b);
}

static int64_t count_batch(const fo_log_product_plan* p) {
  int64_t count = 1;
  for (int d = 0; d < p->batch_count; ++d) count *= p->batch[d].size;
  return count;
}

static bool is_inside(const fo_sum_dim* a, const fo_sum_dim* b, int operand) {
  return a->stride[operand] != 0 && fo_abs(a->stride[operand]) < fo_abs(b->stride[operand]);
}

// One side of a patch: its dim, its length, and its pitch in shared memory.
typedef struct {
  const fo_sum_dim* dim;
  int length, pitch;
} side;

static fo_patch patch_of(side first, side second, int leader, int threads) {
  const bool transposed = is_inside(first.dim, second.dim, leader);
  const side fast = transposed ? first : second;
  const side slow = transposed ? second : first;
  fo_patch patch = {.transposed = transposed,
                    .fast = fast.length,
                    .slow = slow.length,
                    .step = threads / fast.length,
                    .reciprocal = (uint32_t)fo_ceil_div(1 << 16, fast.length),
                    .fast_pitch = fast.pitch,
                    .slow_pitch = slow.pitch};
  for (int i = 0; i < FO_SUM_OPERANDS; ++i) {
    patch.fast_stride[i] = (int)fast.dim->stride[i];
    patch.slow_stride[i] = (int)slow.dim->stride[i];
    patch.step_bytes[i] = slow.dim->stride[i] * patch.step;
  }
  return patch;
}

// The fewest lanes of `each` elements that cover `size` in as few tiles as `most` lanes do.
static int lanes_for(int64_t size, int each, int64_t most) {
  const int64_t lanes = fo_ceil_div(size, each);
  return (int)fo_ceil_div(lanes, fo_ceil_div(lanes, most));
}

static int whole_warps(int64_t threads) { return (int)fo_ceil_div(threads, FO_WARP) * FO_WARP; }

// Returns the time, as that of one result and depth on each thread of a multiprocessor.
static double tile_forward(fo_log_product_plan* p, int rows_a_lane, const fo_limits* limits) {
  p->column_lanes = lanes_for(p->columns.size, FO_PRODUCT_COLUMNS, FO_WARP);
  p->row_lanes =
      lanes_for(p->rows.size, rows_a_lane, FO_MAX_THREADS / fo_max(p->column_lanes, rows_a_lane));
  p->tile_rows = p->row_lanes * rows_a_lane;
  p->tile_columns = p->column_lanes * FO_PRODUCT_COLUMNS;
  const int most = p->tile_rows > FO_TALL_TILE_ROWS ? FO_STAGED_DEPTH / 2 : FO_STAGED_DEPTH;
  p->tile_depth = (int)fo_min(fo_ceil_div(p->depth.size, 4) * 4, most);
  p->depth_pitch = p->tile_depth | 4;  // an odd number of vectors, for the banks
  p->row_tiles = (int)fo_ceil_div(p->rows.size, p->tile_rows);
  p->column_tiles = (int)fo_ceil_div(p->columns.size, p->tile_columns);
  const int threads =
      whole_warps(fo_max(fo_max((int64_t)p->row_lanes * p->column_lanes, p->tile_depth),
                         fo_max(p->tile_rows, p->tile_columns)));
  p->grid = (fo_sum_grid){count_batch(p) * p->row_tiles * p->column_tiles, threads,
                          (p->tile_rows + p->tile_columns) * p->depth_pitch * (int)sizeof(float)};
  const side depth = {&p->depth, p->tile_depth, 1};
  p->left = patch_of((side){&p->rows, p->tile_rows, p->depth_pitch}, depth, LEFT, threads);
  p->right = patch_of((side){&p->columns, p->tile_columns, p->depth_pitch}, depth, RIGHT, threads);
  return (double)fo_ceil_div(p->grid.blocks, limits->multiprocessors) * threads * rows_a_lane *
         FO_PRODUCT_COLUMNS;
}

static bool plan_forward(fo_log_product_plan* p, const fo_limits* limits,
                         const fo_plan_request* request) {
  const double slowdown = 1 + FO_SINGLE_ROWS_COST_PERCENT / 100.;
  const double short_time = tile_forward(p, 1, limits) * slowdown;
  double time = tile_forward(p, FO_PRODUCT_ROWS, limits);
  if (request->groups ? request->groups == 1 : short_time < time)
    time = tile_forward(p, 1, limits) * slowdown;
  const double results = (double)(count_batch(p) * p->rows.size * p->columns.size);
  return results / limits->multiprocessors * 100 >= time * (100 - FO_MOST_PRODUCT_WASTE_PERCENT);
}

static int backward_shared_bytes(const fo_log_product_plan* p) {
  const int staged = p->tile_rows * (p->depth_pitch + 2 * p->column_pitch);
  const int64_t sums = fo_max((int64_t)p->column_lanes * p->tile_rows * p->depth_pitch,
                              (int64_t)p->row_lanes * p->tile_columns * p->right_pitch);
  return (staged + (int)sums) * (int)sizeof(float);
}

static void tile_backward(fo_log_product_plan* p, const fo_limits* limits) {
  p->depth_lanes = lanes_for(p->depth.size, FO_HELD_DEPTH, FO_WARP);
  p->column_lanes = lanes_for(p->columns.size, FO_HELD_COLUMNS, FO_MOST_COLUMN_LANES);
  const int team = p->depth_lanes * p->column_lanes;
  p->row_lanes = (int)fo_min(FO_MAX_THREADS / fo_max(team, FO_FEWEST_ROWS_A_LANE),
                             fo_ceil_div(p->rows.size, FO_FEWEST_ROWS_A_LANE));
  p->tile_depth = p->depth_lanes * FO_HELD_DEPTH;
  p->tile_columns = p->column_lanes * FO_HELD_COLUMNS;
  p->depth_tiles = (int)fo_ceil_div(p->depth.size, p->tile_depth);
  p->column_tiles = (int)fo_ceil_div(p->columns.size, p->tile_columns);
  p->depth_pitch = p->tile_depth | 2;
  p->right_pitch = p->tile_depth | 1;
  p->column_pitch = p->tile_columns | 4;
  p->grid.threads =
      whole_warps(fo_max((int64_t)p->row_lanes * team, fo_max(p->tile_columns, p->tile_depth)));
  const int64_t room = fo_min(limits->shared_per_block, limits->shared_per_multiprocessor * 4 / 9);
  const int64_t most = fo_min(p->grid.threads, p->rows.size + p->row_lanes - 1) / p->row_lanes;
  p->tile_rows = p->row_lanes * (int)fo_min(FO_STAGED_ROWS, most);
  while (p->tile_rows > p->row_lanes && backward_shared_bytes(p) > room)
    p->tile_rows -= p->row_lanes;
  p->grid.shared_bytes = backward_shared_bytes(p);
}

// Splitting the rows leaves more copies of the right gradient, and the columns of the left one.
static void split_backward(fo_log_product_plan* p, const fo_limits* limits,
                           const fo_plan_request* request) {
  const int64_t resident = (int64_t)limits->multiprocessors * FO_PRODUCT_BLOCKS;
  const int64_t tiles = count_batch(p) * p->depth_tiles;
  const int64_t most_rows =
      fo_ceil_div(p->rows.size, (int64_t)p->row_lanes * FO_FEWEST_ROWS_A_LANE);
  double best = INFINITY;
  for (int across = 1; across <= fo_min(p->column_tiles, FO_MOST_COLUMN_SPLITS); ++across) {
    for (int waves = 1; waves <= FO_SPLIT_WAVES; ++waves) {
      const int64_t down = fo_clamp(waves * resident / (tiles * across), 1, most_rows);
      const int64_t rows = fo_ceil_div(p->rows.size, down * p->row_lanes) + FO_ROWS_FOR_A_TILE;
      const int64_t turns =
          fo_ceil_div(tiles * across * down, resident) * fo_ceil_div(p->column_tiles, across);
      const double partials = (double)(count_batch(p) * p->depth.size) *
                              (double)(across * p->rows.size + down * p->columns.size);
      const double time = (double)turns * (double)rows + partials / FO_PARTIAL_SUMS_FOR_A_ROW;
      if (time < best) best = time, p->column_splits = across, p->row_splits = (int)down;
    }
  }
  if (request->splits > 0) p->row_splits = request->splits;
  if (request->groups > 0) p->column_splits = (int)fo_min(request->groups, p->column_tiles);
  p->rows_a_split = fo_ceil_div(p->rows.size, p->row_splits);
  p->row_splits = (int)fo_ceil_div(p->rows.size, p->rows_a_split);
  p->grid.blocks = tiles * p->row_splits * p->column_splits;
}

static void join_dim(fo_join_plan* join, fo_sum_dim* dim, int gradient) {
  dim->stride[gradient] = fo_add_joined_dim(join, dim->size, dim->stride[gradient], sizeof(float));
}

// Points a gradient's strides into the workspace, in its own order. Returns a split's bytes.
static int64_t plan_join(fo_sum_plan* plan, int gradient, fo_sum_dim* own, int splits,
                         const fo_limits* limits) {
  fo_log_product_plan* p = &plan->product;
  if (!p->data[gradient]) return 0;
  fo_join_plan* join = &plan->joins[gradient == TO_RIGHT];
  fo_start_join(join, p->data[gradient], p->dtype[gradient], gradient == TO_LEFT ? p->scale : 1);
  const bool is_transposed = is_inside(own, &p->depth, gradient);
  join_dim(join, is_transposed ? own : &p->depth, gradient);
  join_dim(join, is_transposed ? &p->depth : own, gradient);
  for (int d = 0; d < p->batch_count; ++d) join_dim(join, &p->batch[d], gradient);
  fo_finish_join(plan, join, splits, sizeof(float), limits);
  return join->count * (int64_t)sizeof(float);
}

static bool plan_backward(fo_sum_plan* plan, const fo_limits* limits,
                          const fo_plan_request* request) {
  fo_log_product_plan* p = &plan->product;
  tile_backward(p, limits);
  split_backward(p, limits, request);
  p->left_split_bytes = plan_join(plan, TO_LEFT, &p->rows, p->column_splits, limits);
  p->right_offset = (int64_t)plan->workspace_bytes;
  p->right_split_bytes = plan_join(plan, TO_RIGHT, &p->columns, p->row_splits, limits);

  const int threads = p->grid.threads;
  const side rows = {&p->rows, p->tile_rows, p->depth_pitch};
  const side depth = {&p->depth, p->tile_depth, 1};
  p->left = patch_of(rows, depth, LEFT, threads);
  p->left_sums = patch_of(rows, depth, TO_LEFT, threads);
  p->right =
      patch_of((side){&p->columns, p->tile_columns, p->right_pitch}, depth, TO_RIGHT, threads);
  p->slices = patch_of((side){&p->rows, p->tile_rows, p->column_pitch},
                       (side){&p->columns, p->tile_columns, 1}, FO_SUM_MAX, threads);
  return limits->has_workspace;
}

bool fo_plan_log_product(const fo_sum_job* job, const fo_limits* limits,
                         const fo_plan_request* request, fo_sum_plan* plan) {
  const fo_operands* operands = &job->operands;
  fo_log_product_plan* p = &plan->product;
  if (request->strategy || operands->wide || !isfinite(job->scale) ||
      operands->layout.reduced_count > 1 || operands->layout.reduced[0].size < 2 ||
      !find_factors(job, p))
    return false;
  const bool is_forward = job->kind == FO_LOG_PRODUCT;
  // The kernels want many rows. Only the left factor takes a scale.
  if (job->scale == 1 && p->columns.size > 2 * p->rows.size) {
    SWAP(fo_sum_dim, p->rows, p->columns);
    swap_operands(p, LEFT, RIGHT);
    if (!is_forward) swap_operands(p, TO_LEFT, TO_RIGHT);
  }
  plan->joins[0].grid.blocks = plan->joins[1].grid.blocks = 0;
  plan->workspace_bytes = 0;
  plan->early_launch = limits->early_launch;
  return (is_forward ? plan_forward(p, limits, request) : plan_backward(plan, limits, request)) &&
         p->grid.blocks <= INT32_MAX && p->grid.shared_bytes <= limits->shared_per_block;
}
