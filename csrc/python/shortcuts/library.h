// What a shortcut knows of PyTorch and of NumPy, all of it handed over by their front ends.
#ifndef FUSEDOPS_PYTHON_SHORTCUTS_LIBRARY_H
#define FUSEDOPS_PYTHON_SHORTCUTS_LIBRARY_H

#include "python/binding.h"

typedef struct {
  // False, with no exception, unless the object is one of its plain arrays.
  bool (*view)(PyObject* object, fo_tensor* tensor);
  // Contiguous, with the shape, dtype and device that `like` names.
  PyObject* (*empty)(const fo_tensor* like);
  PyObject* dtypes;  // a tuple, by fo_dtype. The last is for bytes.
} fo_library;

// The keywords of bind_torch: see fusedops/_torch/base/hooks.py.
// clang-format off
#define FO_TORCH_HOOKS(X)                                                                      \
  X(tensor_type) X(parameter_type) X(interceptors) X(forward_ad_globals) X(forward_level_name) \
  X(is_grad_enabled) X(is_cuda_autocasting) X(is_cpu_autocasting) X(autocast_dtype)            \
  X(has_saved_tensor_hooks) X(has_storage) X(is_neg) X(current_device) X(allows_tf32)          \
  X(empty_cpu) X(empty_cuda) X(empty_like) X(multiply) X(dtypes) X(save) X(materialize)                               \
  X(apply_tokens) X(apply_soft_loss) X(apply_linear_tokens) X(apply_merge_attention)
// clang-format on

#define FO_HOOK_MEMBER(name) PyObject* name;
#define FO_COUNT_OPERATOR(name, ...) FO_COUNTED_##name,
enum { FO_COUNTED_NONE, FO_SLICE_OPERATORS(FO_COUNT_OPERATOR) FO_SLICE_IDS };

typedef struct {
  FO_TORCH_HOOKS(FO_HOOK_MEMBER)
  PyObject* apply_slices[FO_SLICE_IDS];  // null for an operator that has no autograd.Function
  PyObject *is_meta, *requires_grad, *options;  // the names of those attributes
} fo_torch_hooks;

extern fo_torch_hooks fo_hooks;
extern fo_library fo_torch;

// Each gives its library if the object has the type of its plain arrays, and nobody needs to see
// the call. Else null.
const fo_library* fo_torch_for(PyObject* object);
const fo_library* fo_numpy_for(PyObject* object);

// Takes the reference. A question that fails counts as a yes.
bool fo_is_yes(PyObject* answer);
bool fo_is_current_device(int index);

#endif
