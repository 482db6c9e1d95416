// Failures travel as a kind and one line of text. The binding picks the exception from the kind.
#ifndef FUSEDOPS_CORE_ERROR_H
#define FUSEDOPS_CORE_ERROR_H

#include <stdbool.h>

typedef enum {
  FO_ERROR_ARGUMENT,
  FO_ERROR_DEVICE,
  FO_ERROR_MEMORY,
  FO_ERROR_LAUNCH_SHAPE,  // the device has no room for this plan, though a plainer one may run
  FO_ERROR_HOST,          // a callback failed and has already reported why
  FO_ERROR_INDEX,         // a target is out of range
  FO_ERROR_VALUE,         // a number is
} fo_error_kind;

typedef struct {
  fo_error_kind kind;
  char message[320];
} fo_error;

// Always returns false, so that a check can end in `return fo_fail(...)`.
bool fo_fail(fo_error* error, fo_error_kind kind, const char* format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
