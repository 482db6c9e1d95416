// merge_attention for Python: see fusedops/_C.pyi.
#include "ops/merge/merge_attention.h"
#include "python/binding.h"

// Views a tuple of `count` arrays. An empty one gives NULL, if it is optional.
static bool view_each(PyObject* arrays, const char* name, int count, bool optional,
                      fo_tensor* views, const fo_tensor** viewed) {
  const Py_ssize_t given = PyTuple_Size(arrays);
  *viewed = given > 0 ? views : NULL;
  if (given < 0) return false;
  if (given == 0 && optional) return true;
  if (given != count || count == 0) {
    PyErr_Format(PyExc_RuntimeError,
                 "%s has %zd arrays: expected one for each part, and a part or more", name, given);
    return false;
  }
  for (int i = 0; i < count; ++i) {
    if (!fo_view(PyTuple_GetItem(arrays, i), name, &views[i])) return false;
  }
  return true;
}

// (allocator, stream, dim, base, outputs, lses, output, lse), and in backward two more tuples.
static bool run(PyObject* const* args, bool backward, int count, fo_tensor* views) {
  const long dim = PyLong_AsLong(args[2]);
  const double base = PyErr_Occurred() ? 0 : PyFloat_AsDouble(args[3]);
  fo_attention_states parts = {.count = count,
                               .dim = dim < 0             ? -1
                                      : dim > FO_MAX_DIMS ? FO_MAX_DIMS
                                                          : (int)dim};
  fo_attention_states gradients = parts;
  fo_tensor output;
  fo_tensor lse;
  const fo_attention_states merged = {&output, &lse, 1, -1};
  const ptrdiff_t each = count;
  if (PyErr_Occurred() || !view_each(args[4], "outputs", count, false, views, &parts.values) ||
      !view_each(args[5], "lses", count, false, views + each, &parts.lses) ||
      !fo_view(args[6], "out[0]", &output) || !fo_view(args[7], "out[1]", &lse)) {
    return false;
  }
  if (backward &&
      (!view_each(args[8], "gradients", count, true, views + 2 * each, &gradients.values) ||
       !view_each(args[9], "gradients", count, true, views + 3 * each, &gradients.lses))) {
    return false;
  }
  fo_py_host h;
  return fo_open_host(&h, args[0], args[1], PyTuple_GetItem(args[4], 0), views->device) &&
         fo_close_host(&h, backward ? fo_merge_attention_backward(&parts, base, &merged, &gradients,
                                                                  &h.host, &h.error)
                                    : fo_merge_attention(&parts, base, &merged, &h.host, &h.error));
}

static fo_tensor* new_views(Py_ssize_t count) {
  fo_tensor* views =
      count >= 0 && count <= INT_MAX ? PyMem_Malloc((size_t)count * sizeof *views) : NULL;
  if (!views && !PyErr_Occurred()) PyErr_NoMemory();
  return views;
}

static PyObject* call(PyObject* const* args, bool backward) {
  const Py_ssize_t count = PyTuple_Size(args[4]);
  fo_tensor* views = new_views(count * (backward ? 4 : 2));
  const bool ran = views && run(args, backward, (int)count, views);
  PyMem_Free(views);
  return ran ? Py_NewRef(Py_None) : NULL;
}

FO_FASTCALL(fo_py_merge_attention) {
  (void)module;
  return fo_expect_arguments(count, 8) ? call(args, false) : NULL;
}

FO_FASTCALL(fo_py_merge_attention_backward) {
  (void)module;
  return fo_expect_arguments(count, 10) ? call(args, true) : NULL;
}

// The parts as a tuple: those of a list or tuple, or the stacked array alone.
static PyObject* as_tuple(PyObject* parts, bool stacked) {
  return stacked ? PyTuple_Pack(1, parts) : PySequence_Tuple(parts);
}

static bool is_list(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

static bool view_alike(PyObject* tensors, fo_tensor* views) {
  for (Py_ssize_t i = 0; i < PyTuple_Size(tensors); ++i) {
    if (fo_view_for_shortcut(PyTuple_GetItem(tensors, i), &views[i]) != FO_PLAIN ||
        views[i].dtype != views->dtype)
      return false;
  }
  return true;
}

// Allocates and merges. Bad arguments are left for Python, which words its errors better.
static PyObject* merge_into_new(PyObject* first, const fo_attention_states* parts, double base) {
  const fo_tensor* model = parts->values;
  if (model->ndim < 1 + (parts->dim >= 0) || parts->dim >= model->ndim - 1) Py_RETURN_NONE;
  fo_tensor output;
  fo_tensor lse;
  output.ndim = 0;
  for (int d = 0; d < model->ndim; ++d) {
    if (d == parts->dim) continue;
    lse.shape[output.ndim] = output.shape[output.ndim] = model->shape[d];
    lse.ndim = output.ndim++;
  }
  lse.device = output.device = model->device;
  output.dtype = model->dtype;
  lse.dtype = model->dtype == FO_F64 ? FO_F64 : FO_F32;
  PyObject* new_output = fo_new_torch_tensor(&output);
  PyObject* new_lse = new_output ? fo_new_torch_tensor(&lse) : NULL;
  PyObject* result = NULL;
  fo_py_host h;
  if (new_lse && fo_open_host(&h, fo_torch_workspace_allocator(), Py_None, first, model->device)) {
    const fo_attention_states merged = {&output, &lse, 1, -1};
    const bool ran = fo_merge_attention(parts, base, &merged, &h.host, &h.error);
    if (fo_close_host(&h, ran || h.error.kind == FO_ERROR_ARGUMENT)) {
      result = ran ? PyTuple_Pack(2, new_output, new_lse) : Py_NewRef(Py_None);
    }
  }
  Py_XDECREF(new_output);
  Py_XDECREF(new_lse);
  return result;
}

// (outputs, lses, dim, base): the whole call, if it has one dtype of each and needs no gradient.
FO_FASTCALL(fo_py_try_merge_attention) {
  (void)module;
  if (!fo_expect_arguments(count, 4)) return NULL;
  const bool stacked = !is_list(args[0]);
  int overflow = 0;
  const long dim = PyLong_CheckExact(args[2]) ? PyLong_AsLongAndOverflow(args[2], &overflow) : -1;
  const bool has_base = PyFloat_CheckExact(args[3]) || PyLong_CheckExact(args[3]);
  if (stacked == is_list(args[1]) || dim < 0 || dim > (stacked ? FO_MAX_DIMS : 0) || !has_base)
    Py_RETURN_NONE;
  const double base = PyFloat_AsDouble(args[3]);
  PyObject* outputs = PyErr_Occurred() ? NULL : as_tuple(args[0], stacked);
  PyObject* lses = outputs ? as_tuple(args[1], stacked) : NULL;
  const Py_ssize_t size = lses ? PyTuple_Size(outputs) : -1;
  fo_tensor* views = new_views(2 * size);
  PyObject* result = NULL;
  if (views) {
    const fo_attention_states parts = {views, views + size, (int)size, stacked ? (int)dim : -1};
    const bool takes = size > 0 && size == PyTuple_Size(lses) && view_alike(outputs, views) &&
                       view_alike(lses, views + size);
    result = takes ? merge_into_new(PyTuple_GetItem(outputs, 0), &parts, base) : Py_NewRef(Py_None);
  }
  PyMem_Free(views);
  Py_XDECREF(outputs);
  Py_XDECREF(lses);
  return result;
}
