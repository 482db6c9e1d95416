// Decides whether a call may bypass PyTorch's dispatcher, and allocates for one that does.
// It is in C so that a shortcut can ask these questions without returning to Python.
#include "python/binding.h"

// In the order of the tuple that fusedops._torch.hooks builds.
enum {
  TENSOR_TYPE,
  PARAMETER_TYPE,
  INTERCEPTORS,  // functions: one that answers true means that someone must see each operator
  FORWARD_AD_GLOBALS,
  IS_GRAD_ENABLED,
  IS_AUTOCAST_ENABLED,
  HAS_STORAGE,
  IS_NEG,
  CURRENT_DEVICE,
  EMPTY_CPU,  // (shape, strides, dtype)
  EMPTY_CUDA,
  WORKSPACE,
  APPLY_LOGSUMEXP,
  APPLY_SOFTMAX,
  APPLY_LOSS,
  DTYPES,  // indexed by fo_dtype
  NAME_CURRENT_LEVEL,
  NAME_IS_META,
  NAME_REQUIRES_GRAD,
  HOOK_COUNT,
};

static PyObject* hooks[HOOK_COUNT];

PyObject* fo_py_bind_torch(PyObject* module, PyObject* given) {
  (void)module;
  if (!fo_expect_arguments(PyTuple_Size(given), HOOK_COUNT)) return NULL;
  // Never released: another thread may be inside one of the old ones.
  for (int i = 0; i < HOOK_COUNT; ++i) hooks[i] = Py_NewRef(PyTuple_GetItem(given, i));
  Py_RETURN_NONE;
}

// Takes the reference. A question that fails counts as a yes, which leads to the long way.
static bool is_yes(PyObject* answer) {
  const int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  if (truth < 0) PyErr_Clear();
  return truth != 0;
}

static bool is_intercepted(void) {
  for (Py_ssize_t i = PyTuple_Size(hooks[INTERCEPTORS]) - 1; i >= 0; --i) {
    if (is_yes(PyObject_CallNoArgs(PyTuple_GetItem(hooks[INTERCEPTORS], i)))) return true;
  }
  PyObject* level = PyDict_GetItem(hooks[FORWARD_AD_GLOBALS], hooks[NAME_CURRENT_LEVEL]);
  return !level || PyLong_AsLong(level) >= 0;
}

static bool has_plain_type(PyObject* object) {
  const PyObject* type = (PyObject*)Py_TYPE(object);
  return type == hooks[TENSOR_TYPE] || type == hooks[PARAMETER_TYPE];
}

// DLPack ignores the lazy negation bit, and shows a zero tensor as a null pointer.
static bool view_plain(PyObject* object, fo_tensor* tensor) {
  if (is_yes(PyObject_GetAttr(object, hooks[NAME_IS_META])) ||
      is_yes(PyObject_CallFunctionObjArgs(hooks[IS_NEG], object, NULL))) {
    return false;
  }
  if (!fo_view(object, "input", tensor)) {
    PyErr_Clear();
    return false;
  }
  return tensor->device.kind != FO_OTHER_DEVICE && (tensor->data || fo_is_empty(tensor));
}

FO_FASTCALL(fo_py_is_direct) {
  (void)module;
  if (!hooks[TENSOR_TYPE] || is_intercepted()) Py_RETURN_FALSE;
  for (Py_ssize_t i = 0; i < count; ++i) {
    fo_tensor tensor;
    // Asking for storage first spares a slow C++ exception on each batched gradient.
    if (!has_plain_type(args[i]) ||
        !is_yes(PyObject_CallFunctionObjArgs(hooks[HAS_STORAGE], args[i], NULL)) ||
        !view_plain(args[i], &tensor)) {
      Py_RETURN_FALSE;
    }
  }
  Py_RETURN_TRUE;
}

static bool is_current_device(int index) {
  PyObject* answer = PyObject_CallNoArgs(hooks[CURRENT_DEVICE]);
  const long current = answer ? PyLong_AsLong(answer) : -1;
  Py_XDECREF(answer);
  if (current < 0) PyErr_Clear();
  return current == index;
}

fo_shortcut fo_view_for_shortcut(PyObject* object, fo_tensor* tensor) {
  if (!has_plain_type(object) || is_intercepted()) return FO_DECLINED;
  if (!view_plain(object, tensor) || !fo_is_float(tensor->dtype)) return FO_DECLINED;
  if (tensor->device.kind == FO_CUDA) {
    const bool is_cast =
        tensor->dtype < FO_F32 && is_yes(PyObject_CallNoArgs(hooks[IS_AUTOCAST_ENABLED]));
    if (is_cast || !is_current_device(tensor->device.index)) return FO_DECLINED;
  }
  const bool is_recorded = is_yes(PyObject_GetAttr(object, hooks[NAME_REQUIRES_GRAD])) &&
                           is_yes(PyObject_CallNoArgs(hooks[IS_GRAD_ENABLED]));
  return is_recorded ? FO_NEEDS_GRADIENT : FO_PLAIN;
}

bool fo_view_indices_for_shortcut(PyObject* object, fo_tensor* tensor) {
  return has_plain_type(object) && view_plain(object, tensor) &&
         (tensor->dtype == FO_I64 || tensor->dtype == FO_I32);
}

PyObject* fo_apply_loss_with_gradient(PyObject* const* args) {
  return PyObject_CallFunctionObjArgs(hooks[APPLY_LOSS], args[0], args[1], args[2], args[3], NULL);
}

PyObject* fo_apply_with_gradient(fo_kernel kernel, PyObject* const* args) {
  PyObject* apply = hooks[kernel == FO_LOGSUMEXP ? APPLY_LOGSUMEXP : APPLY_SOFTMAX];
  return PyObject_CallFunctionObjArgs(apply, args[0], args[1], args[2], NULL);
}

static bool set_item(PyObject* tuple, int index, int64_t value) {
  PyObject* item = PyLong_FromLongLong(value);
  return item && PyTuple_SetItem(tuple, index, item) == 0;
}

PyObject* fo_new_torch_tensor(fo_tensor* result) {
  PyObject* shape = PyTuple_New(result->ndim);
  PyObject* strides = PyTuple_New(result->ndim);
  bool filled = shape && strides;
  int64_t stride = 1;
  for (int d = result->ndim - 1; filled && d >= 0; --d) {
    filled = set_item(shape, d, result->shape[d]) && set_item(strides, d, stride);
    stride *= result->shape[d] > 1 ? result->shape[d] : 1;
  }
  PyObject* empty = hooks[result->device.kind == FO_CUDA ? EMPTY_CUDA : EMPTY_CPU];
  PyObject* dtype = PyTuple_GetItem(hooks[DTYPES], result->dtype);
  PyObject* tensor =
      filled ? PyObject_CallFunctionObjArgs(empty, shape, strides, dtype, NULL) : NULL;
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  if (tensor && !fo_view(tensor, "out", result)) Py_CLEAR(tensor);
  return tensor;
}

PyObject* fo_torch_workspace_allocator(void) { return hooks[WORKSPACE]; }
