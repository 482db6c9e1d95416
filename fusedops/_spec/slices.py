"""The slice operators' arguments and results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .arguments import (
    Shape,
    broadcast,
    check_flag,
    check_ndim,
    one_dim,
    reduced_shape,
    several_dims,
)
from .dialect import Dialect


class SliceOperator(NamedTuple):
    name: str  # also of its binding in _C
    reduces: bool  # to one value a slice, over any dims; else to one an entry, along one dim
    takes_any_number: bool  # complex tensors, and integer ones with no dtype=
    binding_options: tuple[Any, ...] = ()  # what it takes between the dims and the result


LOGSUMEXP = SliceOperator("logsumexp", True, True, (None,))
SOFTMAX = SliceOperator("softmax", False, False)
LOG_SOFTMAX = SliceOperator("log_softmax", False, False)


class Scores(NamedTuple):
    """input * scale * scale_number + bias, where mask is true. In the bindings' order."""

    input: Any
    scale: Any = None
    scale_number: float = 1.0
    bias: Any = None
    mask: Any = None


def shape_of(scores: Scores) -> Shape:
    input, scale, _, bias, mask = scores
    shape: Shape = input.shape
    if scale is None and bias is None and mask is None:
        return shape
    check_ndim("input", shape)
    if scale is not None:
        shape = broadcast(shape, "scale", scale.shape)
    if bias is not None:
        shape = broadcast(shape, "bias", bias.shape)
    return shape if mask is None else broadcast(shape, "mask", mask.shape)


def check_mask(mask: Any, dialect: Dialect) -> None:
    if mask.dtype != dialect.boolean:
        raise RuntimeError(f"mask has dtype {mask.dtype}: expected {dialect.boolean}")


def checked_dims(operator: SliceOperator, shape: Shape, dim: Any, keepdim: Any) -> list[int]:
    if not operator.reduces:
        return one_dim(dim, len(shape))
    dims = several_dims(dim, len(shape))
    check_flag("keepdim", keepdim)
    return dims


def result_shape(
    operator: SliceOperator, shape: Shape, dims: Sequence[int], keepdim: bool
) -> Shape:
    return reduced_shape(shape, dims, keepdim) if operator.reduces else tuple(shape)
