// Decides whether a call may bypass PyTorch's dispatcher, and allocates for one that does.
// It is in C so that a shortcut can ask these questions without returning to Python.
#include "python/binding.h"

// The keywords of bind_torch: see fusedops/_C.pyi.
// clang-format off
#define HOOKS(X)                                                                               \
  X(tensor_type) X(parameter_type) X(interceptors) X(forward_ad_globals) X(forward_level_name) \
  X(is_grad_enabled) X(is_autocast_enabled) X(has_storage) X(is_neg) X(current_device)         \
  X(empty_cpu) X(empty_cuda) X(workspace) X(float16) X(bfloat16) X(float32) X(float64)         \
  X(apply_cross_entropy)
// clang-format on

#define MEMBER(name) PyObject* name;
#define APPLY_MEMBER(name, ...) PyObject* apply_##name;

typedef struct {
  HOOKS(MEMBER)
  FO_SLICE_OPERATORS(APPLY_MEMBER)    // null for an operator that has no autograd.Function
  PyObject *is_meta, *requires_grad;  // the names of those attributes
} torch_hooks;

static torch_hooks hooks;

// Never released: another thread may be inside one of the old ones.
static PyObject* take_hook(PyObject* keywords, const char* name, bool is_needed) {
  if (PyErr_Occurred()) return NULL;
  PyObject* hook = keywords ? PyDict_GetItemString(keywords, name) : NULL;
  if (!hook && is_needed)
    PyErr_Format(PyExc_TypeError, "%s is missing: expected every hook by name", name);
  return Py_XNewRef(hook);
}

#define TAKE(name) given.name = take_hook(keywords, #name, true);
#define TAKE_APPLY(name, ...) given.apply_##name = take_hook(keywords, "apply_" #name, false);

PyObject* fo_py_bind_torch(PyObject* module, PyObject* args, PyObject* keywords) {
  (void)module;
  if (!fo_expect_arguments(PyTuple_Size(args), 0)) return NULL;
  torch_hooks given = {.is_meta = PyUnicode_InternFromString("is_meta"),
                       .requires_grad = PyUnicode_InternFromString("requires_grad")};
  HOOKS(TAKE)
  FO_SLICE_OPERATORS(TAKE_APPLY)
  if (PyErr_Occurred()) return NULL;
  hooks = given;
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
  for (Py_ssize_t i = PyTuple_Size(hooks.interceptors) - 1; i >= 0; --i) {
    if (is_yes(PyObject_CallNoArgs(PyTuple_GetItem(hooks.interceptors, i)))) return true;
  }
  PyObject* level = PyDict_GetItem(hooks.forward_ad_globals, hooks.forward_level_name);
  return !level || PyLong_AsLong(level) >= 0;
}

static bool has_plain_type(PyObject* object) {
  const PyObject* type = (PyObject*)Py_TYPE(object);
  return type == hooks.tensor_type || type == hooks.parameter_type;
}

// DLPack ignores the lazy negation bit, and shows a zero tensor as a null pointer.
static bool view_plain(PyObject* object, fo_tensor* tensor) {
  if (is_yes(PyObject_GetAttr(object, hooks.is_meta)) ||
      is_yes(PyObject_CallFunctionObjArgs(hooks.is_neg, object, NULL))) {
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
  if (!hooks.tensor_type || is_intercepted()) Py_RETURN_FALSE;
  for (Py_ssize_t i = 0; i < count; ++i) {
    fo_tensor tensor;
    // Asking for storage first spares a slow C++ exception on each batched gradient.
    if (!has_plain_type(args[i]) ||
        !is_yes(PyObject_CallFunctionObjArgs(hooks.has_storage, args[i], NULL)) ||
        !view_plain(args[i], &tensor)) {
      Py_RETURN_FALSE;
    }
  }
  Py_RETURN_TRUE;
}

static bool is_current_device(int index) {
  PyObject* answer = PyObject_CallNoArgs(hooks.current_device);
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
        FO_IS_16_BITS(tensor->dtype) && is_yes(PyObject_CallNoArgs(hooks.is_autocast_enabled));
    if (is_cast || !is_current_device(tensor->device.index)) return FO_DECLINED;
  }
  const bool is_recorded = is_yes(PyObject_GetAttr(object, hooks.requires_grad)) &&
                           is_yes(PyObject_CallNoArgs(hooks.is_grad_enabled));
  return is_recorded ? FO_NEEDS_GRADIENT : FO_PLAIN;
}

bool fo_view_indices_for_shortcut(PyObject* object, fo_tensor* tensor) {
  return has_plain_type(object) && view_plain(object, tensor) &&
         (tensor->dtype == FO_I64 || tensor->dtype == FO_I32);
}

PyObject* fo_apply_loss_with_gradient(PyObject* const* args) {
  return PyObject_CallFunctionObjArgs(hooks.apply_cross_entropy, args[0], args[1], args[2], args[3],
                                      NULL);
}

#define APPLY_ENTRY(name, ...) [FO_ID_##name] = &hooks.apply_##name,

PyObject* fo_apply_with_gradient(const fo_slice_operator* op, PyObject* const* args) {
  static PyObject* const* const applies[] = {FO_SLICE_OPERATORS(APPLY_ENTRY)};
  PyObject* apply = *applies[op->id];
  if (!apply) Py_RETURN_NONE;
  PyObject* keepdim = op->maps ? NULL : args[2];
  return PyObject_CallFunctionObjArgs(apply, args[0], args[1], keepdim, NULL);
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
  PyObject* empty = result->device.kind == FO_CUDA ? hooks.empty_cuda : hooks.empty_cpu;
  PyObject* dtype = result->dtype == FO_F32    ? hooks.float32
                    : result->dtype == FO_BF16 ? hooks.bfloat16
                    : result->dtype == FO_F16  ? hooks.float16
                                               : hooks.float64;
  PyObject* tensor =
      filled ? PyObject_CallFunctionObjArgs(empty, shape, strides, dtype, NULL) : NULL;
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  if (tensor && !fo_view(tensor, "out", result)) Py_CLEAR(tensor);
  return tensor;
}

PyObject* fo_torch_workspace_allocator(void) { return hooks.workspace; }
