// Marks in a CUDA stream, which tell when the work before them has ended. Only in a CUDA build.
#ifndef FUSEDOPS_CORE_EVENTS_H
#define FUSEDOPS_CORE_EVENTS_H

#include <stddef.h>

#include "core/error.h"

typedef struct {
  int device;
  void* handle;
} fo_event;

// Leaves the handle null while the stream is being captured, since nothing runs then.
bool fo_cuda_record_event(int device, void* stream, fo_event* event, fo_error* error);
// A device that has failed runs nothing more, so that counts as ended too.
bool fo_cuda_event_has_ended(fo_event event, bool wait);
void fo_cuda_destroy_event(fo_event event);

// From now on, what this thread asks of CUDA can't spoil another thread's graph capture.
void fo_cuda_ignore_captures(int device);

bool fo_cuda_memory_bytes(int device, size_t* bytes, fo_error* error);

#endif
