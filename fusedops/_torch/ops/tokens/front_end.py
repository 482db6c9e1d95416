"""The front end of cross_entropy and token_logprobs for tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec.token_shapes import class_dim
from fusedops._spec.tokens import FORMS, Tokens
from fusedops._torch.base import tensors
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.logits import checks

from .operators import Forward, forward_for


class Request(NamedTuple):
    logits: Tensor
    dim: int  # of the classes
    tokens: Tokens
    dtype: torch.dtype  # the results'


def checked(logits: Tensor, tokens: Tokens, dtype: Any, out: Any) -> Request:
    form = FORMS[tokens.form]
    tensors.check_tensor(form.logits_name, logits, form.logits_name, logits)
    shape = tuple(logits.shape)
    dim = class_dim(shape, form)
    dtype = checks.result_dtype(logits.dtype, logits, form, dtype, out)
    return Request(logits, dim, checks.checked(tokens, logits, shape, dim, dtype), dtype)


def run(request: Request, check_targets: bool = False) -> Any:
    logits, dim, tokens, dtype = request
    if check_targets:
        tokens = checks.in_range(tokens, logits.shape[dim])
    has_kernel = dtype in KERNEL_DTYPES and tensors.has_kernel([logits])
    operator = forward_for(tokens) if has_kernel else forward_for(tokens).composed
    floats = [each for each in (logits, tokens.scale, tokens.token_weight) if each is not None]
    keep_stats = tensors.needs_gradient(floats)

    def results(tokens: Tokens, dtype: torch.dtype) -> Any:
        return operator(Forward(logits, dim, tokens, dtype, keep_stats))

    return checks.results_of(results, tokens, dtype, logits)
