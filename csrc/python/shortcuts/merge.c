// merge_attention's shortcuts, for parts with one dtype of outputs and one of LSEs.
#include "ops/merge/merge_attention.h"
#include "python/shortcuts/node.h"

enum { OUTPUTS, LSES, DIM, BASE, ARGUMENTS };
enum { STACKED_DIM, BASE_NUMBER, OF_OUTPUTS, OF_LSES, OPTIONS };
enum { LISTED = -1 };

static bool is_list(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

// The outputs and then the LSEs, as one tuple. Empty if they don't pair up.
static PyObject* joined(PyObject* outputs, PyObject* lses) {
  if (!is_list(outputs)) return is_list(lses) ? PyTuple_New(0) : PyTuple_Pack(2, outputs, lses);
  if (!is_list(lses)) return PyTuple_New(0);
  PyObject* first = PySequence_Tuple(outputs);
  PyObject* second = first ? PySequence_Tuple(lses) : NULL;
  PyObject* both = NULL;
  if (second) {
    const bool pair_up = PyTuple_Size(first) == PyTuple_Size(second);
    both = pair_up ? PySequence_Concat(first, second) : PyTuple_New(0);
  }
  Py_XDECREF(first);
  Py_XDECREF(second);
  return both;
}

static PyObject* first_of(PyObject* parts) {
  return PyTuple_Size(parts) > 0 ? PyTuple_GetItem(parts, 0) : Py_None;
}

// The first is the shortcut's own, and the others' views follow it.
static fo_attention_states view_parts(fo_shortcut* s, PyObject* parts, int64_t dim) {
  const Py_ssize_t half = PyTuple_Size(parts) / 2;
  fo_take_if(s, half > 0 && half <= INT_MAX && dim >= LISTED && dim < s->views->ndim - 1);
  for (Py_ssize_t i = 1; i < 2 * half && fo_is_taken(s); ++i) {
    const fo_tensor* part = fo_floats(s, PyTuple_GetItem(parts, i));
    fo_take_if(s, part && part->dtype == s->views[i < half ? 0 : half].dtype);
  }
  return (fo_attention_states){s->views, s->views + half, (int)half, (int)dim};
}

static bool is_any_tracked(const fo_shortcut* s, const fo_tensor* views, int count) {
  for (int i = 0; i < count; ++i) {
    if (fo_is_tracked(s, &views[i])) return true;
  }
  return false;
}

static PyObject* forward(fo_shortcut* s, PyObject* const* args, PyObject* all) {
  const bool is_stacked = !is_list(args[OUTPUTS]);
  const int64_t dim = fo_integer(s, args[DIM]);
  const double base = fo_number(s, args[BASE]);
  fo_take_if(s, is_stacked ? dim >= 0 : dim == 0);
  const fo_attention_states parts = view_parts(s, all, is_stacked ? dim : LISTED);
  if (!fo_is_taken(s)) return NULL;
  const fo_tensor* model = parts.values;
  int64_t shape[FO_MAX_DIMS];
  int ndim = 0;
  for (int d = 0; d < model->ndim; ++d) {
    if (d != parts.dim) shape[ndim++] = model->shape[d];
  }
  fo_attention_states merged = {.count = 1, .dim = LISTED};
  merged.values = fo_new_array(s, fo_after_autocast(s, model->dtype), shape, ndim);
  merged.lses = fo_new_array(s, fo_working_dtype(model->dtype, FO_F32), shape, ndim - 1);
  if (!FO_RUN(s, fo_merge_attention, &parts, base, &merged)) return NULL;
  const bool of_outputs = is_any_tracked(s, parts.values, parts.count);
  const bool of_lses = is_any_tracked(s, parts.lses, parts.count);
  PyObject* results = FO_OBJECTS(s, merged.values, merged.lses);
  if (!of_outputs && !of_lses) return results;
  PyObject* options = Py_BuildValue("idOO", parts.dim, base, of_outputs ? Py_True : Py_False,
                                    of_lses ? Py_True : Py_False);
  const fo_node node = {Py_NewRef(all), results, Py_NewRef(all), options, true};
  return fo_record(fo_hooks.apply_merge_attention, node);
}

// (outputs, lses, dim, base)
FO_FASTCALL(fo_py_try_merge_attention) {
  (void)module;
  PyObject* all = fo_expect_arguments(count, ARGUMENTS) ? joined(args[OUTPUTS], args[LSES]) : NULL;
  if (!all) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, first_of(all), PyTuple_Size(all) + 2);
  PyObject* answer = fo_close_shortcut(&s, is_open ? forward(&s, args, all) : NULL);
  Py_DECREF(all);
  return answer;
}

// One after another among the views.
static const fo_tensor* new_gradients(fo_shortcut* s, const fo_tensor* parts, int count) {
  const fo_tensor* first = &s->views[s->count];
  for (int i = 0; i < count; ++i) fo_new_like(s, parts->dtype, &parts[i]);
  return first;
}

static PyObject* for_each_part(const fo_shortcut* s, const fo_attention_states* gradients) {
  const Py_ssize_t half = gradients->count;
  PyObject* tuple = PyTuple_New(2 * half);
  for (Py_ssize_t i = 0; tuple && i < 2 * half; ++i) {
    const fo_tensor* views = i < half ? gradients->values : gradients->lses;
    PyTuple_SetItem(tuple, i, fo_object_of(s, views ? &views[i % half] : NULL));
  }
  return tuple;
}

static PyObject* backward(fo_shortcut* s, PyObject* const* options, PyObject* const* args) {
  const fo_attention_states parts = view_parts(s, args[1], fo_integer(s, options[STACKED_DIM]));
  const double base = fo_number(s, options[BASE_NUMBER]);
  fo_attention_states upstream = {.count = 1, .dim = LISTED};
  upstream.values = fo_floats(s, args[2]);
  upstream.lses = fo_floats(s, args[3]);
  if (!fo_take_if(s, upstream.values && upstream.lses)) return NULL;
  fo_attention_states gradients = {.count = parts.count, .dim = parts.dim};
  if (options[OF_OUTPUTS] == Py_True)
    gradients.values = new_gradients(s, parts.values, parts.count);
  if (options[OF_LSES] == Py_True) {
    // The kernel writes them in the arithmetic's dtype.
    fo_take_if(s, parts.lses->dtype == fo_working_dtype(parts.values->dtype, parts.lses->dtype));
    gradients.lses = new_gradients(s, parts.lses, parts.count);
  }
  const bool ran = FO_RUN(s, fo_merge_attention_backward, &parts, base, &upstream, &gradients);
  return ran ? for_each_part(s, &gradients) : NULL;
}

// (options, saved, the output's upstream gradient, the LSE's)
FO_FASTCALL(fo_py_try_merge_attention_backward) {
  (void)module;
  PyObject* options[OPTIONS];
  if (!fo_expect_arguments(count, 4) || !fo_unpack(args[0], options, OPTIONS)) return NULL;
  const Py_ssize_t parts = PyTuple_Size(args[1]);
  if (parts < 0) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_backward(&s, first_of(args[1]), 2 * parts + 2);
  return fo_close_shortcut(&s, is_open ? backward(&s, options, args) : NULL);
}
