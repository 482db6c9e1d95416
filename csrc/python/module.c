// fusedops._C. Its functions are described in fusedops/_C.pyi.
#include "python/binding.h"

// After Python.h.
#include "core/soft/job.h"

#define METHOD(name, flags) \
  { #name, (PyCFunction)(void (*)(void))fo_py_##name, flags, NULL }

#define SLICE_METHODS(name, ...) METHOD(name, METH_FASTCALL), METHOD(try_##name, METH_FASTCALL),

static PyMethodDef methods[] = {
    FO_SLICE_OPERATORS(SLICE_METHODS)  // each with its shortcut
    METHOD(logsumexp_backward_sums, METH_FASTCALL),
    METHOD(softmax_backward_sums, METH_FASTCALL),
    METHOD(merge_attention, METH_FASTCALL),
    METHOD(merge_attention_backward, METH_FASTCALL),
    METHOD(tokens_forward, METH_FASTCALL),
    METHOD(tokens_partial, METH_FASTCALL),
    METHOD(tokens_finish, METH_FASTCALL),
    METHOD(tokens_backward, METH_FASTCALL),
    METHOD(check_indices, METH_FASTCALL),
    METHOD(soft_loss, METH_FASTCALL),
    METHOD(soft_loss_backward, METH_FASTCALL),
    METHOD(linear_workspace, METH_FASTCALL),
    METHOD(has_fused_head, METH_FASTCALL),
    METHOD(linear, METH_FASTCALL),
    METHOD(linear_rescale, METH_FASTCALL),
    METHOD(linear_soft_workspace, METH_FASTCALL),
    METHOD(linear_soft, METH_FASTCALL),
    METHOD(plan_chunks, METH_VARARGS | METH_KEYWORDS),
    METHOD(watch_products, METH_O),
    METHOD(try_merge_attention, METH_FASTCALL),
    METHOD(try_merge_attention_backward, METH_FASTCALL),
    METHOD(try_cross_entropy, METH_FASTCALL),
    METHOD(try_token_logprobs, METH_FASTCALL),
    METHOD(try_tokens_backward, METH_FASTCALL),
    METHOD(try_divergence, METH_FASTCALL),
    METHOD(try_soft_loss_backward, METH_FASTCALL),
    METHOD(try_linear_cross_entropy, METH_FASTCALL),
    METHOD(try_linear_token_logprobs, METH_FASTCALL),
    METHOD(try_linear_tokens_backward, METH_FASTCALL),
    METHOD(fill_node, METH_FASTCALL),
    METHOD(is_direct, METH_FASTCALL),
    METHOD(bind_torch, METH_VARARGS | METH_KEYWORDS),
    METHOD(bind_numpy, METH_FASTCALL),
    METHOD(describe, METH_O),
    METHOD(label_as_bfloat16, METH_O),
    METHOD(label_as_uint16, METH_O),
#ifdef FO_CUDA_ARCHITECTURES
    METHOD(record_event, METH_FASTCALL),
    METHOD(event_has_ended, METH_O),
    METHOD(wait_for_event, METH_O),
    METHOD(ignore_captures, METH_O),
    METHOD(memory_bytes, METH_O),
#endif
    METHOD(override, METH_VARARGS | METH_KEYWORDS),
    METHOD(instruction_sets, METH_NOARGS),
    METHOD(last_plan, METH_NOARGS),
    {NULL, NULL, 0, NULL},
};

#ifndef FO_CUDA_ARCHITECTURES
#define FO_CUDA_ARCHITECTURES ""
#endif

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fusedops._C", .m_size = -1,
                                 .m_methods = methods};

#define CONSTANT(name) \
  { #name, FO_##name }
#define FORM(name, ...) CONSTANT(name),

static bool add_constants(PyObject* module) {
  static const struct {
    const char* name;
    long value;
  } constants[] = {CONSTANT(PARTIAL_FIELDS),
                   CONSTANT(STAT_EXTRA),
                   CONSTANT(DETAIL_FIELDS),
                   CONSTANT(MOST_UNSORTED_PICKS),
                   CONSTANT(FEW_DIMS),
                   CONSTANT(MAX_DIMS),
                   CONSTANT(ERROR_LAUNCH_SHAPE),
                   CONSTANT(LONGEST_RECOMPUTED),
                   CONSTANT(LONGEST_RECOMPUTED_ACROSS),
                   CONSTANT(STATS_OF_PROBABILITIES),
                   CONSTANT(STATS_OF_TEACHER),
                   FO_TOKEN_FORMS(FORM)};
  for (size_t i = 0; i < sizeof constants / sizeof *constants; ++i) {
    if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0) return false;
  }
  return PyModule_AddStringConstant(module, "CUDA_ARCHITECTURES", FO_CUDA_ARCHITECTURES) == 0;
}

PyMODINIT_FUNC PyInit__C(void) {
  PyObject* module = PyModule_Create(&definition);
  if (module && !(add_constants(module) && fo_add_plan_names(module))) Py_CLEAR(module);
  return module;
}
