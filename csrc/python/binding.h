// What the extension module's files share.
#ifndef FUSEDOPS_PYTHON_BINDING_H
#define FUSEDOPS_PYTHON_BINDING_H

// First, as Python.h must be.
#include "python/stable_abi.h"

// What the operators ask of a caller.
#include "ops/host.h"

// Functions that return bool have set a Python exception when they return false.

// views.c. `object` is a DLPack capsule, or has DLPack's C exchange table. The view lasts as long
// as the object does.
bool fo_view(PyObject* object, const char* name, fo_tensor* tensor);
bool fo_current_stream(PyObject* object, fo_device device, void** stream);
PyObject* fo_py_describe(PyObject* module, PyObject* capsule);
PyObject* fo_py_label_as_bfloat16(PyObject* module, PyObject* capsule);
PyObject* fo_py_label_as_uint16(PyObject* module, PyObject* capsule);

// host.c: one call's link to its framework.
typedef struct {
  fo_host host;
  fo_error error;
  PyObject* allocator;  // allocator(like, bytes) gives something that fo_view takes; borrowed
  PyObject* like;
  PyObject* workspace;
  PyThreadState* thread;
} fo_py_host;

extern fo_overrides fo_py_overrides;

// `stream` is an int, or None for the current stream of `like`. `allocator` may be None.
bool fo_open_host(fo_py_host* host, PyObject* allocator, PyObject* stream, PyObject* like,
                  fo_device device);
bool fo_close_host(fo_py_host* host, bool succeeded);
void fo_raise(const fo_error* error);
bool fo_expect_arguments(Py_ssize_t given, Py_ssize_t wanted);

#define FO_FASTCALL(name) PyObject* name(PyObject* module, PyObject* const* args, Py_ssize_t count)

// For each slice operator, slices.c has the call on memory that Python has allocated, and
// shortcuts.c the commonest call on a PyTorch tensor, whole. None from a shortcut means: take the
// long way.
#define FO_DECLARE_SLICE_BINDINGS(name, ...) \
  FO_FASTCALL(fo_py_##name);                 \
  FO_FASTCALL(fo_py_try_##name);
FO_SLICE_OPERATORS(FO_DECLARE_SLICE_BINDINGS)

// merge.c
FO_FASTCALL(fo_py_merge_attention);
FO_FASTCALL(fo_py_merge_attention_backward);
FO_FASTCALL(fo_py_try_merge_attention);

// tokens.c
FO_FASTCALL(fo_py_tokens_forward);
FO_FASTCALL(fo_py_tokens_partial);
FO_FASTCALL(fo_py_tokens_finish);
FO_FASTCALL(fo_py_tokens_backward);
FO_FASTCALL(fo_py_check_indices);

// linear.c
FO_FASTCALL(fo_py_linear_workspace);
FO_FASTCALL(fo_py_linear);
FO_FASTCALL(fo_py_linear_rescale);
PyObject* fo_py_plan_chunks(PyObject* module, PyObject* args, PyObject* keywords);
PyObject* fo_py_watch_products(PyObject* module, PyObject* callback);

// events.c, in a build with CUDA.
FO_FASTCALL(fo_py_record_event);
PyObject* fo_py_event_has_ended(PyObject* module, PyObject* capsule);
PyObject* fo_py_wait_for_event(PyObject* module, PyObject* capsule);
PyObject* fo_py_ignore_captures(PyObject* module, PyObject* number);
PyObject* fo_py_memory_bytes(PyObject* module, PyObject* number);

// pytorch.c: what is known of PyTorch, all of it handed over by fusedops._torch.
PyObject* fo_py_bind_torch(PyObject* module, PyObject* args, PyObject* keywords);
FO_FASTCALL(fo_py_is_direct);
// Views a tensor unless a call on it needs more from PyTorch than memory and a backward function.
typedef enum { FO_DECLINED, FO_PLAIN, FO_NEEDS_GRADIENT } fo_shortcut;
fo_shortcut fo_view_for_shortcut(PyObject* object, fo_tensor* tensor);
bool fo_view_indices_for_shortcut(PyObject* object, fo_tensor* tensor);
// Each runs a shortcut again inside its autograd.Function, on the same arguments. A slice operator
// that has none declines.
PyObject* fo_apply_loss_with_gradient(PyObject* const* args);
PyObject* fo_apply_with_gradient(const fo_slice_operator* op, PyObject* const* args);
// A new contiguous tensor with the shape, dtype and device that `result` names, which views it.
PyObject* fo_new_torch_tensor(fo_tensor* result);
PyObject* fo_torch_workspace_allocator(void);

// loss_shortcuts.c
FO_FASTCALL(fo_py_try_cross_entropy);
FO_FASTCALL(fo_py_try_cross_entropy_backward);

// overrides.c: for tests and tuning.
bool fo_add_plan_names(PyObject* module);
PyObject* fo_py_override(PyObject* module, PyObject* args, PyObject* keywords);
PyObject* fo_py_instruction_sets(PyObject* module, PyObject* unused);
PyObject* fo_py_last_plan(PyObject* module, PyObject* unused);

#endif
