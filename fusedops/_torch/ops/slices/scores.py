"""What the slice operators share about input * scale + bias: its value and its gradients."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec.arguments import Shape
from fusedops._spec.slices import Scores, shape_of
from fusedops._torch.base import tensors
from fusedops._torch.base.batching import aligned
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.base.operator import Gradients, Needs

SCHEMA = "Tensor input, Tensor? scale, float scale_number, Tensor? bias, Tensor? mask, int[] dims"
FACTOR_SCHEMA = "Tensor upstream, Tensor? factor, float factor_number, ScalarType dtype"


class Request(NamedTuple):
    """A checked call of any slice operator."""

    scores: Scores
    shape: Shape  # the scores'
    dims: list[int]
    keepdim: bool
    dtype: torch.dtype  # the result's
    floats: list[Tensor]  # the operands that were given as tensors, but for the mask

    def has_kernel(self) -> bool:
        return self.dtype in KERNEL_DTYPES and tensors.has_kernel(self.floats)


class Factor(NamedTuple):
    """What a backward operator multiplies the scores' gradient by, and the dtype that it gives."""

    tensor: Any
    number: float
    dtype: torch.dtype


def masked(values: Tensor, mask: Tensor | None, fill: float) -> Tensor:
    return values if mask is None else torch.where(mask, values, fill)


def arithmetic_dtype(scores: Scores, dtype: torch.dtype) -> torch.dtype:
    return working_dtype(dtype, scores.input, scores.scale, scores.bias)


def composed_scores(scores: Scores, dtype: torch.dtype) -> Tensor:
    """For a result of `dtype`, with the kernels' special values."""
    input, scale, number, bias, mask = scores
    working = arithmetic_dtype(scores, dtype)
    # Masked before the product, or a masked-out NaN would reach the other factor's gradient.
    values = masked(input.to(working), mask, 0)
    if scale is not None:
        factor = masked(scale.to(working), mask, 0)
        # An infinite entry is kept from the scale's derivative, where it would meet a weight of 0.
        infinite = values.isinf()
        finite_part = torch.where(infinite, 0, values) * torch.where(
            infinite & factor.isinf(), 0, factor
        )
        values = finite_part + torch.where(infinite, values * factor.detach(), 0)
    elif number != 1:
        values = values * number
    if bias is not None:
        values = values + bias.to(working)
    return masked(values, mask, -math.inf)


def composed_product(gradient: Tensor, factor: Factor, mask: Tensor | None) -> Tensor:
    if factor.tensor is not None:
        tensor = factor.tensor.to(gradient.dtype)
        gradient = gradient * torch.where((gradient == 0) & ~tensor.isfinite(), 0, tensor)
    return masked(gradient * factor.number, mask, 0).to(factor.dtype)


def after_batch(dims: list[int]) -> list[int]:
    return [dim + 1 for dim in dims]


def aligned_scores(scores: Scores, factor: Tensor | None = None) -> tuple[Scores, Any]:
    """Under vmap, with the batch first."""
    input, scale, number, bias, mask = scores
    input, scale, bias, mask, factor = aligned(input, scale, bias, mask, factor)
    return Scores(input, scale, number, bias, mask), factor


def remember_operands(ctx: Any, scores: Scores, dims: list[int]) -> None:
    input, scale, ctx.scale_number, bias, _ = scores
    ctx.dims, ctx.shape = dims, shape_of(scores)
    ctx.operands = {
        "input": (input.shape, input.dtype),
        "scale": None if scale is None else (scale.shape, scale.dtype),
        "bias": None if bias is None else (bias.shape, bias.dtype),
    }


def operand_gradients(
    ctx: Any,
    needs: Needs,
    input: Tensor | None,
    scale: Tensor | None,
    upstream: Tensor,
    gradient_times: Callable[[Factor], Tensor],
) -> Gradients:
    """`gradient_times` gives the scores' gradient times a factor, in the broadcast shape.

    A broadcast operand's is summed from it in full precision, and freed before the next.
    """
    has_fp64 = any(each is not None and each[1] == torch.float64 for each in ctx.operands.values())
    working = torch.float64 if has_fp64 else working_dtype(torch.float32, upstream)

    def gradient_of(operand: str, factor: Tensor | None, number: float) -> Tensor:
        shape, dtype = ctx.operands[operand]
        if shape == ctx.shape:
            return gradient_times(Factor(factor, number, dtype))
        return gradient_times(Factor(factor, number, working)).sum_to_size(shape).to(dtype)

    to_scale = gradient_of("scale", input, 1.0) if needs["scale"] else None
    to_input = gradient_of("input", scale, ctx.scale_number) if needs["input"] else None
    to_bias = None
    if needs["bias"]:
        shape, dtype = ctx.operands["bias"]
        unscaled = scale is None and ctx.scale_number == 1
        if (
            to_input is not None
            and unscaled
            and to_input.shape == ctx.shape
            and to_input.dtype == (dtype if shape == ctx.shape else working)
        ):
            to_bias = to_input.sum_to_size(shape).to(dtype)
        else:
            to_bias = gradient_of("bias", None, 1.0)
    return {"input": to_input, "scale": to_scale, "bias": to_bias}
