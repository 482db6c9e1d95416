// A call with no options, from argument to result without returning to Python.
// Anything else, bad input included, is declined and left to the full checks there.
#include "ops/slices/logsumexp.h"
#include "ops/slices/softmax.h"
#include "python/binding.h"

// The shortcut saves no stats. Finding them again is free while the input is about the size of L2.
enum { MOST_ELEMENTS_WITHOUT_STATS = 1 << 23 };

static bool is_small_and_contiguous(const fo_tensor* tensor) {
  int64_t elements = 1;
  for (int d = tensor->ndim - 1; d >= 0; --d) {
    if (tensor->shape[d] > 1 && tensor->strides[d] != elements * fo_itemsize(tensor->dtype))
      return false;
    elements *= tensor->shape[d];
  }
  return elements <= MOST_ELEMENTS_WITHOUT_STATS;
}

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
  result->dtype = input->dtype;
  result->device = input->device;
  PyObject* tensor = fo_new_torch_tensor(result);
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

static fo_scores plain_scores(const fo_tensor* input) {
  return (fo_scores){.input = input, .scale = {NULL, 1}};
}

// (input, dim, keepdim)
FO_FASTCALL(fo_py_try_logsumexp) {
  (void)module;
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  const fo_shortcut way = fo_view_for_shortcut(args[0], &input);
  if (way == FO_DECLINED || !PyBool_Check(args[2]) || !add_dims(args[1], input.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  if (way == FO_NEEDS_GRADIENT) {
    if (!PyLong_CheckExact(args[1]) || !is_small_and_contiguous(&input)) Py_RETURN_NONE;
    return fo_apply_with_gradient(FO_LOGSUMEXP, args);
  }
  fo_tensor result;
  fo_py_host h;
  PyObject* tensor = open_call(args[0], &input, args[2] == Py_True ? 0 : dims, dims, &result, &h);
  if (!tensor) return NULL;
  const fo_scores scores = plain_scores(&input);
  return close_call(tensor, &h, fo_logsumexp(&scores, dims, &result, NULL, &h.host, &h.error));
}

// (input, dim, log)
FO_FASTCALL(fo_py_try_softmax) {
  (void)module;
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  const fo_shortcut way = fo_view_for_shortcut(args[0], &input);
  if (way == FO_DECLINED || !add_dim(args[1], input.ndim, &dims)) Py_RETURN_NONE;
  if (way == FO_NEEDS_GRADIENT) return fo_apply_with_gradient(FO_SOFTMAX, args);
  fo_tensor result;
  fo_py_host h;
  PyObject* tensor = open_call(args[0], &input, 0, 0, &result, &h);
  if (!tensor) return NULL;
  const fo_scores scores = plain_scores(&input);
  const bool log = args[2] == Py_True;
  return close_call(tensor, &h, fo_softmax(&scores, dims, log, &result, &h.host, &h.error));
}

// (saved, upstream, dim, ...). Softmax's fourth argument is log.
static PyObject* try_backward(fo_kernel kernel, PyObject* const* args) {
  fo_tensor saved;
  fo_tensor upstream;
  uint64_t dims = 0;
  if (fo_view_for_shortcut(args[0], &saved) != FO_PLAIN ||
      fo_view_for_shortcut(args[1], &upstream) != FO_PLAIN ||
      !add_dim(args[2], saved.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  upstream.name = "upstream";
  fo_tensor gradient;
  fo_py_host h;
  PyObject* tensor = open_call(args[0], &saved, 0, 0, &gradient, &h);
  if (!tensor) return NULL;
  const fo_scores scores = plain_scores(&saved);
  const fo_multiplier one = {NULL, 1};
  return close_call(
      tensor, &h,
      kernel == FO_LOGSUMEXP
          ? fo_logsumexp_backward(&scores, dims, &upstream, NULL, one, &gradient, &h.host, &h.error)
          : fo_softmax_backward(&saved, NULL, dims, args[3] == Py_True, &upstream, one, &gradient,
                                &h.host, &h.error));
}

FO_FASTCALL(fo_py_try_logsumexp_backward) {
  (void)module;
  return fo_expect_arguments(count, 3) ? try_backward(FO_LOGSUMEXP, args) : NULL;
}

FO_FASTCALL(fo_py_try_softmax_backward) {
  (void)module;
  return fo_expect_arguments(count, 4) ? try_backward(FO_SOFTMAX, args) : NULL;
}
