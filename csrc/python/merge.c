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
