// The losses against soft targets for Python: see fusedops/_C.pyi.
#include "python/soft.h"

#include "python/tokens.h"

fo_soft_options fo_read_soft_options(reader* r, PyObject* soft) {
  fo_soft_options options = {.form = fo_as_form(r, FIELD(r, soft, form))};
  options.has_teacher = FIELD(r, soft, has_teacher) == Py_True;
  options.beta = as_number(r, FIELD(r, soft, beta));
  options.temperature = as_number(r, FIELD(r, soft, temperature));
  options.scale = as_number(r, FIELD(r, soft, scale_number));
  options.softcap = as_number(r, FIELD(r, soft, softcap));
  options.teacher_scale = as_number(r, FIELD(r, soft, teacher_scale));
  options.teacher_softcap = as_number(r, FIELD(r, soft, teacher_softcap));
  options.smoothing = as_number(r, FIELD(r, soft, smoothing));
  options.z_loss = as_number(r, FIELD(r, soft, z_loss));
  return options;
}

// (allocator, stream, logits, dim, soft), and `more` arguments to come.
static fo_soft_call start_call(reader* r, PyObject* const* args, Py_ssize_t count, int more) {
  start_reading(r, args, count, 5 + more);
  fo_soft_call call = {.logits = take_tensor(r, "input")};
  call.dim = take_integer(r);
  PyObject* soft = take(r);
  call.options = fo_read_soft_options(r, soft);
  call.target =
      as_tensor(r, FIELD(r, soft, target), call.options.has_teacher ? "teacher_logits" : "target");
  call.class_weight = as_optional(r, FIELD(r, soft, weight), "weight");
  call.class_mask = as_optional(r, FIELD(r, soft, class_mask), "mask");
  call.class_count = as_optional(r, FIELD(r, soft, class_count), "class_count");
  call.scale = as_optional(r, FIELD(r, soft, scale), "scale");
  call.token_weight = as_optional(r, FIELD(r, soft, token_weight), "token_weight");
  call.token_mask = as_optional(r, FIELD(r, soft, token_mask), "mask");
  return call;
}

static PyObject* run_call(const reader* r, const fo_soft_call* call) {
  fo_py_host h;
  return open_host(r, &h) ? finish(&h, fo_soft_run(call, &h.host, &h.error)) : NULL;
}

FO_FASTCALL(fo_py_soft_loss) {
  (void)module;
  reader r;
  fo_soft_call call = start_call(&r, args, count, 3);
  call.measures = true;
  call.loss = take_tensor(&r, "out");
  call.stats = take_optional(&r, "stats");
  call.count = take_optional(&r, "count");
  return run_call(&r, &call);
}

FO_FASTCALL(fo_py_soft_loss_backward) {
  (void)module;
  reader r;
  fo_soft_call call = start_call(&r, args, count, 6);
  call.upstream = take_tensor(&r, "upstream");
  call.stats = take_tensor(&r, "stats");
  call.divisor = take_optional(&r, "count");
  call.gradient = take_optional(&r, "gradient");
  call.target_gradient = take_optional(&r, "target's gradient");
  call.scale_gradient = take_optional(&r, "scale's gradient");
  return run_call(&r, &call);
}
