// Strided runs of any dtype to and from doubles. No alignment is assumed.
#ifndef FUSEDOPS_CORE_CONVERT_H
#define FUSEDOPS_CORE_CONVERT_H

#include "core/tensor.h"

void fo_read_run(double* values, int count, const char* from, int64_t stride, fo_dtype dtype);

// Rounds once, to nearest even.
void fo_write_run(const double* values, int count, char* to, int64_t stride, fo_dtype dtype);

#endif
