// The shortcuts of divergence, and of cross_entropy against probabilities.
#include "python/shortcuts/tokens.h"

// After Python.h.
#include "ops/soft/soft.h"

// Each is a field of Soft, in fusedops/_spec/soft.py.
enum { FORM, HAS_TEACHER, SCALE, SOFTCAP, SMOOTHING, Z_LOSS, BETA, TEMPERATURE, OPTIONS };
enum { LOGITS, TARGET, WEIGHT, TOKEN_MASK, STATS, DIVISOR, SAVED };

static int class_dim(const fo_soft_call* call) {
  return call->options.has_teacher || call->logits->ndim == 1 ? call->logits->ndim - 1 : 1;
}

// Returns the arithmetic's dtype, if the loss has this one.
static fo_dtype working_dtype(const fo_soft_call* call, fo_dtype loss) {
  return fo_working_dtype(fo_working_dtype(call->logits->dtype, call->target->dtype), loss);
}

static bool read_target(fo_shortcut* s, PyObject* object, fo_soft_call* call) {
  const fo_tensor* logits = call->logits = s->views;
  call->target = fo_floats(s, object);
  if (!fo_take_if(s, call->target && logits->ndim > 0 && logits->ndim <= FO_FEW_DIMS)) return false;
  call->dim = class_dim(call);
  return fo_take_if(s, logits->shape[call->dim] > 0 && !fo_is_tracked(s, call->target));
}

static PyObject* forward(fo_shortcut* s, fo_soft_call* call, fo_dtype dtype) {
  const fo_soft_options* o = &call->options;
  const fo_form_traits form = fo_traits_of(o->form);
  const int ndim = call->logits->ndim - 1;
  int64_t shape[FO_MAX_DIMS];
  for (int d = 0; d < ndim; ++d) shape[d] = call->logits->shape[d + (d >= call->dim)];
  const bool is_tracked = fo_is_tracked(s, call->logits);
  const int fields = o->has_teacher ? FO_STATS_OF_TEACHER : FO_STATS_OF_PROBABILITIES;
  call->measures = true;
  call->loss = fo_new_array(s, dtype, shape, form.is_reduced ? 0 : ndim);
  if (is_tracked) call->stats = fo_new_fields(s, working_dtype(call, dtype), fields, shape, ndim);
  if (is_tracked && form.averages)
    call->count = fo_new_array(s, working_dtype(call, dtype), shape, 0);
  if (!FO_RUN(s, fo_soft_run, call)) return NULL;
  if (!is_tracked) return fo_object_of(s, call->loss);
  const fo_node node = {
      FO_OBJECTS(s, call->logits), fo_object_of(s, call->loss),
      FO_OBJECTS(s, call->logits, call->target, call->class_weight, call->token_mask, call->stats,
                 call->count),
      Py_BuildValue("iOdddddd", (int)o->form, o->has_teacher ? Py_True : Py_False, o->scale,
                    o->softcap, o->smoothing, o->z_loss, o->beta, o->temperature),
      false};
  return fo_record(fo_hooks.apply_soft_loss, node);
}

static PyObject* against_probabilities(fo_shortcut* s, PyObject* const* given) {
  const fo_token_options options = fo_read_token_options(s, given, true);
  const double scale = given[FO_GIVEN_SCALE] == Py_None ? 1 : fo_finite(s, given[FO_GIVEN_SCALE]);
  fo_soft_call call = {.options = {.form = options.form,
                                   .temperature = 1,
                                   .scale = scale,
                                   .softcap = options.softcap,
                                   .teacher_scale = 1,
                                   .smoothing = options.smoothing,
                                   .z_loss = options.z_loss}};
  fo_take_if(s, options.ignore_index < 0 && given[FO_GIVEN_TOKEN_WEIGHT] == Py_None &&
                    given[FO_GIVEN_MASK] == Py_None);
  if (!read_target(s, given[FO_GIVEN_INDEX], &call)) return NULL;
  const fo_dtype dtype = fo_loss_dtype(s, given[FO_GIVEN_DTYPE], call.logits->dtype);
  call.class_weight =
      fo_constant(s, given[FO_GIVEN_WEIGHT], fo_working_dtype(call.logits->dtype, dtype));
  return forward(s, &call, dtype);
}

PyObject* fo_try_probabilities(PyObject* logits, PyObject* const* given) {
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, logits, FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? against_probabilities(&s, given) : NULL);
}

static PyObject* against_teacher(fo_shortcut* s, PyObject* const* given) {
  enum { TEACHER, GIVEN_BETA, GIVEN_TEMPERATURE, MASK, REDUCTION, DTYPE };
  fo_soft_call call = {.options = {.has_teacher = true, .scale = 1, .teacher_scale = 1}};
  call.options.form = fo_read_reduction(s, given[REDUCTION]);
  call.options.beta = fo_number(s, given[GIVEN_BETA]);
  call.options.temperature = fo_finite(s, given[GIVEN_TEMPERATURE]);
  if (!read_target(s, given[TEACHER], &call)) return NULL;
  const fo_tensor* mask = call.token_mask = fo_operand(s, given[MASK]);
  fo_take_if(s, !mask || (mask->dtype == FO_BOOL && mask->ndim == call.dim));
  return forward(s, &call, fo_float_dtype(s, given[DTYPE], working_dtype(&call, FO_F32)));
}

// (logits, teacher_logits, beta, temperature, mask, reduction, dtype)
FO_FASTCALL(fo_py_try_divergence) {
  (void)module;
  if (!fo_expect_arguments(count, 7)) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, args[0], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? against_teacher(&s, args + 1) : NULL);
}

static PyObject* backward(fo_shortcut* s, PyObject* const* options, PyObject* const* saved,
                          PyObject* upstream) {
  fo_soft_call call = {.options = {.form = (fo_token_form)fo_integer(s, options[FORM]),
                                   .has_teacher = options[HAS_TEACHER] == Py_True,
                                   .beta = fo_number(s, options[BETA]),
                                   .temperature = fo_number(s, options[TEMPERATURE]),
                                   .scale = fo_number(s, options[SCALE]),
                                   .softcap = fo_number(s, options[SOFTCAP]),
                                   .teacher_scale = 1,
                                   .smoothing = fo_number(s, options[SMOOTHING]),
                                   .z_loss = fo_number(s, options[Z_LOSS])}};
  if (!read_target(s, saved[TARGET], &call)) return NULL;
  call.class_weight = fo_floats(s, saved[WEIGHT]);
  call.token_mask = fo_operand(s, saved[TOKEN_MASK]);
  call.stats = fo_floats(s, saved[STATS]);
  call.divisor = fo_floats(s, saved[DIVISOR]);
  call.upstream = fo_floats(s, upstream);
  call.gradient = fo_new_like(s, call.logits->dtype, call.logits);
  return FO_RUN(s, fo_soft_run, &call) ? FO_OBJECTS(s, call.gradient) : NULL;
}

// (options, saved, upstream)
FO_FASTCALL(fo_py_try_soft_loss_backward) {
  (void)module;
  PyObject* options[OPTIONS];
  PyObject* saved[SAVED];
  if (!fo_expect_arguments(count, 3) || !fo_unpack(args[0], options, OPTIONS) ||
      !fo_unpack(args[1], saved, SAVED)) {
    return NULL;
  }
  fo_shortcut s;
  const bool is_open = fo_open_backward(&s, saved[LOGITS], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? backward(&s, options, saved, args[2]) : NULL);
}
