"""The slice operators in PyTorch's own terms, for the inputs and derivatives that have no kernel.

Each takes the arguments of the operator with its name, and keeps its special values.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    """The dtype of the arithmetic, for a result of `dtype`."""
    dtypes = [dtype, *[tensor.dtype for tensor in tensors if tensor is not None]]
    wide = torch.float64 in dtypes or torch.complex128 in dtypes
    if dtype.is_complex:
        return torch.complex128 if wide else torch.complex64
    return torch.float64 if wide else torch.float32


def _masked(values: Tensor, mask: Tensor | None, fill: float) -> Tensor:
    return values if mask is None else torch.where(mask, values, fill)


def _scores(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    working = working_dtype(dtype, input, scale, bias)
    # Masked before the product, or a masked-out NaN would reach the other factor's gradient.
    scores = _masked(input.to(working), mask, 0)
    if scale is not None:
        factor = _masked(scale.to(working), mask, 0)
        infinite = scores.isinf()
        finite_part = torch.where(infinite, 0, scores) * factor
        scores = torch.where(infinite, (scores * factor).detach(), finite_part)
    elif number != 1:
        scores = scores * number
    if bias is not None:
        scores = scores + bias.to(working)
    return _masked(scores, mask, -math.inf)


def _sum(values: Tensor, dims: Sequence[int]) -> Tensor:
    return values.sum(list(dims), keepdim=True) if dims else values


def _shift(scores: Tensor, dims: Sequence[int]) -> Tensor:
    """Each slice's maximum where that is finite, else 0."""
    real = scores.detach().real
    if not dims:
        top = real
    elif real.numel() == 0:
        top = _sum(real, dims)
    else:
        top = real.amax(list(dims), keepdim=True)
    return torch.where(top.isfinite(), top, 0)


def _times(gradient: Tensor, factor: Tensor | None, number: float, mask: Tensor | None) -> Tensor:
    if factor is not None:
        factor = factor.to(gradient.dtype)
        gradient = gradient * torch.where((gradient == 0) & ~factor.isfinite(), 0, factor)
    return _masked(gradient * number, mask, 0)


def logsumexp(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    keep_stats: bool,
) -> tuple[Tensor, None]:
    scores = _scores(input, scale, number, bias, mask, dtype)
    shift = _shift(scores, dims)
    total = _sum((scores - shift).exp(), dims)
    empty = total == 0
    result = torch.where(empty, -math.inf, torch.where(empty, 1, total).log() + shift).to(dtype)
    return (result if keepdim or not dims else result.squeeze(list(dims))), None


def logsumexp_backward(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    stats: Tensor | None,
    upstream: Tensor,
    factor: Tensor | None,
    factor_number: float,
    dtype: torch.dtype,
) -> Tensor:
    scores = _scores(input, scale, number, bias, mask, upstream.dtype)
    terms = (scores - _shift(scores, dims)).exp()
    total = _sum(terms, dims)
    empty = total == 0
    weight = torch.where(empty, 0, upstream.reshape(total.shape)) / torch.where(empty, 1, total)
    return _times(terms * weight, factor, factor_number, mask).to(dtype)


def softmax(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    log: bool,
    dtype: torch.dtype,
) -> Tensor:
    scores = _scores(input, scale, number, bias, mask, dtype)
    if mask is not None:
        emptied = _sum(mask.expand(scores.shape), dims) == 0
        scores = torch.where(emptied, 0, scores)
    normalise = torch.log_softmax if log else torch.softmax
    result = normalise(scores, dims[0]) if dims else normalise(scores[..., None], -1)[..., 0]
    return _masked(result, mask, -math.inf if log else 0).to(dtype)


def softmax_backward(
    result: Tensor,
    mask: Tensor | None,
    dims: Sequence[int],
    log: bool,
    upstream: Tensor,
    factor: Tensor | None,
    factor_number: float,
    dtype: torch.dtype,
) -> Tensor:
    working = working_dtype(dtype, result)
    result, upstream = result.to(working), _masked(upstream.to(working), mask, 0)
    if log:
        gradient = upstream - result.exp() * _sum(upstream, dims)
    else:
        gradient = result * (upstream - _sum(upstream * result, dims))
    return _times(gradient, factor, factor_number, mask).to(dtype)
