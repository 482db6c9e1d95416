// The job of ops/soft on the tokens whose logits are held, and the way of their values to and from
// it.
#include <math.h>

#include "core/linear_rules.h"
#include "ops/linear/soft/loop.h"

// fp16 has to hold the logits' gradient. These are its bounds, over the scale: for the sum of a
// token's probabilities, and for a quarter of the range of its gaps at a temperature of 1.
enum { LARGEST_MASS = 16, LARGEST_REVERSE_PULL = 64 };

static double gradient_bound(const fo_soft_options* options) {
  if (!options->has_teacher) return options->scale * LARGEST_MASS;
  const double rate = fabs(options->scale) / options->temperature;
  if (options->beta < 1) return rate;
  return rate * LARGEST_REVERSE_PULL *
         fmax(fmax(rate, fabs(options->teacher_scale) / options->temperature), 1);
}

bool fo_start_soft_losses(const fo_soft_loop* loop) {
  const fo_loop* student = &loop->student;
  for (int i = FO_LOSS_COLUMN; loop->call->is_masked && i < FO_SOFT_COLUMNS; ++i) {
    fo_matrix column = loop->columns[i];
    if (column.dtype == FO_I64) column.dtype = FO_F64;  // whose 0 has the same bits
    if (!fo_fill(student, column, 0)) return false;
  }
  return fo_fill(student, loop->carried, 0) &&
         (!student->forms || fo_choose_gain(student, NULL, gradient_bound(&loop->call->options)));
}

// A job's call, with room for the tensors that it points to.
typedef struct {
  const fo_loop* student;
  fo_chunk part;  // of the held tokens
  int viewed;
  fo_tensor views[FO_SOFT_COLUMNS + 8];
} viewer;

static const fo_tensor* view(viewer* v, const char* name, fo_matrix m, int ndim) {
  return fo_view_matrix(v->student, name, ndim > 0 ? fo_in_chunk(m, v->part) : m, ndim,
                        &v->views[v->viewed++]);
}

static void add_upstream(viewer* v, const fo_soft_loop* loop, const fo_matrix* columns,
                         fo_soft_call* call) {
  const fo_loop* student = &loop->student;
  const fo_token_call* tokens = &student->call->tokens;
  if (student->forms) {
    call->upstream = view(v, "gain", fo_columns_of(student->gain, FO_GAIN, 1), 0);
    call->divisor = view(v, "divisor", fo_columns_of(student->gain, FO_DIVISOR, 1), 0);
  } else {
    call->upstream = fo_is_reduced(tokens->options.form)
                         ? tokens->picked
                         : view(v, "upstream", columns[FO_UPSTREAM_COLUMN], 1);
    call->divisor = tokens->divisor;
  }
  call->scale_gradient = view(v, "scale_gradient", columns[FO_SCALE_GRADIENT_COLUMN], 1);
}

static void add_results(viewer* v, const fo_soft_loop* loop, const fo_matrix* columns,
                        fo_soft_call* call) {
  const fo_token_call* tokens = &loop->student.call->tokens;
  call->loss = fo_is_reduced(tokens->options.form) ? tokens->picked
                                                   : view(v, "loss", columns[FO_LOSS_COLUMN], 1);
  call->count = tokens->divisor;
  call->carried = (double*)loop->carried.data;
  for (int place = 0; place < FO_DETAILS; ++place)
    call->details[place] = view(v, "details", columns[FO_DETAIL_COLUMNS + place], 1);
}

// `targets` has a row for each of the part's tokens.
static bool run_part(const fo_soft_loop* loop, const fo_held_tokens* held, const fo_matrix* columns,
                     fo_chunk part, fo_matrix targets) {
  const fo_loop* student = &loop->student;
  viewer v;
  v.student = student, v.part = part, v.viewed = 0;
  fo_tensor target, stats;
  fo_soft_call call = {
      .options = loop->call->options,
      .dim = 1,
      .target = fo_view_matrix(student, "target", targets, 2, &target),
      .class_weight = student->call->tokens.class_weight,
      .stats = fo_view_matrix(student, "stats", fo_transposed(fo_in_chunk(loop->stats, part)), 2,
                              &stats),
      .measures = true,
      .end = held->end,
      .first = held->first_row,
      .slab_step = held->slab_step,
      .tile_sums = {fo_in_chunk(loop->tile_sums[0], part).data,
                    fo_in_chunk(loop->tile_sums[1], part).data},
      .tiles = (int)loop->tile_sums[0].columns / 2};
  call.logits = view(&v, "logits", held->logits, 2);
  call.scale = view(&v, "scale", columns[FO_SCALE_COLUMN], 1);
  call.token_weight = view(&v, "token_weight", columns[FO_TOKEN_WEIGHT_COLUMN], 1);
  if (loop->call->is_masked) call.token_mask = view(&v, "mask", columns[FO_FLAGS_COLUMN], 1);
  if (student->differentiates) call.gradient = view(&v, "gradient", held->gradient, 2);
  const fo_matrix of_targets =
      fo_rows_of(fo_matrix_of(loop->call->of_probabilities), held->first, held->count);
  call.target_gradient = view(&v, "target's gradient", of_targets, 2);
  if (student->forms || student->call->is_backward) add_upstream(&v, loop, columns, &call);
  if (!student->call->is_backward) add_results(&v, loop, columns, &call);
  return fo_soft_run(&call, student->host, student->error);
}

// A job takes evenly spaced rows, so it ends where those of the probabilities do.
static bool run_parts(const fo_soft_loop* loop, const fo_held_tokens* held,
                      const fo_matrix* columns) {
  const fo_nested_matrix* all = &loop->probabilities;
  fo_chunk part = {0, held->count};
  if (loop->has_teacher)
    return run_part(loop, held, columns, part, fo_in_chunk(held->teacher_logits, part));
  if (all->inner_dims == 0)
    return run_part(loop, held, columns, part, fo_rows_of(all->matrix, held->first, held->count));
  for (; part.start < held->count; part.start += part.count) {
    const int64_t token = held->first + part.start;
    fo_matrix rows = all->matrix;
    rows.data += fo_nested_row(all, token) - all->matrix.data;
    rows.row_step = all->inner[0].step;
    rows.rows = part.count =
        fo_min(held->count - part.start, all->inner[0].size - token % all->inner[0].size);
    if (!run_part(loop, held, columns, part, rows)) return false;
  }
  return true;
}

bool fo_take_soft_losses(const fo_soft_loop* loop, const fo_held_tokens* held) {
  const fo_loop* student = &loop->student;
  const bool has_rows = held->rows.owner != NULL;
  fo_matrix own[FO_SOFT_COLUMNS];
  fo_matrix columns[FO_SOFT_COLUMNS];
  for (int i = 0; i < FO_SOFT_COLUMNS; ++i) {
    const bool is_read = i < FO_LOSS_COLUMN;
    own[i] = has_rows ? loop->columns[i] : fo_rows_of(loop->columns[i], held->first, held->count);
    columns[i] = is_read && !has_rows ? own[i] : fo_rows_of(loop->staged[i], 0, held->count);
    if (is_read && has_rows && own[i].owner &&
        !fo_gather(student, &(fo_nested_matrix){.matrix = own[i]}, held->rows, columns[i])) {
      return false;
    }
  }
  if (!run_parts(loop, held, columns)) return false;
  for (int i = FO_LOSS_COLUMN; i < FO_SOFT_COLUMNS; ++i) {
    if (own[i].owner && !fo_scatter(student, columns[i], held->rows, own[i])) return false;
  }
  return true;
}
