// From a call against soft targets to a loop for each model, in one workspace.
#include "ops/checks.h"
#include "ops/linear/arena.h"
#include "ops/linear/soft/loop.h"

static bool open_student(fo_soft_loop* loop) {
  const fo_soft_linear_call* call = loop->call;
  fo_linear_call* own = &loop->student_call;
  *own = call->student;
  // The loss has these, so the head need keep nothing for them.
  own->tokens.options.details = 0;
  own->tokens.options.smoothing = 0;
  own->is_wide |=
      loop->has_teacher ? call->teacher_dtype == FO_F64 : call->probabilities->dtype == FO_F64;
  loop->student.call = own;
  return fo_require(own->ranks == 0 && !own->kept && !(call->is_masked && !loop->has_teacher) &&
                        (call->is_masked || !own->rows),
                    "a call against soft targets", loop->student.error) &&
         fo_check_linear_call(&loop->student) &&
         fo_check_soft_options(&call->options, loop->student.stats_dtype == FO_F64,
                               loop->student.error);
}

// Its shape is the tokens', and then `last`.
static bool check_beside_input(const fo_loop* student, const fo_tensor* tensor, int64_t last) {
  const fo_tensor* input = student->call->input;
  int64_t shape[FO_MAX_DIMS];
  memcpy(shape, input->shape, sizeof shape);
  shape[student->token_dims] = last;
  return fo_check_operand(tensor, input, FO_FLOATS, student->error) &&
         fo_check_shape(tensor, shape, input->ndim, student->error);
}

static bool open_teacher(fo_soft_loop* loop) {
  const fo_soft_linear_call* call = loop->call;
  const fo_linear_call* student = &loop->student_call;
  fo_loop* teacher = &loop->teacher;
  // As in backward, the head makes logits and sums nothing.
  loop->teacher_call = (fo_linear_call){.is_backward = true,
                                        .input = call->teacher_input,
                                        .weight = call->teacher_weight,
                                        .bias = call->teacher_bias,
                                        .rows = student->rows,
                                        .dtype = call->teacher_dtype,
                                        .tf32 = student->tf32,
                                        .unrounded = true,
                                        .takes_any_weight = student->takes_any_weight,
                                        .limit = student->limit,
                                        .callbacks = student->callbacks};
  teacher->call = &loop->teacher_call;
  teacher->taken = loop->student.taken;
  teacher->stats_dtype = loop->student.stats_dtype;
  return fo_check_head(teacher) &&
         check_beside_input(&loop->student, call->teacher_input, teacher->hidden) &&
         fo_require(teacher->classes == loop->student.classes, "the student's classes",
                    teacher->error);
}

static bool open_probabilities(fo_soft_loop* loop) {
  const fo_soft_linear_call* call = loop->call;
  const fo_loop* student = &loop->student;
  if (!check_beside_input(student, call->probabilities, student->classes)) return false;
  loop->probabilities = fo_nested(call->probabilities, 0, student->token_dims);
  return fo_require(!call->of_probabilities || call->student.is_backward, "a backward",
                    student->error) &&
         fo_check_contiguous(call->of_probabilities, call->probabilities, student->error);
}

static bool find_columns(fo_soft_loop* loop) {
  const fo_linear_call* call = &loop->call->student;
  const fo_token_call* tokens = &call->tokens;
  const fo_tensor* each = fo_is_reduced(tokens->options.form) ? NULL : tokens->picked;
  const fo_tensor* tensors[FO_SOFT_COLUMNS] = {
      [FO_FLAGS_COLUMN] = tokens->index,
      [FO_UPSTREAM_COLUMN] = call->is_backward ? each : NULL,
      [FO_SCALE_COLUMN] = tokens->scale,
      [FO_TOKEN_WEIGHT_COLUMN] = tokens->token_weight,
      [FO_LOSS_COLUMN] = call->is_backward ? NULL : each,
      [FO_SCALE_GRADIENT_COLUMN] = call->of_scale};
  memcpy(&tensors[FO_DETAIL_COLUMNS], tokens->details, sizeof tokens->details);
  const fo_loop* student = &loop->student;
  for (int i = 0; i < FO_SOFT_COLUMNS; ++i) {
    if (!tensors[i]) continue;
    if (!fo_check_shape(tensors[i], call->input->shape, student->token_dims, student->error))
      return false;
    const fo_nested_matrix flat = fo_nested(tensors[i], 0, student->token_dims);
    if (!fo_require(flat.inner_dims == 0, "evenly spaced values for the tokens", student->error))
      return false;
    loop->columns[i] = flat.matrix;
  }
  return true;
}

static bool choose_route(fo_soft_loop* loop) {
  fo_loop* student = &loop->student;
  fo_loop* teacher = &loop->teacher;
  if (!fo_has_fused_operands(student) ||
      (loop->has_teacher && !(fo_has_fused_operands(teacher) && teacher->hidden > 0)))
    return true;
  fo_head_demand demand = fo_demand_of(student);
  if (!fo_count_workers(student, &demand.workers)) return false;
  if (demand.workers > 0)
    loop->stored_bands =
        fo_plan_soft_head(&demand, teacher->hidden, &student->fused.plan, &teacher->fused.plan);
  student->is_fused = teacher->is_fused = loop->stored_bands > 0;
  if (student->is_fused) loop->student_call.rows = loop->teacher_call.rows = NULL;
  return true;
}

static void plan_chunks(fo_soft_loop* loop) {
  fo_chunk_job job = fo_chunk_job_of(&loop->student);
  if (loop->has_teacher) {
    const fo_chunk_job teacher = fo_chunk_job_of(&loop->teacher);
    job.teacher_bytes = fo_plan_chunks(&teacher).bytes_a_token;
  }
  loop->student.chunks = loop->teacher.chunks = fo_plan_chunks(&job);
}

static void lay_out_model(fo_arena* a, fo_loop* model, int stored_bands) {
  fo_lay_out_products(a, model);
  if (model->is_fused)
    model->logits = fo_reserve_padded(a, (int64_t)stored_bands * FO_BAND, model->classes, FO_F32);
}

static bool logits_are_scores(const fo_soft_loop* loop) {
  const fo_soft_options* o = &loop->call->options;
  return o->scale == 1 && o->teacher_scale == 1 && o->softcap == 0 && o->teacher_softcap == 0 &&
         !loop->columns[FO_SCALE_COLUMN].owner;
}

static int64_t lay_out(fo_soft_loop* loop) {
  fo_loop* student = &loop->student;
  fo_arena a = {student->workspace, 0};
  if (!student->is_fused) plan_chunks(loop);
  lay_out_model(&a, student, loop->stored_bands);
  loop->teacher.product_scratch = student->product_scratch;
  if (loop->has_teacher) lay_out_model(&a, &loop->teacher, loop->stored_bands);

  const int64_t held = student->logits.rows;
  const fo_dtype dtype = student->stats_dtype;
  for (int i = 0; i < FO_SOFT_COLUMNS; ++i) {
    const fo_dtype own = i == FO_SCALE_GRADIENT_COLUMN ? dtype : loop->columns[i].dtype;
    if (loop->columns[i].owner) loop->staged[i] = fo_reserve(&a, held, 1, own);
  }
  loop->stats = fo_reserve_fields(
      &a, held, loop->has_teacher ? FO_STATS_OF_TEACHER : FO_STATS_OF_PROBABILITIES, dtype);
  for (int m = 0; m <= loop->has_teacher && student->is_fused && logits_are_scores(loop); ++m)
    loop->tile_sums[m] =
        fo_reserve(&a, held, 2 * fo_ceil_div(student->classes, FO_LOGITS_WIDTH), FO_F32);
  loop->carried = fo_reserve(&a, 1, 2, FO_F64);
  student->gain = fo_reserve(&a, 1, FO_GAIN_NUMBERS, dtype);
  student->index = loop->columns[FO_FLAGS_COLUMN];
  student->scale = loop->columns[FO_SCALE_COLUMN];
  student->token_weight = loop->columns[FO_TOKEN_WEIGHT_COLUMN];
  return a.used;
}

bool fo_open_soft_loop(fo_soft_loop* loop, const fo_tensor* workspace, fo_host* host,
                       fo_error* error, int64_t* bytes) {
  const fo_soft_linear_call* call = loop->call;
  const fo_backend* backend = fo_find_backend(host, call->student.input->device, error);
  loop->student = loop->teacher =
      (fo_loop){.workspace = workspace, .backend = backend, .host = host, .error = error};
  loop->has_teacher = call->options.has_teacher;
  const bool has_targets =
      loop->has_teacher ? call->teacher_input && call->teacher_weight : call->probabilities != NULL;
  if (!backend || !fo_require(has_targets, "a teacher or probabilities", error) ||
      !open_student(loop) || !(loop->has_teacher ? open_teacher : open_probabilities)(loop) ||
      !find_columns(loop) || !choose_route(loop)) {
    return false;
  }
  *bytes = lay_out(loop);
  return fo_check_limit(&loop->student);
}
