// The options of a loss against soft targets, which its linear form takes too.
#ifndef FUSEDOPS_PYTHON_SOFT_H
#define FUSEDOPS_PYTHON_SOFT_H

#include "python/reader.h"

// After Python.h.
#include "ops/soft/soft.h"

// From a Soft of fusedops/_spec/soft.py.
fo_soft_options fo_read_soft_options(reader* r, PyObject* soft);

#endif
