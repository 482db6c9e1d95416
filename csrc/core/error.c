#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

bool fo_fail(fo_error* error, fo_error_kind kind, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  error->kind = kind;
  (void)vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return false;
}
