"""Autograd for the calls that the shortcuts in csrc/python take, with the least Python possible."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _C
from fusedops._spec.slices import Scores
from fusedops._spec.tokens import Tokens

from .base import private
from .logits.passes import Upstream
from .ops.slices import logsumexp, softmax
from .ops.slices.scores import Factor
from .ops.tokens import operators as tokens


class FusedLogsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, keepdim: bool) -> Any:
        ctx.save_for_backward(input)
        ctx.dim = dim
        return _C.try_logsumexp(input, dim, keepdim)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (input,) = ctx.saved_tensors
        result = (
            None if is_dynamo_compiling() else _C.try_logsumexp_backward(input, upstream, ctx.dim)
        )
        if result is None:
            dims, factor = [ctx.dim % input.ndim], Factor(None, 1.0, input.dtype)
            result = logsumexp.gradient(
                logsumexp.Backward(Scores(input), dims, None, upstream, factor)
            )
        return result, None, None


def _from_result(ctx: Any, upstream: Tensor, shortcut: Callable[..., Any], log: bool) -> Any:
    (output,) = ctx.saved_tensors
    result = None if is_dynamo_compiling() else shortcut(output, upstream, ctx.dim)
    if result is None:
        dims, factor = [ctx.dim % output.ndim], Factor(None, 1.0, output.dtype)
        result = softmax.gradient(softmax.Backward(output, None, dims, log, upstream, factor))
    return result


class FusedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Any:
        output = _C.try_softmax(input, dim)
        ctx.save_for_backward(output)
        ctx.dim = dim
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _from_result(ctx, upstream, _C.try_softmax_backward, False), None


class FusedLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Any:
        output = _C.try_log_softmax(input, dim)
        ctx.save_for_backward(output)
        ctx.dim = dim
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _from_result(ctx, upstream, _C.try_log_softmax_backward, True), None


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Tensor, ignore_index: int, form: int) -> Any:
        loss, stats, divisor = _C.try_cross_entropy(input, target, ignore_index, form, True)
        ctx.save_for_backward(input, target, stats, divisor)
        ctx.options = ignore_index, form
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        (input, target, stats, divisor), (ignore_index, form) = ctx.saved_tensors, ctx.options
        result = torch.empty_like(input)
        if is_dynamo_compiling() or not _C.try_cross_entropy_backward(
            input, target, ignore_index, form, upstream, stats, divisor, result
        ):
            plain = Tokens(target, None, None, None, None, 1.0, 0.0, form, ignore_index, 0.0, 0.0)
            call = tokens.Backward(input, 1, plain, Upstream(stats, divisor, upstream), True, False)
            result = tokens.gradient(call).logits
        return result, None, None, None


# The shortcuts have ruled out torch.func.
APPLIES = {
    "logsumexp": private.bare_apply(FusedLogsumexp),
    "softmax": private.bare_apply(FusedSoftmax),
    "log_softmax": private.bare_apply(FusedLogSoftmax),
    "cross_entropy": private.bare_apply(FusedCrossEntropy),
}
