// A call on plain arrays, from its arguments to its results without returning to Python.
//
// A shortcut takes a call whole, or declines it and returns None. It words no error: whatever the
// operator's own checks refuse is declined too, and the front end in Python then says why.
#ifndef FUSEDOPS_PYTHON_SHORTCUTS_SHORTCUT_H
#define FUSEDOPS_PYTHON_SHORTCUTS_SHORTCUT_H

#include "python/shortcuts/library.h"

enum { FO_USUAL_ARRAYS = 20 };

// Once it has declined or failed, its steps do nothing and give null, so callers check seldom.
typedef struct {
  fo_py_host host;
  enum { FO_TAKEN, FO_DECLINED, FO_FAILED } standing;
  const fo_library* library;
  // The operands and the new arrays, in the order of their coming. Each object is held.
  Py_ssize_t count;
  fo_tensor* views;
  PyObject** objects;
  fo_tensor usual_views[FO_USUAL_ARRAYS];
  PyObject* usual_objects[FO_USUAL_ARRAYS];
} fo_shortcut;

// `first` holds floats, and settles the library and the device. Its view is `views[0]`. The call
// has up to `most` arrays. Whatever this returns, fo_close_shortcut follows.
bool fo_open_shortcut(fo_shortcut* s, PyObject* first, Py_ssize_t most);
// For backward, which it declines if that is to be recorded.
bool fo_open_backward(fo_shortcut* s, PyObject* first, Py_ssize_t most);
// Takes `answer`, and gives what the shortcut returns.
PyObject* fo_close_shortcut(fo_shortcut* s, PyObject* answer);

static inline bool fo_is_taken(const fo_shortcut* s) { return s->standing == FO_TAKEN; }

// Declines unless it holds. Returns whether the call is still taken.
static inline bool fo_take_if(fo_shortcut* s, bool holds) {
  if (!holds && fo_is_taken(s)) s->standing = FO_DECLINED;
  return fo_is_taken(s);
}

// Arguments. None gives null, 0 or the default.
const fo_tensor* fo_operand(fo_shortcut* s, PyObject* object);
const fo_tensor* fo_floats(fo_shortcut* s, PyObject* object);
fo_dtype fo_float_dtype(fo_shortcut* s, PyObject* dtype, fo_dtype by_default);
// These two decline None as well.
double fo_number(fo_shortcut* s, PyObject* object);
int64_t fo_integer(fo_shortcut* s, PyObject* object);
bool fo_flag(fo_shortcut* s, PyObject* object);
static inline bool fo_is_number(PyObject* object) {
  return PyLong_CheckExact(object) || PyFloat_Check(object);
}

// Whether autograd wants this operand's gradient. It may be null.
bool fo_is_tracked(const fo_shortcut* s, const fo_tensor* operand);
bool fo_is_autocasting(const fo_shortcut* s);
// That of a slice operator's or a merge's result, where the caller names none.
fo_dtype fo_after_autocast(const fo_shortcut* s, fo_dtype dtype);

static inline fo_dtype fo_working_dtype(fo_dtype first, fo_dtype second) {
  return first == FO_F64 || second == FO_F64 ? FO_F64 : FO_F32;
}

// Contiguous, and shaped (fields, *shape), or `shape` alone for no fields.
const fo_tensor* fo_new_fields(fo_shortcut* s, fo_dtype dtype, int fields, const int64_t* shape,
                               int ndim);
static inline const fo_tensor* fo_new_array(fo_shortcut* s, fo_dtype dtype, const int64_t* shape,
                                            int ndim) {
  return fo_new_fields(s, dtype, 0, shape, ndim);
}
static inline const fo_tensor* fo_new_bytes(fo_shortcut* s, int64_t bytes) {
  return fo_new_array(s, FO_OTHER_DTYPE, &bytes, 1);
}
// As torch.empty_like lays it out.
const fo_tensor* fo_new_like(fo_shortcut* s, fo_dtype dtype, const fo_tensor* operand);

// Calls an operator of csrc/ops, whose last two arguments it adds. True if that has run.
#define FO_RUN(s, function, ...) \
  (fo_is_taken(s) && fo_note_outcome(s, function(__VA_ARGS__, &(s)->host.host, &(s)->host.error)))
bool fo_note_outcome(fo_shortcut* s, bool ran);

// New references. A null view stands for None.
PyObject* fo_object_of(const fo_shortcut* s, const fo_tensor* view);
PyObject* fo_objects_of(const fo_shortcut* s, const fo_tensor* const* views, Py_ssize_t count);
#define FO_OBJECTS(s, ...)                                  \
  fo_objects_of(s, (const fo_tensor* const[]){__VA_ARGS__}, \
                sizeof(const fo_tensor* const[]){__VA_ARGS__} / sizeof(const fo_tensor*))

#endif
