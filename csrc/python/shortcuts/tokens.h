// What the shortcuts on logits and on a linear head share.
#ifndef FUSEDOPS_PYTHON_SHORTCUTS_TOKENS_H
#define FUSEDOPS_PYTHON_SHORTCUTS_TOKENS_H

#include "python/shortcuts/node.h"

// After Python.h.
#include "ops/tokens/tokens.h"

// The arguments after the operands. Log-probabilities take the first few: see fusedops/_C.pyi.
enum {
  FO_GIVEN_INDEX,
  FO_GIVEN_FORM,  // `reduction`, or `entropy`
  FO_GIVEN_IGNORE_INDEX,
  FO_GIVEN_SCALE,
  FO_GIVEN_SOFTCAP,
  FO_LOGPROBS_ARGUMENTS,
  FO_GIVEN_WEIGHT = FO_LOGPROBS_ARGUMENTS,
  FO_GIVEN_SMOOTHING,
  FO_GIVEN_Z_LOSS,
  FO_GIVEN_TOKEN_WEIGHT,
  FO_GIVEN_MASK,
  FO_GIVEN_DTYPE,
  FO_LOSS_ARGUMENTS,
};

double fo_finite(fo_shortcut* s, PyObject* object);
fo_token_form fo_read_reduction(fo_shortcut* s, PyObject* name);
fo_token_options fo_read_token_options(fo_shortcut* s, PyObject* const* given, bool is_loss);
fo_dtype fo_loss_dtype(fo_shortcut* s, PyObject* chosen, fo_dtype logits);
// An fp64 one would make all of the arithmetic fp64, on which the front ends differ.
const fo_tensor* fo_constant(fo_shortcut* s, PyObject* object, fo_dtype working);

// soft.c: a whole shortcut.
PyObject* fo_try_probabilities(PyObject* logits, PyObject* const* given);

// What is saved for backward, before the operands.
enum { FO_SAVED_TOKEN_ARRAYS = 7 };
#define FO_SAVED_TOKENS(call)                                                             \
  (call)->index, (call)->class_weight, (call)->scale, (call)->token_weight, (call)->mask, \
      (call)->stats, (call)->divisor

// Fills the rest of a call that has its logits, their dim and the classes, or else zeros, and makes
// its results. `logits` is their dtype, and `shape` the tokens'. Only the operands may be tracked.
bool fo_prepare_tokens(fo_shortcut* s, PyObject* const* given, bool is_loss, fo_dtype logits,
                       const int64_t* shape, int ndim, bool keeps_stats, fo_token_call* call);
// A loss, or the three fields of TokenStats.
PyObject* fo_token_results(const fo_shortcut* s, const fo_token_call* call);
PyObject* fo_token_options_of(const fo_token_call* call);

// The same for backward, from what those gave, and an upstream gradient for each result.
bool fo_restore_tokens(fo_shortcut* s, PyObject* options, PyObject* const* saved,
                       PyObject* const* upstream, Py_ssize_t count, fo_token_call* call);

#endif
