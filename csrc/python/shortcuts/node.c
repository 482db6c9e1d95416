#include "python/shortcuts/node.h"

// Not among the function's arguments, since PyTorch is slow to see that one is no tensor.
static _Thread_local const fo_node* waiting;

PyObject* fo_record(PyObject* apply, fo_node node) {
  PyObject* recorded = NULL;
  if (node.operands && node.results && node.saved && node.options) {
    const fo_node* outer = waiting;  // a finalizer may make a call of its own
    waiting = &node;
    recorded = PyObject_Call(apply, node.operands, NULL);
    waiting = outer;
  }
  Py_XDECREF(node.operands);
  Py_XDECREF(node.results);
  Py_XDECREF(node.saved);
  Py_XDECREF(node.options);
  return recorded;
}

static bool call_setter(PyObject* setter, PyObject* ctx, PyObject* value) {
  PyObject* none = PyObject_CallFunctionObjArgs(setter, ctx, value, NULL);
  Py_XDECREF(none);
  return none != NULL;
}

// (ctx, *operands)
FO_FASTCALL(fo_py_fill_node) {
  (void)module;
  const fo_node* node = waiting;
  if (!node || count == 0)
    return PyErr_Format(PyExc_RuntimeError, "no results are waiting: expected a shortcut's call");
  const bool filled = call_setter(fo_hooks.save, args[0], node->saved) &&
                      PyObject_SetAttr(args[0], fo_hooks.options, node->options) == 0 &&
                      (node->needs_zeros || call_setter(fo_hooks.materialize, args[0], Py_False));
  return filled ? Py_NewRef(node->results) : NULL;
}

bool fo_unpack(PyObject* tuple, PyObject** items, Py_ssize_t count) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0 || !fo_expect_arguments(size, count)) return false;
  for (Py_ssize_t i = 0; i < count; ++i) items[i] = PyTuple_GetItem(tuple, i);
  return true;
}
