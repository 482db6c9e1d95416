// Decides whether a call may bypass PyTorch's dispatcher, and allocates for one that does.
// It is in C so that a shortcut can ask these questions without returning to Python.
#include "python/shortcuts/library.h"

fo_torch_hooks fo_hooks;
fo_library fo_torch;

bool fo_is_yes(PyObject* answer) {
  const int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  if (truth < 0) PyErr_Clear();
  return truth != 0;
}

static bool is_intercepted(void) {
  for (Py_ssize_t i = PyTuple_Size(fo_hooks.interceptors) - 1; i >= 0; --i) {
    if (fo_is_yes(PyObject_CallNoArgs(PyTuple_GetItem(fo_hooks.interceptors, i)))) return true;
  }
  PyObject* level = PyDict_GetItem(fo_hooks.forward_ad_globals, fo_hooks.forward_level_name);
  return !level || PyLong_AsLong(level) >= 0;
}

static bool has_plain_type(PyObject* object) {
  const PyObject* type = (PyObject*)Py_TYPE(object);
  return type == fo_hooks.tensor_type || type == fo_hooks.parameter_type;
}

const fo_library* fo_torch_for(PyObject* object) {
  return has_plain_type(object) && !is_intercepted() ? &fo_torch : NULL;
}

// DLPack ignores the lazy negation bit, and shows a zero tensor as a null pointer.
static bool view(PyObject* object, fo_tensor* tensor) {
  if (!has_plain_type(object) ||
      fo_is_yes(PyObject_CallFunctionObjArgs(fo_hooks.is_neg, object, NULL))) {
    return false;
  }
  if (!fo_view(object, "a tensor", tensor)) {
    PyErr_Clear();
    return false;
  }
  return tensor->device.kind != FO_OTHER_DEVICE && (tensor->data || fo_is_empty(tensor));
}

FO_FASTCALL(fo_py_is_direct) {
  (void)module;
  if (!fo_hooks.tensor_type || is_intercepted()) Py_RETURN_FALSE;
  for (Py_ssize_t i = 0; i < count; ++i) {
    fo_tensor tensor;
    // Asking first spares a slow C++ exception on each meta tensor and batched gradient.
    if (!has_plain_type(args[i]) || fo_is_yes(PyObject_GetAttr(args[i], fo_hooks.is_meta)) ||
        !fo_is_yes(PyObject_CallFunctionObjArgs(fo_hooks.has_storage, args[i], NULL)) ||
        !view(args[i], &tensor)) {
      Py_RETURN_FALSE;
    }
  }
  Py_RETURN_TRUE;
}

bool fo_is_current_device(int index) {
  PyObject* answer = PyObject_CallNoArgs(fo_hooks.current_device);
  const long current = answer ? PyLong_AsLong(answer) : -1;
  Py_XDECREF(answer);
  if (current < 0) PyErr_Clear();
  return current == index;
}

static PyObject* empty(const fo_tensor* like) {
  int64_t steps[FO_MAX_DIMS];
  uint64_t step = 1;  // if it wraps, PyTorch refuses the shape
  for (int d = like->ndim - 1; d >= 0; --d) {
    steps[d] = (int64_t)step;
    step *= like->shape[d] > 1 ? (uint64_t)like->shape[d] : 1;
  }
  PyObject* shape = fo_tuple_of_sizes(like->shape, like->ndim);
  PyObject* strides = shape ? fo_tuple_of_sizes(steps, like->ndim) : NULL;
  PyObject* dtype = strides ? PyTuple_GetItem(fo_torch.dtypes, like->dtype) : NULL;
  PyObject* make = like->device.kind == FO_CUDA ? fo_hooks.empty_cuda : fo_hooks.empty_cpu;
  PyObject* tensor = dtype ? PyObject_CallFunctionObjArgs(make, shape, strides, dtype, NULL) : NULL;
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  return tensor;
}

// Never released: another thread may be inside one of the old ones.
static PyObject* take_hook(PyObject* keywords, const char* name, bool is_needed) {
  if (PyErr_Occurred()) return NULL;
  PyObject* hook = keywords ? PyDict_GetItemString(keywords, name) : NULL;
  if (!hook && is_needed)
    PyErr_Format(PyExc_TypeError, "%s is missing: expected every hook by name", name);
  return Py_XNewRef(hook);
}

#define TAKE(name) given.name = take_hook(keywords, #name, true);
#define TAKE_APPLY(name, ...) \
  given.apply_slices[FO_ID_##name] = take_hook(keywords, "apply_" #name, false);

PyObject* fo_py_bind_torch(PyObject* module, PyObject* args, PyObject* keywords) {
  (void)module;
  if (!fo_expect_arguments(PyTuple_Size(args), 0)) return NULL;
  fo_torch_hooks given = {.is_meta = PyUnicode_InternFromString("is_meta"),
                          .requires_grad = PyUnicode_InternFromString("requires_grad"),
                          .options = PyUnicode_InternFromString("options")};
  FO_TORCH_HOOKS(TAKE)
  FO_SLICE_OPERATORS(TAKE_APPLY)
  if (PyErr_Occurred()) return NULL;
  fo_hooks = given;
  fo_torch = (fo_library){view, empty, given.dtypes};
  Py_RETURN_NONE;
}
