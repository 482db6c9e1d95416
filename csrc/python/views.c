// DLPack in, fo_tensor out.
#include "python/binding.h"

#include FO_DLPACK_HEADER

#if DLPACK_MAJOR_VERSION != 1 || DLPACK_MINOR_VERSION < 2
#error "fusedops needs the header of DLPack 1.2 or a later 1.x"
#endif

static const DLPackExchangeAPI* exchange_table(PyObject* object) {
  // The reference keeps the address from passing to another type.
  static PyObject* cached_type;
  static const DLPackExchangeAPI* cached_table;
  PyObject* type = (PyObject*)Py_TYPE(object);
  if (type == cached_type) return cached_table;

  PyObject* found = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
  if (!found) return NULL;
  const DLPackExchangeAPI* table = PyCapsule_GetPointer(found, "dlpack_exchange_api");
  Py_DECREF(found);
  if (!table) return NULL;
  if (table->header.version.major != DLPACK_MAJOR_VERSION ||
      !table->dltensor_from_py_object_no_sync) {
    PyErr_Format(PyExc_BufferError, "%R has an unusable DLPack table: expected version 1.x", type);
    return NULL;
  }
  PyObject* previous = cached_type;
  cached_type = Py_NewRef(type);
  cached_table = table;
  Py_XDECREF(previous);
  return table;
}

static fo_dtype dtype_of(DLDataType type) {
  if (type.lanes != 1) return FO_OTHER_DTYPE;
  if (type.code == kDLFloat && type.bits == 16) return FO_F16;
  if (type.code == kDLFloat && type.bits == 32) return FO_F32;
  if (type.code == kDLFloat && type.bits == 64) return FO_F64;
  if (type.code == kDLBfloat && type.bits == 16) return FO_BF16;
  if (type.code == kDLBool && type.bits == 8) return FO_BOOL;
  if (type.code == kDLInt && type.bits == 32) return FO_I32;
  if (type.code == kDLInt && type.bits == 64) return FO_I64;
  return FO_OTHER_DTYPE;
}

static fo_device device_of(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return (fo_device){FO_CPU, 0};
    case kDLCUDA:
    case kDLCUDAManaged:
      return (fo_device){FO_CUDA, device.device_id};
    default:
      return (fo_device){FO_OTHER_DEVICE, device.device_id};
  }
}

// The capsule is borrowed, not consumed: its own destructor hands the memory back.
static DLTensor* open_capsule(PyObject* capsule, const char* name, bool* read_only) {
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    return &((DLManagedTensor*)PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
  }
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    DLManagedTensorVersioned* managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->version.major == DLPACK_MAJOR_VERSION) {
      // A result written into a copy would be lost.
      *read_only = managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED);
      return &managed->dl_tensor;
    }
  }
  PyErr_Format(PyExc_BufferError, "%s exported %R: expected an unused DLPack 0.x or 1.x capsule",
               name, capsule);
  return NULL;
}

bool fo_view(PyObject* object, const char* name, fo_tensor* tensor) {
  DLTensor source;
  tensor->read_only = false;
  if (PyCapsule_CheckExact(object)) {
    const DLTensor* opened = open_capsule(object, name, &tensor->read_only);
    if (!opened) return false;
    source = *opened;
  } else {
    const DLPackExchangeAPI* table = exchange_table(object);
    if (!table || table->dltensor_from_py_object_no_sync(object, &source) != 0) return false;
  }
  if (source.ndim < 0 || source.ndim > FO_MAX_DIMS) {
    PyErr_Format(PyExc_RuntimeError, "%s has %d dims: expected at most %d", name, source.ndim,
                 FO_MAX_DIMS);
    return false;
  }
  tensor->name = name;
  tensor->data = source.data ? (char*)source.data + source.byte_offset : NULL;
  tensor->dtype = dtype_of(source.dtype);
  tensor->device = device_of(source.device);
  tensor->ndim = source.ndim;
  const int64_t itemsize = fo_itemsize(tensor->dtype);
  int64_t dense = itemsize;
  for (int d = source.ndim - 1; d >= 0; --d) {
    tensor->shape[d] = source.shape[d];
    tensor->strides[d] = source.strides ? source.strides[d] * itemsize : dense;
    dense *= source.shape[d];
  }
  return true;
}

bool fo_current_stream(PyObject* object, fo_device device, void** stream) {
  const DLPackExchangeAPI* table = exchange_table(object);
  return table && table->current_work_stream(kDLCUDA, device.index, stream) == 0;
}

static long long spanned_bytes(const fo_tensor* tensor) {
  if (fo_is_empty(tensor)) return 0;
  long long bytes = fo_itemsize(tensor->dtype);
  for (int d = 0; d < tensor->ndim; ++d)
    bytes += (tensor->shape[d] - 1) * llabs(tensor->strides[d]);
  return bytes;
}

PyObject* fo_tuple_of_sizes(const int64_t* sizes, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int d = 0; tuple && d < count; ++d) {
    PyObject* size = PyLong_FromLongLong(sizes[d]);
    if (!size || PyTuple_SetItem(tuple, d, size) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject* fo_py_describe(PyObject* module, PyObject* capsule) {
  (void)module;
  static const char* const dtype_names[] = {
      [FO_F16] = "float16", [FO_BF16] = "bfloat16",
      [FO_F32] = "float32", [FO_F64] = "float64",
      [FO_BOOL] = "bool",   [FO_I32] = "int32",
      [FO_I64] = "int64",   [FO_OTHER_DTYPE] = "another dtype"};
  fo_tensor tensor;
  if (!fo_view(capsule, "an array", &tensor)) return NULL;
  PyObject* shape = fo_tuple_of_sizes(tensor.shape, tensor.ndim);
  PyObject* is_versioned = PyCapsule_IsValid(capsule, "dltensor_versioned") ? Py_True : Py_False;
  return Py_BuildValue("Ns(KL)O", shape, dtype_names[tensor.dtype],
                       (unsigned long long)(uintptr_t)tensor.data, spanned_bytes(&tensor),
                       is_versioned);
}

static PyObject* relabel(PyObject* capsule, uint8_t code) {
  bool read_only = false;
  DLTensor* tensor = open_capsule(capsule, "an array", &read_only);
  if (!tensor) return NULL;
  if (tensor->dtype.bits != 16) {
    return PyErr_Format(PyExc_TypeError, "an array has %d-bit items: expected 16",
                        tensor->dtype.bits);
  }
  tensor->dtype.code = code;
  Py_RETURN_NONE;
}

PyObject* fo_py_label_as_bfloat16(PyObject* module, PyObject* capsule) {
  (void)module;
  return relabel(capsule, kDLBfloat);
}

PyObject* fo_py_label_as_uint16(PyObject* module, PyObject* capsule) {
  (void)module;
  return relabel(capsule, kDLUInt);
}
