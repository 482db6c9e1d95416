// Python.h, such that the machine code is the same whichever Python's headers compiled it.
// Py_LIMITED_API alone does not ensure that: in 3.12, Py_RETURN_NONE and its kin take no
// reference, which an older interpreter needs. scripts/check-abi compares such builds.
#ifndef FUSEDOPS_PYTHON_STABLE_ABI_H
#define FUSEDOPS_PYTHON_STABLE_ABI_H

// No PY_SSIZE_T_CLEAN, which 3.13's headers ignore. So a format must not hold a '#'.
#include <Python.h>

// The running interpreter counts every reference, since only it knows which objects are immortal.
#undef Py_NewRef  // leaves the function of that name
#undef Py_XNewRef
#undef Py_INCREF
#undef Py_XINCREF
#undef Py_DECREF
#undef Py_XDECREF
#undef Py_CLEAR
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_INCREF Py_IncRef
#define Py_XINCREF Py_IncRef
#define Py_DECREF Py_DecRef
#define Py_XDECREF Py_DecRef
#define Py_CLEAR(object) fo_clear(&(object))
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

static inline void fo_clear(PyObject** place) {
  PyObject* object = *place;
  *place = NULL;
  Py_DecRef(object);
}

#undef Py_REFCNT
#undef Py_SET_REFCNT
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_RICHCOMPARE
#pragma GCC poison Py_REFCNT Py_SET_REFCNT Py_RETURN_NOTIMPLEMENTED Py_RETURN_RICHCOMPARE

#endif
