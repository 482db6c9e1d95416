// The arguments of a function that takes (allocator, stream, first array, ...).
#ifndef FUSEDOPS_PYTHON_READER_H
#define FUSEDOPS_PYTHON_READER_H

#include "python/binding.h"

enum { MOST_VIEWS = FO_OPERANDS + 2 };

// Takes the arguments one by one. After a failure it takes no more, so callers check once.
typedef struct {
  PyObject* const* args;
  Py_ssize_t next;
  bool failed;
  int viewed;
  fo_tensor views[MOST_VIEWS];
} reader;

static inline void start_reading(reader* r, PyObject* const* args, Py_ssize_t count,
                                 Py_ssize_t wanted) {
  r->args = args;
  r->next = 2;
  r->failed = !fo_expect_arguments(count, wanted);
  r->viewed = 0;
}

static inline const fo_tensor* take_tensor(reader* r, const char* name) {
  fo_tensor* tensor = &r->views[r->viewed++];
  r->failed = r->failed || !fo_view(r->args[r->next++], name, tensor);
  return tensor;
}

static inline const fo_tensor* take_optional(reader* r, const char* name) {
  if (!r->failed && r->args[r->next] != Py_None) return take_tensor(r, name);
  ++r->next;
  return NULL;
}

static inline double take_number(reader* r) {
  if (r->failed) return 0;
  const double number = PyFloat_AsDouble(r->args[r->next++]);
  r->failed = PyErr_Occurred() != NULL;
  return number;
}

static inline int64_t take_integer(reader* r) {
  if (r->failed) return 0;
  const int64_t integer = PyLong_AsLongLong(r->args[r->next++]);
  r->failed = PyErr_Occurred() != NULL;
  return integer;
}

static inline bool take_flag(reader* r) { return !r->failed && r->args[r->next++] == Py_True; }

static inline bool open_host(const reader* r, fo_py_host* host) {
  return !r->failed && fo_open_host(host, r->args[0], r->args[1], r->args[2], r->views[0].device);
}

static inline PyObject* finish(fo_py_host* host, bool succeeded) {
  return fo_close_host(host, succeeded) ? Py_NewRef(Py_None) : NULL;
}

#endif
