"""The front end of linear_cross_entropy and linear_token_logprobs for tensors."""

from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec.arguments import check_shape
from fusedops._spec.tokens import Tokens, check_range, is_loss, is_reduced
from fusedops._torch.base import private, tensors
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.logits import checks as token_checks
from fusedops._torch.logits import composed as composed_tokens
from fusedops._torch.logits.passes import stats_dtype
from fusedops._torch.ops.tokens.front_end import from_logits

from . import flops
from .operators import forward


def _product_dtype(operands: dict[str, Tensor]) -> torch.dtype:
    input = operands["input"]
    is_cast = token_checks.is_autocasting(input)

    def dtype_of(operand: Tensor) -> torch.dtype:
        if is_cast and operand.is_floating_point() and operand.dtype != torch.float64:
            return torch.get_autocast_dtype(input.device.type)
        return operand.dtype

    for name, operand in operands.items():
        if dtype_of(operand) != dtype_of(input):
            raise RuntimeError(
                f"{name} has dtype {operand.dtype}: expected {input.dtype}, as input"
            )
    return dtype_of(input)


def _counted_rows(tokens: Tokens, is_metered: bool) -> Tensor | None:
    """None where the count can't be waited for: the result is the same with every row."""
    target: Tensor = tokens.indices
    if private.are_transforms_active():
        return None
    if not torch.compiler.is_compiling():
        # Counting flops must not change their number.
        is_plain = is_metered and type(target) is Tensor and not target.is_meta
        if not (is_plain or _C.is_direct(target)):
            return None
        if target.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
    return (target != tokens.ignore_index).flatten().nonzero()[:, 0]


def _logits_with_extra_dims(input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's weight of (classes, *dims, hidden), which scores several places for each token."""
    check_shape("input", input.shape, (len(input), linear_weight.shape[-1]))
    if bias is not None:
        check_shape("linear_bias", bias.shape, tuple(linear_weight.shape[:-1]))
        bias = bias.flatten()
    logits = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
    return logits.view(len(input), *linear_weight.shape[:-1])


def from_head(
    input: Tensor,
    linear_weight: Any,
    bias: Any,
    limit: int,
    tokens: Tokens,
    dtype: Any,
    check_targets: bool,
    skip_ignored: bool,
    out: Any,
) -> Any:
    operands = {"input": input, "linear_weight": linear_weight}
    if bias is not None:
        operands["linear_bias"] = bias
    for name, operand in operands.items():
        tensors.check_tensor(name, operand, "input", input)
    product_dtype = _product_dtype(operands)
    if is_loss(tokens.form) and linear_weight.ndim > 2 and input.ndim > 0:
        logits = _logits_with_extra_dims(input, linear_weight, bias)
        return from_logits(logits, tokens, dtype, check_targets, out)
    _token_shapes.check_head(input.shape, linear_weight.shape, None if bias is None else bias.shape)
    dtype = token_checks.result_dtype(product_dtype, input, tokens.form, dtype, out)
    shape = (*input.shape[:-1], linear_weight.shape[0])
    is_split = tensors.is_dtensor(*operands.values(), *tokens[:3])
    tokens = token_checks.checked(
        tokens, input, shape, len(shape) - 1, dtype, check_targets and not is_split
    )
    check_range(tokens, torch.float64 in (stats_dtype(dtype, input), tokens.indices.dtype))
    if tokens.indices.is_floating_point():
        logits = torch.nn.functional.linear(input, linear_weight, bias)
        loss = composed_tokens.soft_loss(logits, -1, tokens, dtype)
        return token_checks.delivered([loss], tokens.form, out)

    if is_split:
        given = (input, linear_weight, bias, limit), tokens, dtype, check_targets, skip_ignored
        return token_checks.delivered(
            tensors.on_dtensors().from_head(from_head, *given), tokens.form, out
        )

    has_kernel = dtype in KERNEL_DTYPES and tensors.has_kernel(list(operands.values()))
    operator = forward if has_kernel else forward.composed
    is_metered = flops.join_counters()
    rows = _counted_rows(tokens, is_metered) if skip_ignored else None
    needs = [
        each is not None and tensors.needs_gradient([each])
        for each in (input, linear_weight, bias, tokens.scale)
    ]

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        # An exported program may never run backward.
        forms = is_reduced(tokens.form) and not private.is_exporting()
        head = input, linear_weight, bias, rows, product_dtype, limit
        return operator(*head, *tokens, dtype, any(needs), *[forms and need for need in needs[:3]])

    return token_checks.delivered(token_checks.results_of(run, tokens, dtype), tokens.form, out)
