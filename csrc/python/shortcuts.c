// A call with no options and no gradient, from argument to result without returning to Python.
// Anything else, bad input included, is declined and left to the full checks there.
#include "ops/logsumexp.h"
#include "ops/softmax.h"
#include "python/binding.h"

static bool add_dim(PyObject* object, int ndim, uint64_t* dims) {
  int overflow = 0;
  if (!PyLong_CheckExact(object)) return false;
  const long dim = PyLong_AsLongAndOverflow(object, &overflow);
  if (overflow || dim < -ndim || dim >= ndim) return false;
  const uint64_t bit = (uint64_t)1 << (dim < 0 ? dim + ndim : dim);
  const bool repeated = *dims & bit;
  *dims |= bit;
  return !repeated;
}

static bool add_dims(PyObject* object, int ndim, uint64_t* dims) {
  if (!PyTuple_CheckExact(object)) return add_dim(object, ndim, dims);
  for (Py_ssize_t i = PyTuple_Size(object) - 1; i >= 0; --i) {
    if (!add_dim(PyTuple_GetItem(object, i), ndim, dims)) return false;
  }
  return *dims != 0;
}

// Allocates a result shaped like `input` less the `dropped` dims, with the `shrunk` ones set to 1.
static PyObject* open_call(PyObject* object, const fo_tensor* input, uint64_t dropped,
                           uint64_t shrunk, fo_tensor* result, fo_py_host* host) {
  result->ndim = 0;
  for (int d = 0; d < input->ndim; ++d) {
    if (!(dropped >> d & 1)) result->shape[result->ndim++] = shrunk >> d & 1 ? 1 : input->shape[d];
  }
  PyObject* tensor = fo_new_torch_tensor(input, result);
  if (tensor &&
      !fo_open_host(host, fo_torch_workspace_allocator(), Py_None, object, input->device)) {
    Py_CLEAR(tensor);
  }
  return tensor;
}

static PyObject* close_call(PyObject* tensor, fo_py_host* host, bool succeeded) {
  if (!fo_close_host(host, succeeded)) Py_CLEAR(tensor);
  return tensor;
}

FO_FASTCALL(fo_py_try_logsumexp) {
  (void)module;
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  if (!PyBool_Check(args[2]) || !fo_view_for_shortcut(args[0], &input) ||
      !add_dims(args[1], input.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  fo_tensor result;
  fo_py_host h;
  PyObject* tensor = open_call(args[0], &input, args[2] == Py_True ? 0 : dims, dims, &result, &h);
  if (!tensor) return NULL;
  const fo_scores scores = {.input = &input, .scale = {NULL, 1}};
  return close_call(tensor, &h, fo_logsumexp(&scores, dims, &result, NULL, &h.host, &h.error));
}

FO_FASTCALL(fo_py_try_softmax) {
  (void)module;
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  if (!fo_view_for_shortcut(args[0], &input) || !add_dim(args[1], input.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  fo_tensor result;
  fo_py_host h;
  PyObject* tensor = open_call(args[0], &input, 0, 0, &result, &h);
  if (!tensor) return NULL;
  const fo_scores scores = {.input = &input, .scale = {NULL, 1}};
  const bool log = args[2] == Py_True;
  return close_call(tensor, &h, fo_softmax(&scores, dims, log, &result, &h.host, &h.error));
}
