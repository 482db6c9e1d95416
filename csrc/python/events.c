// CUDA events for fusedops/_arrays/in_flight.py: see fusedops/_C.pyi.
#include "core/events.h"

#include "python/binding.h"

#ifdef FO_CUDA_ARCHITECTURES
static const char EVENT[] = "fusedops.event";

static void destroy(PyObject* capsule) {
  fo_event* event = PyCapsule_GetPointer(capsule, EVENT);
  fo_cuda_destroy_event(*event);
  PyMem_Free(event);
}

static PyObject* wrap(fo_event event) {
  fo_event* kept = PyMem_Malloc(sizeof *kept);
  PyObject* capsule = kept ? PyCapsule_New(kept, EVENT, destroy) : PyErr_NoMemory();
  if (kept) *kept = event;
  if (capsule) return capsule;
  fo_cuda_destroy_event(event);
  PyMem_Free(kept);
  return NULL;
}

// (device, stream)
FO_FASTCALL(fo_py_record_event) {
  (void)module;
  if (!fo_expect_arguments(count, 2)) return NULL;
  const int device = (int)PyLong_AsLong(args[0]);
  void* stream = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(args[1]);
  if (PyErr_Occurred()) return NULL;
  fo_event event;
  fo_error error;
  // Recording blocks while the stream's queue is full.
  PyThreadState* thread = PyEval_SaveThread();
  const bool recorded = fo_cuda_record_event(device, stream, &event, &error);
  PyEval_RestoreThread(thread);
  if (recorded) return event.handle ? wrap(event) : Py_NewRef(Py_None);
  fo_raise(&error);
  return NULL;
}

PyObject* fo_py_event_has_ended(PyObject* module, PyObject* capsule) {
  (void)module;
  const fo_event* event = PyCapsule_GetPointer(capsule, EVENT);
  return event ? PyBool_FromLong(fo_cuda_event_has_ended(*event, false)) : NULL;
}

PyObject* fo_py_wait_for_event(PyObject* module, PyObject* capsule) {
  (void)module;
  const fo_event* event = PyCapsule_GetPointer(capsule, EVENT);
  if (!event) return NULL;
  PyThreadState* thread = PyEval_SaveThread();
  fo_cuda_event_has_ended(*event, true);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

PyObject* fo_py_ignore_captures(PyObject* module, PyObject* number) {
  (void)module;
  const int device = (int)PyLong_AsLong(number);
  if (PyErr_Occurred()) return NULL;
  fo_cuda_ignore_captures(device);
  Py_RETURN_NONE;
}

PyObject* fo_py_memory_bytes(PyObject* module, PyObject* number) {
  (void)module;
  const int device = (int)PyLong_AsLong(number);
  if (PyErr_Occurred()) return NULL;
  size_t bytes = 0;
  fo_error error;
  if (fo_cuda_memory_bytes(device, &bytes, &error)) return PyLong_FromSize_t(bytes);
  fo_raise(&error);
  return NULL;
}
#endif
