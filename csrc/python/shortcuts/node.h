// Gives a shortcut's finished results their place in autograd's graph, by one of the functions in
// fusedops/_torch/shortcuts.py.
#ifndef FUSEDOPS_PYTHON_SHORTCUTS_NODE_H
#define FUSEDOPS_PYTHON_SHORTCUTS_NODE_H

#include "python/shortcuts/shortcut.h"

// New references, any of which may be null for a failure.
typedef struct {
  PyObject* operands;  // a tuple of those that may get a gradient
  PyObject* results;
  PyObject* saved;    // a tuple of tensors and None
  PyObject* options;  // all else that backward needs
  bool needs_zeros;   // for a result that gets no upstream gradient
} fo_node;

// Takes the references, and gives the results as autograd returns them.
PyObject* fo_record(PyObject* apply, fo_node node);

// The `count` items of a tuple, borrowed. False, with an exception, if it is no such tuple.
bool fo_unpack(PyObject* tuple, PyObject** items, Py_ssize_t count);

#endif
