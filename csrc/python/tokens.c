// The passes over logits for Python: see fusedops/_C.pyi.
#include "ops/tokens/tokens.h"

#include "ops/checks.h"
#include "python/reader.h"

static int take_choice(reader* r, int last) {
  const int64_t choice = take_integer(r);
  if (choice >= 0 && choice <= last) return (int)choice;
  if (!r->failed) PyErr_Format(PyExc_ValueError, "a pass or form is not in 0 to %d", last);
  r->failed = true;
  return 0;
}

FO_FASTCALL(fo_py_tokens) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 23);
  fo_token_call call;
  fo_token_options* options = &call.options;
  const fo_tensor** operands = call.operands;
  operands[FO_LOGITS] = take_tensor(&r, "input");
  call.dim = take_integer(&r);
  operands[FO_INDEX] = take_tensor(&r, "index");
  operands[FO_CLASS_WEIGHT] = take_optional(&r, "weight");
  operands[FO_SCALE] = take_optional(&r, "scale");
  call.scale = take_number(&r);
  options->softcap = take_number(&r);
  options->form = take_choice(&r, FO_LOGPROBS_AND_ENTROPY);
  options->ignore_index = take_integer(&r);
  options->smoothing = take_number(&r);
  options->z_loss = take_number(&r);
  options->pass = take_choice(&r, FO_TOKENS_FUSED);
  options->first_class = take_integer(&r);
  options->classes = take_integer(&r);
  operands[FO_PICKED] = take_optional(&r, fo_is_loss(options->form) ? "out" : "out[0]");
  operands[FO_LSE] = take_optional(&r, "out[1]");
  operands[FO_ENTROPY] = take_optional(&r, "out[2]");
  operands[FO_STATS] = take_optional(&r, "stats");
  call.divisor = take_optional(&r, "divisor");
  operands[FO_GRADIENT] = take_optional(&r, "gradient");
  call.scale_gradient = take_optional(&r, "scale_gradient");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  if (fo_is_loss(options->form)) r.views[1].name = "target";
  return finish(&h, fo_run_token_call(&call, &h.host, &h.error));
}

// (indices, classes, ignore_index or None)
FO_FASTCALL(fo_py_check_indices) {
  (void)module;
  if (!fo_expect_arguments(count, 3)) return NULL;
  const bool ignores = args[2] != Py_None;
  fo_tensor indices;
  if (!fo_view(args[0], ignores ? "target" : "index", &indices)) return NULL;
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
