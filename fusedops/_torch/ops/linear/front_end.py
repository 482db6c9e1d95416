"""The front end of linear_cross_entropy and linear_token_logprobs for tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import check_shape
from fusedops._spec.linear import STUDENT, Names, check_head
from fusedops._spec.tokens import FORMS, Tokens, check_range
from fusedops._torch.base import private, tensors
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.logits import checks, composed
from fusedops._torch.logits.passes import stats_dtype

from . import ahead, flops
from .loop import Head
from .operators import Forward, Wanted, forward_for


class Linear(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    product_dtype: torch.dtype


class Request(NamedTuple):
    linear: Linear
    tokens: Tokens
    dtype: torch.dtype  # the results'
    workspace_bytes: int
    skip_ignored: bool


def _product_dtype(operands: dict[str, Tensor]) -> torch.dtype:
    input_name, input = next(iter(operands.items()))
    is_cast = checks.is_autocasting(input)

    def dtype_of(operand: Tensor) -> torch.dtype:
        if is_cast and operand.is_floating_point() and operand.dtype != torch.float64:
            return torch.get_autocast_dtype(input.device.type)
        return operand.dtype

    for name, operand in operands.items():
        if dtype_of(operand) != dtype_of(input):
            raise RuntimeError(
                f"{name} has dtype {operand.dtype}: expected {input.dtype}, as {input_name}"
            )
    return dtype_of(input)


def _counted_rows(
    head: Head, tokens: Tokens, dtype: torch.dtype, is_metered: bool
) -> Tensor | None:
    """None where the count can't or needn't be waited for: every row gives the same result."""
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
        if ahead.is_fused(head, tokens, dtype):
            return None
    return (target != tokens.ignore_index).flatten().nonzero()[:, 0]


def checked_linear(input: Tensor, weight: Any, bias: Any, names: Names = STUDENT) -> Linear:
    """All but the shapes."""
    operands = {names.input: input, names.weight: weight}
    if bias is not None:
        operands[names.bias] = bias
    for name, operand in operands.items():
        tensors.check_tensor(name, operand, names.input, input)
    return Linear(input, weight, bias, _product_dtype(operands))


def has_extra_dims(linear: Linear, tokens: Tokens) -> bool:
    """PyTorch's weight of (classes, *dims, hidden), which scores several places for each token."""
    return FORMS[tokens.form].is_loss and linear.weight.ndim > 2 and linear.input.ndim > 0


def with_rounding(
    linear: Linear, tokens: Tokens, dtype: Any, out: Any
) -> tuple[Tokens, torch.dtype]:
    """Also the results' dtype. A caller who asks for a wide one gets unrounded logits."""
    is_chosen = dtype is not None or out is not None
    dtype = checks.result_dtype(linear.product_dtype, linear.input, FORMS[tokens.form], dtype, out)
    return tokens._replace(unrounded=True) if is_chosen and dtype.itemsize > 2 else tokens, dtype


def logits_with_extra_dims(linear: Linear, tokens: Tokens) -> Tensor:
    input, weight, bias, product_dtype = linear
    check_shape("input", input.shape, (len(input), weight.shape[-1]))
    if bias is not None:
        check_shape("linear_bias", bias.shape, tuple(weight.shape[:-1]))
        bias = bias.flatten()
    logits = composed.product(input, weight.flatten(0, -2), bias, product_dtype, tokens)
    return logits.view(len(input), *weight.shape[:-1])


def checked(
    linear: Linear, limit: int, tokens: Tokens, dtype: Any, skip_ignored: bool, out: Any
) -> Request:
    input, weight, bias, _ = linear
    check_head(input.shape, weight.shape, None if bias is None else bias.shape)
    tokens, dtype = with_rounding(linear, tokens, dtype, out)
    logits = (*input.shape[:-1], weight.shape[0])
    tokens = checks.checked(tokens, input, logits, len(logits) - 1, dtype)
    check_range(tokens, torch.float64 in (stats_dtype(dtype, input), tokens.indices.dtype))
    return Request(linear, tokens, dtype, limit, skip_ignored)


def run(request: Request, check_targets: bool = False) -> Any:
    (input, weight, bias, product_dtype), tokens, dtype, limit, skip_ignored = request
    if check_targets:
        tokens = checks.in_range(tokens, weight.shape[0])
    floats = [input, weight] if bias is None else [input, weight, bias]
    has_kernel = dtype in KERNEL_DTYPES and tensors.has_kernel(floats)
    is_metered = flops.join_counters()
    head = Head(input, weight, bias, None, product_dtype, limit)
    if skip_ignored and has_kernel:
        head = head._replace(rows=_counted_rows(head, tokens, dtype, is_metered))
    *needs, of_scale, of_token_weight = [
        each is not None and tensors.needs_gradient([each])
        for each in (input, weight, bias, tokens.scale, tokens.token_weight)
    ]
    keep_stats = any(needs) or of_scale or of_token_weight
    of_input, of_weight, of_bias = needs
    may_work_ahead = has_kernel and not (of_scale or of_token_weight)
    may_keep = may_work_ahead and (of_weight or of_bias)
    may_form_input = may_work_ahead and of_input and not (of_weight or of_bias)

    def results(tokens: Tokens, dtype: torch.dtype) -> Any:
        early = ahead.try_keeping(head, tokens, dtype) if may_keep else None
        if early is not None:
            return early
        # An exported program may never run backward.
        forms = not private.is_exporting() and (
            FORMS[tokens.form].is_reduced
            or (may_form_input and ahead.forms_input(head, tokens, dtype))
        )
        wanted = Wanted(*needs) if forms else Wanted()
        call = Forward(head, tokens, dtype, keep_stats, wanted, forms and of_scale)
        return forward_for(call)(call) if has_kernel else forward_for(call).composed(call)

    return checks.results_of(results, tokens, dtype, input)
