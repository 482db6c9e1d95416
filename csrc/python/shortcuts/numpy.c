// NumPy's arrays, for the shortcuts.
#include "python/shortcuts/library.h"

// Never released: another thread may be inside one of the old ones.
static PyObject *array_type, *capsule_of, *new_array;

static bool is_array(PyObject* object) {
  const PyObject* type = (PyObject*)Py_TYPE(object);
  return type == array_type;
}

// The array, and not the capsule, keeps the memory.
static bool view(PyObject* object, fo_tensor* tensor) {
  if (!is_array(object)) return false;
  PyObject* capsule = PyObject_CallFunctionObjArgs(capsule_of, object, NULL);
  const bool viewed = capsule && fo_view(capsule, "an array", tensor);
  Py_XDECREF(capsule);
  if (!viewed) PyErr_Clear();
  return viewed;
}

static fo_library numpy;

static PyObject* empty(const fo_tensor* like) {
  PyObject* shape = fo_tuple_of_sizes(like->shape, like->ndim);
  PyObject* dtype = PyTuple_GetItem(numpy.dtypes, like->dtype);
  PyObject* array =
      shape && dtype ? PyObject_CallFunctionObjArgs(new_array, shape, dtype, NULL) : NULL;
  Py_XDECREF(shape);
  return array;
}

const fo_library* fo_numpy_for(PyObject* object) { return is_array(object) ? &numpy : NULL; }

FO_FASTCALL(fo_py_bind_numpy) {
  (void)module;
  if (!fo_expect_arguments(count, 4)) return NULL;
  array_type = Py_NewRef(args[0]);
  capsule_of = Py_NewRef(args[1]);
  new_array = Py_NewRef(args[2]);
  numpy = (fo_library){view, empty, Py_NewRef(args[3])};
  Py_RETURN_NONE;
}
