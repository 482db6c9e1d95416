#include "python/shortcuts/shortcut.h"

static void* fail(fo_shortcut* s) {
  s->standing = FO_FAILED;
  return NULL;
}

// For an array that the library has just made, or failed to.
static bool view_new(const fo_shortcut* s, PyObject* array, fo_tensor* view) {
  if (!array) return false;
  if (s->library == &fo_torch) return fo_view(array, "a new tensor", view);
  if (s->library->view(array, view)) return true;
  PyErr_SetString(PyExc_BufferError, "a new array can't be shared through DLPack");
  return false;
}

static void* allocate_workspace(fo_host* host, size_t bytes) {
  fo_shortcut* s = (fo_shortcut*)host;
  fo_tensor memory;
  memory.dtype = FO_OTHER_DTYPE;
  memory.device = s->views->device;
  memory.ndim = 1;
  memory.shape[0] = (int64_t)bytes;
  Py_CLEAR(s->host.workspace);
  s->host.workspace = s->library->empty(&memory);
  return view_new(s, s->host.workspace, &memory) ? memory.data : NULL;
}

static bool make_room(fo_shortcut* s, Py_ssize_t most) {
  if (most <= FO_USUAL_ARRAYS) return true;
  fo_tensor* room = PyMem_Calloc((size_t)most, sizeof(fo_tensor) + sizeof(PyObject*));
  if (!room) {
    PyErr_NoMemory();
    return fail(s);
  }
  s->views = room;
  s->objects = (PyObject**)(room + most);
  return true;
}

bool fo_open_shortcut(fo_shortcut* s, PyObject* first, Py_ssize_t most) {
  s->standing = FO_TAKEN;
  s->count = 0;
  s->views = s->usual_views;
  s->objects = s->usual_objects;
  s->host.workspace = NULL;
  s->library = fo_torch_for(first);
  if (!s->library) s->library = fo_numpy_for(first);
  if (!fo_take_if(s, s->library != NULL) || !make_room(s, most) || !fo_floats(s, first))
    return false;
  // PyTorch's quick allocation knows no other device.
  const fo_device device = s->views->device;
  const bool is_torch = s->library == &fo_torch;
  if (!fo_take_if(s, device.kind == FO_CPU || (is_torch && fo_is_current_device(device.index))))
    return false;
  if (!fo_open_host(&s->host, Py_None, Py_None, first, device)) return fail(s);
  s->host.host.allocate = allocate_workspace;
  return true;
}

static bool has_grad_mode(const fo_shortcut* s) {
  return s->library == &fo_torch && fo_is_yes(PyObject_CallNoArgs(fo_hooks.is_grad_enabled));
}

bool fo_open_backward(fo_shortcut* s, PyObject* first, Py_ssize_t most) {
  return fo_open_shortcut(s, first, most) && fo_take_if(s, !has_grad_mode(s));
}

PyObject* fo_close_shortcut(fo_shortcut* s, PyObject* answer) {
  // The library's allocator is ordered on the stream, so the kernel keeps its workspace.
  Py_XDECREF(s->host.workspace);
  for (Py_ssize_t i = 0; i < s->count; ++i) Py_DECREF(s->objects[i]);
  if (s->views != s->usual_views) PyMem_Free(s->views);
  if (fo_is_taken(s)) return answer;
  Py_XDECREF(answer);
  return s->standing == FO_DECLINED ? Py_NewRef(Py_None) : NULL;
}

const fo_tensor* fo_operand(fo_shortcut* s, PyObject* object) {
  if (object == Py_None || !fo_is_taken(s)) return NULL;
  fo_tensor* view = &s->views[s->count];
  if (!fo_take_if(s, s->library->view(object, view))) return NULL;
  s->objects[s->count++] = Py_NewRef(object);
  return view;
}

const fo_tensor* fo_floats(fo_shortcut* s, PyObject* object) {
  const fo_tensor* view = fo_operand(s, object);
  return view && fo_take_if(s, fo_is_float(view->dtype)) ? view : NULL;
}

fo_dtype fo_float_dtype(fo_shortcut* s, PyObject* dtype, fo_dtype by_default) {
  if (dtype == Py_None || !fo_is_taken(s)) return by_default;
  PyObject* known = s->library->dtypes;
  for (fo_dtype each = 0; each < PyTuple_Size(known); ++each) {
    if (fo_is_float(each) && PyTuple_GetItem(known, each) == dtype) return each;
  }
  fo_take_if(s, false);
  return by_default;
}

double fo_number(fo_shortcut* s, PyObject* object) {
  if (PyLong_CheckExact(object)) return (double)fo_integer(s, object);
  return fo_take_if(s, PyFloat_Check(object)) ? PyFloat_AsDouble(object) : 0;
}

int64_t fo_integer(fo_shortcut* s, PyObject* object) {
  if (!fo_take_if(s, PyLong_CheckExact(object))) return 0;
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  return fo_take_if(s, !overflow) ? integer : 0;
}

bool fo_flag(fo_shortcut* s, PyObject* object) {
  return fo_take_if(s, PyBool_Check(object)) && object == Py_True;
}

bool fo_is_tracked(const fo_shortcut* s, const fo_tensor* operand) {
  return operand && fo_is_taken(s) && s->library == &fo_torch &&
         fo_is_yes(PyObject_GetAttr(s->objects[operand - s->views], fo_hooks.requires_grad)) &&
         has_grad_mode(s);
}

bool fo_is_autocasting(const fo_shortcut* s) {
  if (!fo_is_taken(s) || s->library != &fo_torch) return false;
  const bool on_cuda = s->views->device.kind == FO_CUDA;
  return fo_is_yes(
      PyObject_CallNoArgs(on_cuda ? fo_hooks.is_cuda_autocasting : fo_hooks.is_cpu_autocasting));
}

fo_dtype fo_after_autocast(const fo_shortcut* s, fo_dtype dtype) {
  const bool may_widen = FO_IS_16_BITS(dtype) && s->views->device.kind == FO_CUDA;
  return may_widen && fo_is_autocasting(s) ? FO_F32 : dtype;
}

static const fo_tensor* hold_new(fo_shortcut* s, PyObject* array) {
  fo_tensor* view = &s->views[s->count];
  if (array) s->objects[s->count++] = array;
  return view_new(s, array, view) ? view : fail(s);
}

const fo_tensor* fo_new_fields(fo_shortcut* s, fo_dtype dtype, int fields, const int64_t* shape,
                               int ndim) {
  if (!fo_take_if(s, ndim + (fields > 0) <= FO_MAX_DIMS)) return NULL;
  fo_tensor* like = &s->views[s->count];
  like->dtype = dtype;
  like->device = s->views->device;
  like->ndim = 0;
  if (fields > 0) like->shape[like->ndim++] = fields;
  for (int d = 0; d < ndim; ++d) like->shape[like->ndim++] = shape[d];
  return hold_new(s, s->library->empty(like));
}

static bool has_usual_strides(const fo_tensor* tensor) {
  if (fo_is_empty(tensor)) return false;
  int64_t stride = fo_itemsize(tensor->dtype);
  for (int d = tensor->ndim - 1; d >= 0; --d) {
    if (tensor->strides[d] != stride) return false;
    stride *= tensor->shape[d];
  }
  return true;
}

const fo_tensor* fo_new_like(fo_shortcut* s, fo_dtype dtype, const fo_tensor* operand) {
  if (!fo_is_taken(s)) return NULL;
  if (s->library != &fo_torch || has_usual_strides(operand))
    return fo_new_array(s, dtype, operand->shape, operand->ndim);
  return hold_new(s,
                  PyObject_CallFunctionObjArgs(fo_hooks.empty_like, s->objects[operand - s->views],
                                               PyTuple_GetItem(fo_torch.dtypes, dtype), NULL));
}

bool fo_note_outcome(fo_shortcut* s, bool ran) {
  if (ran) return true;
  const fo_error_kind kind = s->host.error.kind;
  if (kind == FO_ERROR_ARGUMENT || kind == FO_ERROR_INDEX || kind == FO_ERROR_VALUE)
    return fo_take_if(s, false);
  fo_raise(&s->host.error);
  return fail(s);
}

PyObject* fo_object_of(const fo_shortcut* s, const fo_tensor* view) {
  return Py_NewRef(view ? s->objects[view - s->views] : Py_None);
}

PyObject* fo_objects_of(const fo_shortcut* s, const fo_tensor* const* views, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; ++i)
    PyTuple_SetItem(tuple, i, fo_object_of(s, views[i]));
  return tuple;
}
