"""What the slice operators share about input * scale + bias."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec.arguments import Shape
from fusedops._spec.slices import Scores
from fusedops._torch.base import tensors
from fusedops._torch.base.batching import aligned
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import KERNEL_DTYPES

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
