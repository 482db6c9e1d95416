// Soft targets on the fused head. Its first product stores each model's logits in fp32, for a few
// bands at a time. The loss turns these into their gradient, in E's place, and the other two
// products follow once for each chunk. Only the device knows how many tokens a mask leaves.
#include <stddef.h>

#include "ops/linear/soft/loop.h"

// Each row's token, or -1.
static fo_matrix tokens_of_rows(const fo_loop* student) {
  const fo_head_job* job = &student->fused.job;
  return (fo_matrix){student->workspace,
                     (char*)job->rows + offsetof(fo_head_row, token),
                     FO_I32,
                     job->states.rows,
                     1,
                     sizeof *job->rows,
                     sizeof job->rows->token};
}

// Of E: a row for each slab, with those rows' entries side by side.
static fo_matrix in_every_slab(const fo_head_job* job, int64_t first_row, int64_t rows) {
  fo_matrix slabs =
      fo_rows_of(job->exponentials, first_row, job->exponentials.rows / job->states.rows);
  slabs.columns *= rows;
  slabs.row_step *= job->states.rows;
  return slabs;
}

// The products read the last slab past the last class, and the bias's gradient takes each row once.
static bool start_gradients(const fo_soft_loop* loop) {
  const fo_loop* student = &loop->student;
  const fo_head_job* job = &student->fused.job;
  const fo_matrix last_slab =
      fo_rows_of(job->exponentials, job->exponentials.rows - job->states.rows, job->states.rows);
  const fo_matrix factors = fo_columns_of(job->states, job->hidden, FO_FACTOR_COLUMNS);
  return (job->classes % FO_STEP == 0 || fo_fill(student, last_slab, 0)) &&
         (!job->bias_sum ||
          (fo_fill(student, factors, 0) && fo_fill(student, fo_columns_of(factors, 0, 1), 1))) &&
         (!loop->call->is_masked || fo_fill(student, student->input_sum, 0));
}

static bool make_logits(const fo_soft_loop* loop, const fo_loop* model, const fo_head* chunk,
                        fo_chunk rows, fo_matrix states) {
  fo_head head = fo_head_of(model);
  head.job.status = chunk->job.status;
  head.job.first_band = (int)(rows.start / FO_BAND);
  head.job.states = states;
  head.job.stored_logits = fo_for_chunk(model->logits, rows);
  head.job.stored_sums = loop->tile_sums[model == &loop->teacher];
  head.job.rate = (float)(1 / loop->call->options.temperature);
  return fo_run_head_product(model, model->backend->head->make_logits, &head, states);
}

static bool make_teacher_logits(const fo_soft_loop* loop, const fo_head* head, fo_chunk rows) {
  const fo_loop* teacher = &loop->teacher;
  const fo_matrix states = fo_for_chunk(teacher->fused.job.states, rows);
  return fo_gather(teacher, &teacher->input, fo_in_chunk(tokens_of_rows(&loop->student), rows),
                   states) &&
         make_logits(loop, teacher, head, rows, states);
}

// `span` is the chunk's, if no token is masked out.
static bool take_losses(const fo_soft_loop* loop, const fo_head_job* job, fo_span span,
                        fo_chunk rows) {
  fo_held_tokens held = {.first = span.first + rows.start,
                         .count = fo_min(rows.count, span.rows - rows.start),
                         .logits = loop->student.logits,
                         .teacher_logits = loop->teacher.logits,
                         .gradient = fo_in_chunk(job->exponentials, rows),
                         .slab_step = job->states.rows * job->exponentials.row_step};
  held.gradient.columns = job->classes;
  if (loop->call->is_masked) {
    held.count = rows.count;
    held.rows = fo_in_chunk(tokens_of_rows(&loop->student), rows);
    held.end = &job->status->read_rows;
    held.first_row = rows.start;
  }
  return fo_take_soft_losses(loop, &held);
}

static bool add_gradients(const fo_soft_loop* loop, const fo_head* head, fo_span span) {
  const fo_loop* student = &loop->student;
  const int64_t spare_rows = loop->call->is_masked ? 0 : -span.rows & (FO_STEP - 1);
  return fo_fill(student, in_every_slab(&head->job, span.rows, spare_rows), 0) &&
         fo_add_fused_gradients(
             student, head, student->call->of_input ? student->backend->head->deliver_pulls : NULL);
}

static bool run_chunk(const fo_soft_loop* loop, const fo_head* head) {
  const fo_loop* student = &loop->student;
  const fo_head_job* job = &head->job;
  const fo_span span = fo_chunk_span(student->tokens, job->most_bands, job->index);
  const int64_t end = loop->call->is_masked ? job->states.rows : (int64_t)span.bands * FO_BAND;
  if (!fo_run_head_step(student, student->backend->head->name_rows, head) ||
      !fo_gather(student, &student->input, tokens_of_rows(student), job->states)) {
    return false;
  }
  for (fo_chunk rows = {0, 0}; rows.start < end; rows.start += rows.count) {
    rows.count = fo_min(student->logits.rows, end - rows.start);
    if ((loop->has_teacher && !make_teacher_logits(loop, head, rows)) ||
        !make_logits(loop, student, head, rows, fo_in_chunk(job->states, rows)) ||
        !take_losses(loop, job, span, rows)) {
      return false;
    }
  }
  return !student->differentiates || add_gradients(loop, head, span);
}

bool fo_run_soft_fused(fo_soft_loop* loop) {
  const fo_loop* student = &loop->student;
  fo_head head = fo_head_of(student);
  head.job.end_token = (int)student->tokens;
  head.job.is_last_range = true;
  if (!fo_stage_fused_head(student) ||
      (loop->has_teacher && !fo_stage_fused_head(&loop->teacher)) ||
      (student->differentiates && !start_gradients(loop)) ||
      !fo_run_head_step(student, student->backend->head->list_tokens, &head)) {
    return false;
  }
  for (; head.job.index < head.plan.chunks; ++head.job.index) {
    if (!fo_may_continue(student) || !run_chunk(loop, &head)) return false;
  }
  return fo_complete_fused_gradients(student);
}
