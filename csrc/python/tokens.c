// The passes over logits for Python: see fusedops/_C.pyi.
#include "python/tokens.h"

#include "ops/checks.h"

fo_token_form fo_as_form(reader* r, PyObject* value) {
  const int64_t form = as_integer(r, value);
  if (fo_traits_of(form).exists) return (fo_token_form)form;
  PyErr_Format(PyExc_ValueError, "form is %lld: expected one of the extension's forms",
               (long long)form);
  r->failed = true;
  return FO_EACH_LOSS;
}

static void read_tokens(reader* r, PyObject* tokens, fo_token_call* call) {
  fo_token_options* options = &call->options;
  options->form = fo_as_form(r, FIELD(r, tokens, form));
  options->ignore_index = as_integer(r, FIELD(r, tokens, ignore_index));
  options->softcap = as_number(r, FIELD(r, tokens, softcap));
  options->smoothing = as_number(r, FIELD(r, tokens, smoothing));
  options->z_loss = as_number(r, FIELD(r, tokens, z_loss));
  options->details = (int)as_integer(r, FIELD(r, tokens, details));
  options->has_ignored = FIELD(r, tokens, has_ignored) == Py_True;
  call->token_weight = as_optional(r, FIELD(r, tokens, token_weight), "token_weight");
  call->mask = as_optional(r, FIELD(r, tokens, mask), "mask");
  call->index =
      as_tensor(r, FIELD(r, tokens, indices), fo_is_loss(options->form) ? "target" : "index");
  call->scale = as_optional(r, FIELD(r, tokens, scale), "scale");
  call->scale_number = as_number(r, FIELD(r, tokens, scale_number));
}

static void read_vocabulary(reader* r, PyObject* vocabulary, fo_token_call* call) {
  call->options.first_class = as_integer(r, FIELD(r, vocabulary, first));
  call->options.classes = as_integer(r, FIELD(r, vocabulary, classes));
  call->class_weight = as_optional(r, FIELD(r, vocabulary, weight), "weight");
}

static void read_results(reader* r, PyObject* results, fo_token_call* call) {
  call->picked =
      as_optional(r, FIELD(r, results, picked), fo_is_loss(call->options.form) ? "out" : "out[0]");
  call->lse = as_optional(r, FIELD(r, results, lse), "out[1]");
  call->entropy = as_optional(r, FIELD(r, results, entropy), "out[2]");
  call->stats = as_optional(r, FIELD(r, results, stats), "stats");
  call->divisor = as_optional(r, FIELD(r, results, divisor), "divisor");
  if (call->options.details == 0) return;
  const fo_tensor** details = call->details;
  details[FO_ARGMAX_PLACE] = as_optional(r, FIELD(r, results, argmax), "argmax");
  details[FO_MEAN_LOGIT_PLACE] = as_optional(r, FIELD(r, results, mean_logit), "mean_logit");
  details[FO_LOG_SUM_SQ_PROBS_PLACE] =
      as_optional(r, FIELD(r, results, log_sum_sq_probs), "log_sum_sq_probs");
  details[FO_ENTROPY_PLACE] = as_optional(r, FIELD(r, results, entropy_detail), "entropy");
}

void fo_take_token_records(reader* r, fo_token_call* call) {
  read_tokens(r, take(r), call);
  read_vocabulary(r, take(r), call);
  read_results(r, take(r), call);
}

// (allocator, stream, logits, dim, tokens, vocabulary, results), and `more` arguments to come.
static fo_token_call start_pass(reader* r, PyObject* const* args, Py_ssize_t count, int more) {
  start_reading(r, args, count, 7 + more);
  fo_token_call call = {.logits = take_tensor(r, "input")};
  call.dim = take_integer(r);
  fo_take_token_records(r, &call);
  return call;
}

static PyObject* run_pass(const reader* r, const fo_token_call* call,
                          bool (*pass)(const fo_token_call*, fo_host*, fo_error*)) {
  fo_py_host h;
  return open_host(r, &h) ? finish(&h, pass(call, &h.host, &h.error)) : NULL;
}

FO_FASTCALL(fo_py_tokens_forward) {
  (void)module;
  reader r;
  const fo_token_call call = start_pass(&r, args, count, 0);
  return run_pass(&r, &call, fo_tokens_forward);
}

FO_FASTCALL(fo_py_tokens_partial) {
  (void)module;
  reader r;
  const fo_token_call call = start_pass(&r, args, count, 0);
  return run_pass(&r, &call, fo_tokens_partial);
}

FO_FASTCALL(fo_py_tokens_finish) {
  (void)module;
  reader r;
  const fo_token_call call = start_pass(&r, args, count, 0);
  return run_pass(&r, &call, fo_tokens_finish);
}

FO_FASTCALL(fo_py_tokens_backward) {
  (void)module;
  reader r;
  fo_token_call call = start_pass(&r, args, count, 2);
  call.gradient = take_optional(&r, "gradient");
  call.scale_gradient = take_optional(&r, "scale_gradient");
  return run_pass(&r, &call, fo_tokens_backward);
}

// (indices, classes, ignore_index or None, name)
FO_FASTCALL(fo_py_check_indices) {
  (void)module;
  if (!fo_expect_arguments(count, 4)) return NULL;
  const char* name = PyUnicode_AsUTF8AndSize(args[3], NULL);
  const bool ignores = args[2] != Py_None;
  fo_tensor indices;
  if (!name || !fo_view(args[0], name, &indices)) return NULL;
  const int64_t classes = PyLong_AsLongLong(args[1]);
  const int64_t ignored = ignores && !PyErr_Occurred() ? PyLong_AsLongLong(args[2]) : 0;
  if (PyErr_Occurred()) return NULL;
  const fo_tensor host = {.name = "this check", .device = {FO_CPU, 0}};
  fo_error error;
  if (fo_check_operand(&indices, &host, FO_INDICES, &error) &&
      fo_check_indices(&indices, classes, ignores ? &ignored : NULL, &error)) {
    Py_RETURN_NONE;
  }
  fo_raise(&error);
  return NULL;
}
