// Python's records of a call on logits, for the token and the linear bindings: see _C.pyi.
#ifndef FUSEDOPS_PYTHON_TOKENS_H
#define FUSEDOPS_PYTHON_TOKENS_H

#include "python/reader.h"

// After Python.h.
#include "ops/tokens/tokens.h"

// Takes the next three arguments: the tokens, the vocabulary and the results. They fill all of the
// call but the logits, their dim and the gradients. It uses up to 14 of the reader's views.
void fo_take_token_records(reader* r, fo_token_call* call);

fo_token_form fo_as_form(reader* r, PyObject* value);

#endif
