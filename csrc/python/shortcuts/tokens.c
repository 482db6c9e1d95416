// The shortcuts of cross_entropy and token_logprobs. fusedops/_spec/tokens.py has the rules that
// the arguments are held to here.
#include "python/shortcuts/tokens.h"

#include <math.h>

enum { DEFAULT_IGNORE_INDEX = -100 };

double fo_finite(fo_shortcut* s, PyObject* object) {
  const double number = fo_number(s, object);
  fo_take_if(s, isfinite(number));
  return number;
}

fo_token_form fo_read_reduction(fo_shortcut* s, PyObject* name) {
  if (!fo_take_if(s, PyUnicode_CheckExact(name))) return FO_EACH_LOSS;
  if (PyUnicode_CompareWithASCIIString(name, "mean") == 0) return FO_MEAN_LOSS;
  if (PyUnicode_CompareWithASCIIString(name, "sum") == 0) return FO_TOTAL_LOSS;
  fo_take_if(s, PyUnicode_CompareWithASCIIString(name, "none") == 0);
  return FO_EACH_LOSS;
}

fo_token_options fo_read_token_options(fo_shortcut* s, PyObject* const* given, bool is_loss) {
  fo_token_options options = {.ignore_index = is_loss ? DEFAULT_IGNORE_INDEX : 0};
  if (given[FO_GIVEN_IGNORE_INDEX] != Py_None) {
    options.ignore_index = fo_integer(s, given[FO_GIVEN_IGNORE_INDEX]);
    options.has_ignored = !is_loss;
  }
  if (given[FO_GIVEN_SOFTCAP] != Py_None) {
    options.softcap = fo_finite(s, given[FO_GIVEN_SOFTCAP]);
    fo_take_if(s, options.softcap > 0);
  }
  if (!is_loss) {
    options.form = fo_flag(s, given[FO_GIVEN_FORM]) ? FO_LOGPROBS_AND_ENTROPY : FO_LOGPROBS;
    return options;
  }
  options.form = fo_read_reduction(s, given[FO_GIVEN_FORM]);
  options.z_loss = fo_finite(s, given[FO_GIVEN_Z_LOSS]);
  options.smoothing = fo_number(s, given[FO_GIVEN_SMOOTHING]);
  fo_take_if(s, options.smoothing >= 0 && options.smoothing <= 1);
  return options;
}

const fo_tensor* fo_constant(fo_shortcut* s, PyObject* object, fo_dtype working) {
  const fo_tensor* view = fo_floats(s, object);
  if (view) fo_take_if(s, fo_working_dtype(view->dtype, working) == working);
  fo_take_if(s, !fo_is_tracked(s, view));
  return view;
}

static void read_scale(fo_shortcut* s, PyObject* object, fo_dtype working, int most_dims,
                       fo_token_call* call) {
  const bool is_number = fo_is_number(object);
  call->scale_number = is_number ? fo_finite(s, object) : 1;
  call->scale = is_number ? NULL : fo_constant(s, object, working);
  if (call->scale) fo_take_if(s, call->scale->dtype == working && call->scale->ndim <= most_dims);
}

static bool read_index(fo_shortcut* s, PyObject* object, fo_token_call* call) {
  const int64_t ignored = call->options.ignore_index;
  const fo_tensor* index = call->index = fo_operand(s, object);
  return fo_take_if(s, index && (index->dtype == FO_I64 ||
                                 (index->dtype == FO_I32 && ignored == (int32_t)ignored)));
}

fo_dtype fo_loss_dtype(fo_shortcut* s, PyObject* chosen, fo_dtype logits) {
  const bool is_cast = chosen == Py_None && FO_IS_16_BITS(logits) && fo_is_autocasting(s);
  return is_cast ? FO_F32 : fo_float_dtype(s, chosen, logits);
}

bool fo_prepare_tokens(fo_shortcut* s, PyObject* const* given, bool is_loss, fo_dtype logits,
                       const int64_t* shape, int ndim, bool keeps_stats, fo_token_call* call) {
  const int64_t classes = call->options.classes;
  call->options = fo_read_token_options(s, given, is_loss);
  call->options.classes = classes;
  const fo_form_traits form = fo_traits_of(call->options.form);
  const fo_dtype dtype =
      is_loss ? fo_loss_dtype(s, given[FO_GIVEN_DTYPE], logits) : fo_working_dtype(logits, FO_F32);
  const fo_dtype working = fo_working_dtype(logits, dtype);
  read_scale(s, given[FO_GIVEN_SCALE], working, is_loss ? 0 : ndim, call);
  if (is_loss) {
    call->class_weight = fo_constant(s, given[FO_GIVEN_WEIGHT], working);
    call->token_weight = fo_constant(s, given[FO_GIVEN_TOKEN_WEIGHT], working);
    call->mask = fo_operand(s, given[FO_GIVEN_MASK]);
  }
  if (!read_index(s, given[FO_GIVEN_INDEX], call) || !fo_take_if(s, ndim < FO_FEW_DIMS))
    return false;
  // The operator checks the index's shape too, but only after it has sized a result.
  const fo_tensor* index = call->index;
  if (!fo_take_if(s, (index->ndim == ndim || (index->ndim == ndim + 1 && !is_loss)) &&
                         memcmp(index->shape, shape, (size_t)ndim * sizeof *shape) == 0)) {
    return false;
  }
  call->picked = fo_new_array(s, dtype, index->shape, form.is_reduced ? 0 : index->ndim);
  if (!is_loss) call->lse = fo_new_array(s, dtype, shape, ndim);
  if (form.has_entropy) call->entropy = fo_new_array(s, dtype, shape, ndim);
  if (keeps_stats && !(call->logits && fo_remakes_stats(call, &s->host.host)))
    call->stats = fo_new_fields(s, working, fo_stats_fields(call), shape, ndim);
  if (keeps_stats && form.averages) call->divisor = fo_new_array(s, working, shape, 0);
  return fo_is_taken(s);
}

PyObject* fo_token_results(const fo_shortcut* s, const fo_token_call* call) {
  if (fo_is_loss(call->options.form)) return fo_object_of(s, call->picked);
  return FO_OBJECTS(s, call->picked, call->lse, call->entropy);
}

// In the order of Tokens.
enum { SCALE_NUMBER, SOFTCAP, FORM, IGNORE_INDEX, SMOOTHING, Z_LOSS, HAS_IGNORED, OPTIONS };

PyObject* fo_token_options_of(const fo_token_call* call) {
  const fo_token_options* options = &call->options;
  return Py_BuildValue("ddiLddO", call->scale_number, options->softcap, (int)options->form,
                       (long long)options->ignore_index, options->smoothing, options->z_loss,
                       options->has_ignored ? Py_True : Py_False);
}

bool fo_restore_tokens(fo_shortcut* s, PyObject* options, PyObject* const* saved,
                       PyObject* const* upstream, Py_ssize_t count, fo_token_call* call) {
  PyObject* each[OPTIONS];
  if (!fo_unpack(options, each, OPTIONS)) {
    s->standing = FO_FAILED;
    return false;
  }
  *call = (fo_token_call){.options = {.form = (fo_token_form)fo_integer(s, each[FORM]),
                                      .ignore_index = fo_integer(s, each[IGNORE_INDEX]),
                                      .softcap = fo_number(s, each[SOFTCAP]),
                                      .smoothing = fo_number(s, each[SMOOTHING]),
                                      .z_loss = fo_number(s, each[Z_LOSS]),
                                      .has_ignored = each[HAS_IGNORED] == Py_True},
                          .scale_number = fo_number(s, each[SCALE_NUMBER])};
  const fo_tensor** const arrays[FO_SAVED_TOKEN_ARRAYS] = {
      &call->index, &call->class_weight, &call->scale,  &call->token_weight,
      &call->mask,  &call->stats,        &call->divisor};
  for (int i = 0; i < FO_SAVED_TOKEN_ARRAYS; ++i) *arrays[i] = fo_operand(s, saved[i]);
  const fo_tensor** const pulled[] = {&call->picked, &call->lse, &call->entropy};
  for (Py_ssize_t i = 0; i < count && i < 3; ++i) *pulled[i] = fo_floats(s, upstream[i]);
  const fo_tensor* index = call->index;
  if (!fo_take_if(s, index && (call->picked || call->lse || call->entropy))) return false;
  // Many indices a token are sorted first.
  return fo_take_if(s, !call->stats || index->ndim < call->stats->ndim ||
                           index->shape[index->ndim - 1] <= FO_MOST_UNSORTED_PICKS);
}

// PyTorch's loss has the classes on dim 1.
static int class_dim(const fo_tensor* logits, bool is_loss) {
  return is_loss && logits->ndim > 1 ? 1 : logits->ndim - 1;
}

static void add_logits(const fo_tensor* logits, fo_token_call* call) {
  call->logits = logits;
  call->dim = class_dim(logits, fo_is_loss(call->options.form));
  call->options.classes = logits->shape[call->dim];
}

static PyObject* forward(fo_shortcut* s, PyObject* const* given, bool is_loss) {
  const fo_tensor* logits = s->views;
  if (!fo_take_if(s, logits->ndim > 0)) return NULL;
  int64_t shape[FO_MAX_DIMS];
  for (int d = 0; d < logits->ndim - 1; ++d)
    shape[d] = logits->shape[d + (d >= class_dim(logits, is_loss))];
  const bool is_tracked = fo_is_tracked(s, logits);
  fo_token_call call = {.options.form = is_loss ? FO_EACH_LOSS : FO_LOGPROBS};
  add_logits(logits, &call);
  if (!fo_prepare_tokens(s, given, is_loss, logits->dtype, shape, logits->ndim - 1, is_tracked,
                         &call)) {
    return NULL;
  }
  if (!FO_RUN(s, fo_tokens_forward, &call)) return NULL;
  if (!is_tracked) return fo_token_results(s, &call);
  const fo_node node = {FO_OBJECTS(s, logits), fo_token_results(s, &call),
                        FO_OBJECTS(s, FO_SAVED_TOKENS(&call), logits), fo_token_options_of(&call),
                        false};
  return fo_record(fo_hooks.apply_tokens, node);
}

static PyObject* try_forward(PyObject* const* args, Py_ssize_t count, bool is_loss) {
  if (!fo_expect_arguments(count, 1 + (is_loss ? FO_LOSS_ARGUMENTS : FO_LOGPROBS_ARGUMENTS)))
    return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, args[0], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? forward(&s, args + 1, is_loss) : NULL);
}

FO_FASTCALL(fo_py_try_cross_entropy) {
  (void)module;
  PyObject* answer = try_forward(args, count, true);
  if (answer != Py_None) return answer;
  Py_DECREF(answer);
  return fo_try_probabilities(args[0], args + 1);
}

FO_FASTCALL(fo_py_try_token_logprobs) {
  (void)module;
  return try_forward(args, count, false);
}

static PyObject* backward(fo_shortcut* s, fo_token_call* call) {
  const fo_tensor* logits = s->views;
  if (!fo_take_if(s, logits->ndim > 0)) return NULL;
  add_logits(logits, call);
  call->gradient = fo_new_like(s, logits->dtype, logits);
  return FO_RUN(s, (call->stats ? fo_tokens_backward : fo_tokens_fused), call)
             ? FO_OBJECTS(s, call->gradient)
             : NULL;
}

// (options, saved, *upstream)
FO_FASTCALL(fo_py_try_tokens_backward) {
  (void)module;
  PyObject* saved[FO_SAVED_TOKEN_ARRAYS + 1];
  if (!fo_expect_arguments(count, count > 3 ? 5 : 3) ||
      !fo_unpack(args[1], saved, FO_SAVED_TOKEN_ARRAYS + 1)) {
    return NULL;
  }
  fo_shortcut s;
  fo_token_call call;
  const bool is_open = fo_open_backward(&s, saved[FO_SAVED_TOKEN_ARRAYS], FO_USUAL_ARRAYS) &&
                       fo_restore_tokens(&s, args[0], saved, args + 2, count - 2, &call);
  return fo_close_shortcut(&s, is_open ? backward(&s, &call) : NULL);
}
