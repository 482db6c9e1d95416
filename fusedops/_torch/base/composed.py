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
        # An infinite entry is kept from the scale's derivative, where it would meet a weight of 0.
        infinite = scores.isinf()
        finite_part = torch.where(infinite, 0, scores) * torch.where(
            infinite & factor.isinf(), 0, factor
        )
        scores = finite_part + torch.where(infinite, scores * factor.detach(), 0)
    elif number != 1:
        scores = scores * number
    if bias is not None:
        scores = scores + bias.to(working)
    return _masked(scores, mask, -math.inf)


def _sum(values: Tensor, dims: Sequence[int]) -> Tensor:
    return values.sum(list(dims), keepdim=True) if dims else values


def _top(scores: Tensor, dims: Sequence[int]) -> Tensor:
    """Each slice's maximum, clamped to the finite range as in the kernels."""
    real = scores.detach().real
    top = real.amax(list(dims), keepdim=True) if dims and real.numel() > 0 else _sum(real, dims)
    largest = torch.finfo(top.dtype).max
    return top.clamp(-largest, largest)


class Exponentials:
    """exp((scores - shift) * rate) and each slice's sum, accurate beside a dominant term.

    An entry that outweighs the rest of its slice is the shift itself, derivatives and all. Its term
    is then the constant 1, and no value or derivative is a difference of two numbers near 1.
    """

    def __init__(self, scores: Tensor, dims: Sequence[int], rate: float = 1.0) -> None:
        top = _top(scores, dims)
        gaps = (scores.detach() - top) * rate
        dominant = (gaps == 0) & (_sum(gaps.real.exp(), dims) < 2)
        self._has_dominant = _sum(dominant, dims) > 0
        leader = _sum(torch.where(dominant, scores, 0), dims)
        self.shift = torch.where(self._has_dominant, leader, top)
        self.exponents = torch.where(dominant, 0, (scores - self.shift) * rate)
        self.terms = self.exponents.exp()
        self._rest = _sum(torch.where(dominant, 0, self.terms), dims)
        self.is_empty = (self._rest == 0) & ~self._has_dominant
        # 1 for an empty slice, to divide by.
        self.total = self._rest + (self._has_dominant | self.is_empty).to(self._rest.dtype)

    def log_total(self) -> Tensor:
        return torch.where(self._has_dominant, self._rest.log1p(), self.total.log())


def _infinite_slope(input: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros, with the derivative by `scale` that `_scores` leaves out of infinite entries.

    As in the kernels, it makes 0 of a gradient of 0 and infinity of any other. Three finite factors
    do that, where one infinite factor would make NaN of the 0.
    """
    input, scale = input.detach().to(dtype), scale.to(dtype)
    largest = torch.finfo(dtype).max
    steep = torch.where(input.isinf(), input.clamp(-largest, largest), 0)
    zeros = torch.where(input.isinf() & scale.isfinite(), scale - scale.detach(), 0)
    return zeros * steep * steep * steep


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
    sums = Exponentials(scores, dims)
    result = torch.where(sums.is_empty, -math.inf, sums.shift + sums.log_total()).to(dtype)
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
    sums = Exponentials(scores, dims)
    weight = torch.where(sums.is_empty, 0, upstream.reshape(sums.total.shape)) / sums.total
    return _times(sums.terms * weight, factor, factor_number, mask).to(dtype)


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
    sums = Exponentials(scores, dims)
    # A slice of all -inf, or with +inf, is NaN throughout, and so are its derivatives.
    defined = torch.where(sums.is_empty | ~sums.total.isfinite(), math.nan, 1.0).to(scores.dtype)
    if log:
        result = sums.exponents - sums.log_total()
        if scale is not None:
            result = result + _infinite_slope(input, scale, scores.dtype)
    else:
        result = sums.terms / sums.total
    result = result * defined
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
