// What the linear forms' loop leaves to Python, for their bindings and their shortcuts.
#ifndef FUSEDOPS_PYTHON_LINEAR_H
#define FUSEDOPS_PYTHON_LINEAR_H

#include "python/binding.h"

// After Python.h.
#include "ops/linear/linear.h"

// The objects are borrowed.
typedef struct {
  fo_linear_callbacks table;
  const fo_tensor* views;   // that a callback's matrix may lie in
  PyObject* const* arrays;  // one for each of those
  PyObject *multiply, *gather, *sum;
} fo_py_callbacks;

// The caller adds the functions that its call may need.
fo_py_callbacks fo_callbacks_over(const fo_tensor* views, PyObject* const* arrays);

#endif
