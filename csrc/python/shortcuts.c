// A call with no options, from argument to result without returning to Python.
// Anything else, bad input included, is declined and left to the full checks there.
#include "ops/slices/slices.h"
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

// Into a new tensor shaped like the input, less the `dropped` dims and with the `shrunk` set to 1.
static PyObject* run(const fo_slice_operator* op, PyObject* object, fo_slice_call call,
                     uint64_t dropped, uint64_t shrunk) {
  const fo_tensor* input = call.input;
  fo_tensor result;
  result.ndim = 0;
  for (int d = 0; d < input->ndim; ++d) {
    if (!(dropped >> d & 1)) result.shape[result.ndim++] = shrunk >> d & 1 ? 1 : input->shape[d];
  }
  result.dtype = input->dtype;
  result.device = input->device;
  PyObject* tensor = fo_new_torch_tensor(&result);
  if (!tensor) return NULL;
  call.result = &result;
  call.scale.number = call.factor.number = 1;
  fo_py_host h;
  if (!fo_open_host(&h, fo_torch_workspace_allocator(), Py_None, object, input->device) ||
      !fo_close_host(&h, fo_run_slice_operator(op, &call, &h.host, &h.error))) {
    Py_CLEAR(tensor);
  }
  return tensor;
}

// (input, dim, keepdim)
static PyObject* try_reduce(const fo_slice_operator* op, PyObject* const* args, Py_ssize_t count) {
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  const fo_shortcut way = fo_view_for_shortcut(args[0], &input);
  if (way == FO_DECLINED || !PyBool_Check(args[2]) || !add_dims(args[1], input.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  if (way == FO_NEEDS_GRADIENT) {
    if (!PyLong_CheckExact(args[1]) || !fo_can_do_without_stats(&input)) Py_RETURN_NONE;
    return fo_apply_with_gradient(op, args);
  }
  const fo_slice_call call = {.input = &input, .reduced = dims};
  return run(op, args[0], call, args[2] == Py_True ? 0 : dims, dims);
}

// (input, dim)
static PyObject* try_map(const fo_slice_operator* op, PyObject* const* args, Py_ssize_t count) {
  if (!fo_expect_arguments(count, 2)) return NULL;
  fo_tensor input;
  uint64_t dims = 0;
  const fo_shortcut way = fo_view_for_shortcut(args[0], &input);
  if (way == FO_DECLINED || !add_dim(args[1], input.ndim, &dims)) Py_RETURN_NONE;
  if (way == FO_NEEDS_GRADIENT) return fo_apply_with_gradient(op, args);
  return run(op, args[0], (fo_slice_call){.input = &input, .reduced = dims}, 0, 0);
}

// (the forward's input or result, upstream, dim)
static PyObject* try_gradient(const fo_slice_operator* op, PyObject* const* args,
                              Py_ssize_t count) {
  if (!fo_expect_arguments(count, 3)) return NULL;
  fo_tensor saved;
  fo_tensor upstream;
  uint64_t dims = 0;
  if (fo_view_for_shortcut(args[0], &saved) != FO_PLAIN ||
      fo_view_for_shortcut(args[1], &upstream) != FO_PLAIN ||
      !add_dim(args[2], saved.ndim, &dims)) {
    Py_RETURN_NONE;
  }
  upstream.name = "upstream";
  const fo_slice_call call = {.input = &saved, .reduced = dims, .upstream = &upstream};
  return run(op, args[0], call, 0, 0);
}

#define BIND(name, ...)                                                                         \
  FO_FASTCALL(fo_py_try_##name) {                                                               \
    (void)module;                                                                               \
    const fo_slice_operator* op = &fo_##name##_op;                                              \
    return (op->is_gradient ? try_gradient : op->maps ? try_map : try_reduce)(op, args, count); \
  }
FO_SLICE_OPERATORS(BIND)
