// The arguments of a function that takes (allocator, stream, first array, ...).
#ifndef FUSEDOPS_PYTHON_READER_H
#define FUSEDOPS_PYTHON_READER_H

#include "python/binding.h"

enum { MOST_VIEWS = 32 };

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

// Null after a failure, as is a field.
static inline PyObject* take(reader* r) { return r->failed ? NULL : r->args[r->next++]; }

static inline PyObject* read_field(reader* r, PyObject* record, const char* name,
                                   PyObject** interned) {
  if (r->failed) return NULL;
  if (!*interned) *interned = PyUnicode_InternFromString(name);
  PyObject* value = *interned ? PyObject_GetAttr(record, *interned) : NULL;
  r->failed = !value;
  Py_XDECREF(value);
  return value;
}

// Borrowed from the record, which must store it: a property's value would be gone at once.
#define FIELD(r, record, name)               \
  __extension__({                            \
    static PyObject* interned;               \
    read_field(r, record, #name, &interned); \
  })

static inline const fo_tensor* as_tensor(reader* r, PyObject* value, const char* name) {
  fo_tensor* tensor = &r->views[r->viewed++];
  r->failed = r->failed || !fo_view(value, name, tensor);
  return tensor;
}

static inline const fo_tensor* as_optional(reader* r, PyObject* value, const char* name) {
  return r->failed || value == Py_None ? NULL : as_tensor(r, value, name);
}

static inline double as_number(reader* r, PyObject* value) {
  if (r->failed) return 0;
  const double number = PyFloat_AsDouble(value);
  r->failed = number == -1 && PyErr_Occurred();
  return number;
}

static inline int64_t as_integer(reader* r, PyObject* value) {
  if (r->failed) return 0;
  const int64_t integer = PyLong_AsLongLong(value);
  r->failed = integer == -1 && PyErr_Occurred();
  return integer;
}

static inline const fo_tensor* take_tensor(reader* r, const char* name) {
  return as_tensor(r, take(r), name);
}

static inline const fo_tensor* take_optional(reader* r, const char* name) {
  return as_optional(r, take(r), name);
}

static inline double take_number(reader* r) { return as_number(r, take(r)); }

static inline int64_t take_integer(reader* r) { return as_integer(r, take(r)); }

static inline bool take_flag(reader* r) { return take(r) == Py_True; }

static inline bool open_host(const reader* r, fo_py_host* host) {
  return !r->failed && fo_open_host(host, r->args[0], r->args[1], r->args[2], r->views[0].device);
}

static inline PyObject* finish(fo_py_host* host, bool succeeded) {
  return fo_close_host(host, succeeded) ? Py_NewRef(Py_None) : NULL;
}

#endif
