// The order of a call's steps against soft targets, and its loop over chunks off the fused head.
#include "ops/linear/soft/loop.h"

static bool make_logits(const fo_loop* model, fo_chunk chunk, fo_matrix* hidden) {
  return fo_stage_hidden(model, chunk, hidden) && fo_make_logits(model, *hidden);
}

static bool take_losses(const fo_soft_loop* loop, fo_chunk chunk) {
  const fo_loop* student = &loop->student;
  return fo_take_soft_losses(loop, &(fo_held_tokens){.first = chunk.start,
                                                     .count = chunk.count,
                                                     .rows = fo_in_chunk(student->rows, chunk),
                                                     .logits = student->logits,
                                                     .teacher_logits = loop->teacher.logits,
                                                     .gradient = student->gradient});
}

static bool run_chunk(const fo_soft_loop* loop, fo_chunk chunk) {
  const fo_loop* student = &loop->student;
  fo_matrix hidden;
  return fo_may_continue(student) &&
         (!loop->has_teacher || make_logits(&loop->teacher, chunk, &hidden)) &&
         make_logits(student, chunk, &hidden) && take_losses(loop, chunk) &&
         (!student->differentiates || fo_add_gradients(student, chunk, hidden));
}

static bool run_chunks(fo_soft_loop* loop) {
  const fo_loop* student = &loop->student;
  if (!fo_stage_head(student) || (loop->has_teacher && !fo_stage_head(&loop->teacher)) ||
      !fo_start_gradients(student))
    return false;
  fo_chunk chunk = {0, 0};
  if (student->taken == 0 && !take_losses(loop, chunk)) return false;  // for the mean or the sum
  for (; chunk.start < student->taken; chunk.start += chunk.count) {
    chunk.count = fo_chunk_end(&student->chunks, chunk.start) - chunk.start;
    if (!run_chunk(loop, chunk)) return false;
  }
  return fo_complete_head_gradients(student);
}

bool fo_soft_linear_workspace(const fo_soft_linear_call* call, fo_linear_needs* needs,
                              fo_host* host, fo_error* error) {
  static const fo_tensor no_memory;
  fo_soft_loop loop = {.call = call};
  *needs = (fo_linear_needs){.bytes = 0};
  if (!fo_open_soft_loop(&loop, &no_memory, host, error, &needs->bytes)) return false;
  needs->least_limit = loop.student.chunks.bytes_a_token;
  needs->is_fused = loop.student.is_fused;
  return true;
}

bool fo_soft_linear_run(const fo_soft_linear_call* call, const fo_tensor* workspace, fo_host* host,
                        fo_error* error) {
  fo_soft_loop loop = {.call = call};
  int64_t bytes = 0;
  return fo_open_soft_loop(&loop, workspace, host, error, &bytes) &&
         fo_check_bytes(workspace, bytes, call->student.input, error) &&
         fo_start_soft_losses(&loop) &&
         (loop.student.is_fused ? fo_run_soft_fused : run_chunks)(&loop);
}
