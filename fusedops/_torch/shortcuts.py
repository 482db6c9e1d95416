"""Autograd for the calls that the shortcuts in csrc/python take, with the least Python possible."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _C
from fusedops._spec.tokens import Tokens

from .base import private
from .ops.slices import logsumexp, softmax
from .ops.tokens import operators as token_operators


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
            scores = input, None, 1.0, None, None, [ctx.dim % input.ndim]
            result = logsumexp.gradient(*scores, None, upstream, None, 1.0, input.dtype)
        return result, None, None


class FusedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, log: bool) -> Any:
        output = _C.try_softmax(input, dim, log)
        ctx.save_for_backward(output)
        ctx.options = dim, log
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (output,), (dim, log) = ctx.saved_tensors, ctx.options
        result = (
            None if is_dynamo_compiling() else _C.try_softmax_backward(output, upstream, dim, log)
        )
        if result is None:
            result = softmax.gradient(
                output, None, [dim % output.ndim], log, upstream, None, 1.0, output.dtype
            )
        return result, None, None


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
            tokens = Tokens(target, None, None, 1.0, 0.0, form, ignore_index, 0.0, 0.0)
            result = token_operators.gradient(
                input, 1, *tokens, stats, divisor, upstream, None, None, True, False
            )[0]
        return result, None, None, None


# The shortcuts have ruled out torch.func.
APPLIES = tuple(map(private.bare_apply, (FusedLogsumexp, FusedSoftmax, FusedCrossEntropy)))
