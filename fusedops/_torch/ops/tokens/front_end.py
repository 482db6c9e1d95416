"""The front end of cross_entropy and token_logprobs for tensors."""

from typing import Any

import torch
from torch import Tensor

from fusedops._spec.token_shapes import class_dim
from fusedops._spec.tokens import Tokens, is_loss
from fusedops._torch.base import tensors
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.logits import checks as token_checks
from fusedops._torch.logits import composed as composed_tokens

from .operators import forward


def from_logits(logits: Tensor, tokens: Tokens, dtype: Any, check_targets: bool, out: Any) -> Any:
    name = "input" if is_loss(tokens.form) else "logits"
    tensors.check_tensor(name, logits, name, logits)
    shape = tuple(logits.shape)
    dim = class_dim(shape, tokens.form)
    dtype = token_checks.result_dtype(logits.dtype, logits, tokens.form, dtype, out)
    is_split = tensors.is_dtensor(logits, *tokens[:3])
    tokens = token_checks.checked(tokens, logits, shape, dim, dtype, check_targets and not is_split)
    if tokens.indices.is_floating_point():
        loss = composed_tokens.soft_loss(logits, dim, tokens, dtype)
        return token_checks.delivered([loss], tokens.form, out)

    if is_split:
        given = logits, dim, tokens, dtype, check_targets
        return token_checks.delivered(
            tensors.on_dtensors().from_logits(from_logits, *given), tokens.form, out
        )

    operator = (
        forward if dtype in KERNEL_DTYPES and tensors.has_kernel([logits]) else forward.composed
    )
    keep_stats = tensors.needs_gradient(
        [logits] if tokens.scale is None else [logits, tokens.scale]
    )

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        return operator(logits, dim, *tokens, dtype, keep_stats)

    return token_checks.delivered(token_checks.results_of(run, tokens, dtype), tokens.form, out)
