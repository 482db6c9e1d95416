// The operators' callbacks, and their errors as exceptions.
#include "python/binding.h"

fo_overrides fo_py_overrides;

static void* allocate(fo_host* base, size_t bytes) {
  fo_py_host* host = (fo_py_host*)base;
  Py_CLEAR(host->workspace);
  host->workspace = PyObject_CallFunction(host->allocator, "On", host->like, (Py_ssize_t)bytes);
  fo_tensor memory;
  if (!host->workspace || !fo_view(host->workspace, "workspace", &memory)) return NULL;
  if (!memory.data) PyErr_NoMemory();
  return memory.data;
}

static void suspend(fo_host* base) { ((fo_py_host*)base)->thread = PyEval_SaveThread(); }

static void resume(fo_host* base) { PyEval_RestoreThread(((fo_py_host*)base)->thread); }

bool fo_open_host(fo_py_host* host, PyObject* allocator, PyObject* stream, PyObject* like,
                  fo_device device) {
  host->host =
      (fo_host){NULL, allocator == Py_None ? NULL : allocate, suspend, resume, &fo_py_overrides};
  host->allocator = allocator;
  host->like = like;
  host->workspace = NULL;
  if (device.kind != FO_CUDA) return true;
  if (stream == Py_None) return fo_current_stream(like, device, &host->host.stream);
  host->host.stream = PyLong_AsVoidPtr(stream);
  return !PyErr_Occurred();
}

void fo_raise(const fo_error* error) {
  if (error->kind == FO_ERROR_HOST) return;
  PyErr_SetString(error->kind == FO_ERROR_MEMORY  ? PyExc_MemoryError
                  : error->kind == FO_ERROR_INDEX ? PyExc_IndexError
                  : error->kind == FO_ERROR_VALUE ? PyExc_ValueError
                                                  : PyExc_RuntimeError,
                  error->message);
}

bool fo_close_host(fo_py_host* host, bool succeeded) {
  // The framework's allocator is ordered on the stream, so the kernel keeps its workspace.
  Py_XDECREF(host->workspace);
  if (!succeeded) fo_raise(&host->error);
  return succeeded;
}

bool fo_expect_arguments(Py_ssize_t given, Py_ssize_t wanted) {
  if (given != wanted)
    PyErr_Format(PyExc_TypeError, "got %zd arguments: expected %zd", given, wanted);
  return given == wanted;
}
