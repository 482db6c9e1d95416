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
PyObject* fo_tuple_of_sizes(const int64_t* sizes, int count);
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
// shortcuts/slices.c a call on plain arrays, whole.
#define FO_DECLARE_SLICE_BINDINGS(name, ...) \
  FO_FASTCALL(fo_py_##name);                 \
  FO_FASTCALL(fo_py_try_##name);
FO_SLICE_OPERATORS(FO_DECLARE_SLICE_BINDINGS)
FO_FASTCALL(fo_py_logsumexp_backward_sums);
FO_FASTCALL(fo_py_softmax_backward_sums);

// Up to this length, backward finds a slice's maximum and sum again for less than storing them.
// Across memory, only what a thread holds in registers is as cheap to sum again.
enum { FO_LONGEST_RECOMPUTED = 128, FO_LONGEST_RECOMPUTED_ACROSS = 16 };

// merge.c
FO_FASTCALL(fo_py_merge_attention);
FO_FASTCALL(fo_py_merge_attention_backward);

// tokens.c
FO_FASTCALL(fo_py_tokens_forward);
FO_FASTCALL(fo_py_tokens_partial);
FO_FASTCALL(fo_py_tokens_finish);
FO_FASTCALL(fo_py_tokens_backward);
FO_FASTCALL(fo_py_check_indices);

// soft.c
FO_FASTCALL(fo_py_soft_loss);
FO_FASTCALL(fo_py_soft_loss_backward);

// linear.c
FO_FASTCALL(fo_py_linear_workspace);
FO_FASTCALL(fo_py_has_fused_head);
FO_FASTCALL(fo_py_linear);
FO_FASTCALL(fo_py_linear_rescale);
FO_FASTCALL(fo_py_linear_soft_workspace);
FO_FASTCALL(fo_py_linear_soft);
PyObject* fo_py_plan_chunks(PyObject* module, PyObject* args, PyObject* keywords);
PyObject* fo_py_watch_products(PyObject* module, PyObject* callback);

// events.c, in a build with CUDA.
FO_FASTCALL(fo_py_record_event);
PyObject* fo_py_event_has_ended(PyObject* module, PyObject* capsule);
PyObject* fo_py_wait_for_event(PyObject* module, PyObject* capsule);
PyObject* fo_py_ignore_captures(PyObject* module, PyObject* number);
PyObject* fo_py_memory_bytes(PyObject* module, PyObject* number);

// shortcuts/
PyObject* fo_py_bind_torch(PyObject* module, PyObject* args, PyObject* keywords);
FO_FASTCALL(fo_py_bind_numpy);
FO_FASTCALL(fo_py_is_direct);
FO_FASTCALL(fo_py_fill_node);
FO_FASTCALL(fo_py_try_merge_attention);
FO_FASTCALL(fo_py_try_merge_attention_backward);
FO_FASTCALL(fo_py_try_cross_entropy);
FO_FASTCALL(fo_py_try_token_logprobs);
FO_FASTCALL(fo_py_try_tokens_backward);
FO_FASTCALL(fo_py_try_divergence);
FO_FASTCALL(fo_py_try_soft_loss_backward);
FO_FASTCALL(fo_py_try_linear_cross_entropy);
FO_FASTCALL(fo_py_try_linear_token_logprobs);
FO_FASTCALL(fo_py_try_linear_tokens_backward);

// overrides.c: for tests and tuning.
bool fo_add_plan_names(PyObject* module);
PyObject* fo_py_override(PyObject* module, PyObject* args, PyObject* keywords);
PyObject* fo_py_instruction_sets(PyObject* module, PyObject* unused);
PyObject* fo_py_last_plan(PyObject* module, PyObject* unused);

#endif
