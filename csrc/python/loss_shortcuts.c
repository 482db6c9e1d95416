// cross_entropy with no options but ignore_index and the reduction: see shortcuts.c.
#include "ops/tokens/tokens.h"
#include "python/binding.h"

enum { INPUT, TARGET, IGNORE_INDEX, FORM, COMMON_ARGUMENTS };

typedef struct {
  fo_token_call call;
  fo_tensor logits, target;
} plain_loss;

static bool has_tokens_shape(const plain_loss* loss) {
  const fo_tensor* logits = &loss->logits;
  bool same =
      logits->ndim > 1 && logits->ndim <= FO_FEW_DIMS && loss->target.ndim == logits->ndim - 1;
  for (int d = 0; same && d < loss->target.ndim; ++d)
    same = loss->target.shape[d] == logits->shape[d + (d > 0)];
  return same;
}

static fo_shortcut open_loss(PyObject* const* args, plain_loss* loss) {
  const fo_shortcut way = fo_view_for_shortcut(args[INPUT], &loss->logits);
  if (way == FO_DECLINED || !PyLong_CheckExact(args[IGNORE_INDEX]) ||
      !PyLong_CheckExact(args[FORM]) ||
      !fo_view_indices_for_shortcut(args[TARGET], &loss->target) || !has_tokens_shape(loss)) {
    return FO_DECLINED;
  }
  int overflows[2];
  const int64_t ignored = PyLong_AsLongLongAndOverflow(args[IGNORE_INDEX], &overflows[0]);
  const long form = PyLong_AsLongAndOverflow(args[FORM], &overflows[1]);
  // Autocast widens a 16-bit loss on the CPU too, which fo_view_for_shortcut does not ask.
  const bool may_be_cast = loss->logits.device.kind == FO_CPU && FO_IS_16_BITS(loss->logits.dtype);
  if (overflows[0] || overflows[1] || !fo_traits_of(form).is_loss || may_be_cast)
    return FO_DECLINED;
  loss->target.name = "target";
  loss->call = (fo_token_call){
      .options = {.form = form, .classes = loss->logits.shape[1], .ignore_index = ignored},
      .dim = 1,
      .scale_number = 1,
      .logits = &loss->logits,
      .index = &loss->target};
  return way;
}

// Shaped (fields, *tokens), less the parts that are not wanted.
static PyObject* new_tensor(const plain_loss* loss, int fields, bool per_token, fo_dtype dtype,
                            fo_tensor* view) {
  view->ndim = 0;
  if (fields > 0) view->shape[view->ndim++] = fields;
  for (int d = 0; per_token && d < loss->target.ndim; ++d)
    view->shape[view->ndim++] = loss->target.shape[d];
  view->dtype = dtype;
  view->device = loss->logits.device;
  return fo_new_torch_tensor(view);
}

static bool run_loss(const plain_loss* loss, PyObject* input,
                     bool (*pass)(const fo_token_call*, fo_host*, fo_error*)) {
  fo_py_host h;
  return fo_open_host(&h, fo_torch_workspace_allocator(), Py_None, input, loss->logits.device) &&
         fo_close_host(&h, pass(&loss->call, &h.host, &h.error));
}

// (input, target, ignore_index, form, keep_stats)
FO_FASTCALL(fo_py_try_cross_entropy) {
  (void)module;
  if (!fo_expect_arguments(count, COMMON_ARGUMENTS + 1)) return NULL;
  plain_loss loss;
  const fo_shortcut way = open_loss(args, &loss);
  if (way == FO_DECLINED) Py_RETURN_NONE;
  if (way == FO_NEEDS_GRADIENT) return fo_apply_loss_with_gradient(args);

  const fo_form_traits form = fo_traits_of(loss.call.options.form);
  const fo_dtype working = loss.logits.dtype == FO_F64 ? FO_F64 : FO_F32;
  const bool keeps_stats = args[COMMON_ARGUMENTS] == Py_True;
  fo_tensor views[3];
  PyObject* result = new_tensor(&loss, 0, !form.is_reduced, loss.logits.dtype, &views[0]);
  PyObject* stats =
      result && keeps_stats ? new_tensor(&loss, FO_STAT_EXTRA, true, working, &views[1]) : NULL;
  PyObject* divisor =
      stats && form.averages ? new_tensor(&loss, 0, false, working, &views[2]) : NULL;
  loss.call.picked = &views[0];
  loss.call.stats = stats ? &views[1] : NULL;
  loss.call.divisor = divisor ? &views[2] : NULL;
  PyObject* answer = NULL;
  if (result && !PyErr_Occurred() && run_loss(&loss, args[INPUT], fo_tokens_forward)) {
    answer =
        stats ? PyTuple_Pack(3, result, stats, divisor ? divisor : Py_None) : Py_NewRef(result);
  }
  Py_XDECREF(result);
  Py_XDECREF(stats);
  Py_XDECREF(divisor);
  return answer;
}

// (input, target, ignore_index, form, upstream, stats, divisor, gradient)
FO_FASTCALL(fo_py_try_cross_entropy_backward) {
  (void)module;
  if (!fo_expect_arguments(count, COMMON_ARGUMENTS + 4)) return NULL;
  PyObject* const* rest = args + COMMON_ARGUMENTS;
  plain_loss loss;
  fo_tensor views[4];
  if (open_loss(args, &loss) != FO_PLAIN || fo_view_for_shortcut(rest[0], &views[0]) != FO_PLAIN) {
    Py_RETURN_FALSE;
  }
  const bool has_divisor = rest[2] != Py_None;
  if (!fo_view(rest[1], "stats", &views[1]) ||
      (has_divisor && !fo_view(rest[2], "divisor", &views[2])) ||
      !fo_view(rest[3], "gradient", &views[3])) {
    return NULL;
  }
  loss.call.picked = &views[0];
  loss.call.stats = &views[1];
  loss.call.divisor = has_divisor ? &views[2] : NULL;
  loss.call.gradient = &views[3];
  return run_loss(&loss, args[INPUT], fo_tokens_backward) ? Py_NewRef(Py_True) : NULL;
}
