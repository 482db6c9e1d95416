"""What the composed forms share. They serve the cases and derivatives that have no kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WIDE = (torch.float64, torch.complex128)


def working_dtype(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    """The dtype of the arithmetic, for a result of `dtype`."""
    wide = dtype in _WIDE
    for tensor in tensors:
        wide = wide or (tensor is not None and tensor.dtype in _WIDE)
    if dtype.is_complex:
        return torch.complex128 if wide else torch.complex64
    return torch.float64 if wide else torch.float32


def sum_over(values: Tensor, dims: Sequence[int]) -> Tensor:
    return values.sum(list(dims), keepdim=True) if dims else values


def _top(scores: Tensor, dims: Sequence[int]) -> Tensor:
    """Each slice's maximum, clamped to the finite range as in the kernels."""
    real = scores.detach().real
    top = real.amax(list(dims), keepdim=True) if dims and real.numel() > 0 else sum_over(real, dims)
    largest = torch.finfo(top.dtype).max
    return top.clamp(-largest, largest)


class Exponentials:
    """exp((scores - shift) * rate) and each slice's sum, accurate beside a dominant term.

    An entry that outweighs the rest of its slice is the shift itself, derivatives and all. Its term
    is then the constant 1, and no value or derivative is a difference of two numbers near 1.
    """

    def __init__(self, scores: Tensor, dims: Sequence[int], rate: float = 1.0) -> None:
        top, self._rate = _top(scores, dims), rate
        gaps = (scores.detach() - top) * rate
        dominant = (gaps == 0) & (sum_over(gaps.real.exp(), dims) < 2)
        self._has_dominant = sum_over(dominant, dims) > 0
        leader = sum_over(torch.where(dominant, scores, 0), dims)
        self.shift = torch.where(self._has_dominant, leader, top)
        self.exponents = torch.where(dominant, 0, (scores - self.shift) * rate)
        self.terms = self.exponents.exp()
        self._rest = sum_over(torch.where(dominant, 0, self.terms), dims)
        self.is_empty = (self._rest == 0) & ~self._has_dominant
        # 1 for an empty slice, to divide by.
        self.total = self._rest + (self._has_dominant | self.is_empty).to(self._rest.dtype)

    def log_total(self) -> Tensor:
        return torch.where(self._has_dominant, self._rest.log1p(), self.total.log())

    def lse(self) -> Tensor:
        log_total = self.log_total() if self._rate == 1 else self.log_total() / self._rate
        return torch.where(self.is_empty, -math.inf, self.shift + log_total)

    def defined(self) -> Tensor:
        """1, or NaN for a slice of all -inf or with +inf, whose softmax is NaN throughout."""
        is_undefined = self.is_empty | ~self.total.isfinite()
        return torch.where(is_undefined, math.nan, 1.0).to(self.terms.dtype)
