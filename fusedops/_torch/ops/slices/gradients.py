"""From the scores' gradient to those of input, scale and bias, which may have been broadcast."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec.arguments import Shape, reduced_shape
from fusedops._spec.slices import Scores
from fusedops._torch.base.composed import sum_over
from fusedops._torch.base.operator import Needs

from .scores import Factor, after_batch, composed_product

SUMS_SCHEMA = (
    "Tensor upstream, int[] input_dims, int[] scale_dims, int[] bias_dims, ScalarType? input_dtype,"
    " ScalarType? scale_dtype, ScalarType? bias_dtype) -> (Tensor?, Tensor?, Tensor?)"
)
NAMES = ("input", "scale", "bias")
# For each of those, its gradient's shape and dtype, or None if that is not wanted.
# A shape of None is the scores' own.
Targets = Sequence[tuple[Shape | None, torch.dtype] | None]


class Sums(NamedTuple):
    """The gradients, with all the scores' dims. Those that they are summed over have size 1."""

    input: Any
    scale: Any
    bias: Any

    def clear(self) -> None:
        for each in self:
            if each is not None:
                each.zero_()

    def batch_dims(self) -> "Sums":
        return Sums(*[None if each is None else 0 for each in self])


class Wanted(NamedTuple):
    """The dims that each gradient is summed over, and its dtype, or None if it is not wanted."""

    input_dims: list[int]
    scale_dims: list[int]
    bias_dims: list[int]
    input_dtype: Any
    scale_dtype: Any
    bias_dtype: Any

    def _each(self) -> list[tuple[list[int], Any]]:
        return [
            (self.input_dims, self.input_dtype),
            (self.scale_dims, self.scale_dtype),
            (self.bias_dims, self.bias_dtype),
        ]

    def widest(self) -> torch.dtype:
        has_fp64 = torch.float64 in (self.input_dtype, self.scale_dtype, self.bias_dtype)
        return torch.float64 if has_fp64 else torch.float32

    def allocate(self, like: Tensor, shape: Shape) -> Sums:
        def empty(dims: list[int], dtype: torch.dtype) -> Tensor:
            own = reduced_shape(shape, dims, True)
            if own == like.shape:
                return torch.empty_like(like, dtype=dtype)
            return like.new_empty(own, dtype=dtype)

        return Sums(*[dtype and empty(dims, dtype) for dims, dtype in self._each()])

    def composed(self, gradient: Tensor, scores: Scores) -> Sums:
        def total(dims: list[int], dtype: torch.dtype, factor: tuple[Any, float]) -> Tensor:
            terms = composed_product(gradient, Factor(*factor, gradient.dtype), scores.mask)
            return sum_over(terms, dims).to(dtype)

        each = zip(self._each(), _factors(*scores[:3]), strict=True)
        return Sums(*[dtype and total(dims, dtype, factor) for (dims, dtype), factor in each])

    def batched(self) -> "Wanted":
        return self._replace(
            input_dims=after_batch(self.input_dims),
            scale_dims=after_batch(self.scale_dims),
            bias_dims=after_batch(self.bias_dims),
        )


def _factors(input: Any, scale: Any, number: float) -> list[tuple[Any, float]]:
    """What the scores' gradient is multiplied by for each operand: a tensor and a number."""
    return [(scale, number), (input, 1.0), (None, 1.0)]


def remember_operands(ctx: Any, scores: Scores, dims: list[int]) -> None:
    input, scale, ctx.scale_number, bias, _ = scores
    ctx.dims = dims
    ctx.operands = [
        None if each is None else (each.shape, each.dtype) for each in (input, scale, bias)
    ]


def needed_targets(ctx: Any, needs: Needs) -> Targets:
    return [each if needs[name] else None for name, each in zip(NAMES, ctx.operands, strict=True)]


def broadcast_dims(own: Shape, shape: Shape) -> list[int]:
    if own == shape:
        return []
    padded = (1,) * (len(shape) - len(own)) + tuple(own)
    return [dim for dim, size in enumerate(padded) if size == 1 and shape[dim] != 1]


def operand_gradients(
    scores: Scores,
    shape: Shape,
    targets: Targets,
    gradient_times: Callable[[Factor], Tensor],
    summed: Callable[[Wanted], Sums],
) -> list[Any]:
    """`gradient_times` gives the scores' gradient times a factor, in the broadcast `shape`."""
    input, scale, number, _, _ = scores
    shapes = [shape if each is None or each[0] is None else each[0] for each in targets]
    dims = [broadcast_dims(own, shape) for own in shapes]
    dtypes: list[Any] = [each and each[1] for each in targets]
    found: list[Any] = [None, None, None]
    if any(dims):
        # The input's gradient comes from the same pass, even if it is no sum.
        rest = [dtypes[at] if dims[at] else None for at in (1, 2)]
        found = list(summed(Wanted._make([*dims, dtypes[0], *rest])))
    is_shared = scale is None and number == 1 and not dims[0] and dtypes[0] == dtypes[2]
    for at, factor in enumerate(_factors(input, scale, number)):
        if dtypes[at] is not None and found[at] is None:
            is_found = is_shared and at > 0
            found[at] = found[0] if is_found else gradient_times(Factor(*factor, dtypes[at]))
    return [
        each if len(own) == len(shape) else each.reshape(own)
        for each, own in zip(found, shapes, strict=True)
    ]
