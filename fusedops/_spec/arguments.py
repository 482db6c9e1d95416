"""Checks on arguments that are the same for every kind of array."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from fusedops._C import MAX_DIMS

from .frameworks import is_number, is_traced_scalar

Shape = tuple[int, ...]
LARGEST_FP32 = 2.0**128 - 2.0**104


def type_name(value: object) -> str:
    return type(value).__name__


def exceeds_fp32(number: float) -> bool:
    return LARGEST_FP32 < abs(number) < math.inf


def index(dim: Any, wanted: str, name: str = "dim") -> int:
    if isinstance(dim, int) and not isinstance(dim, bool):
        return dim
    if not isinstance(dim, bool) and hasattr(dim, "__index__"):
        try:
            return operator.index(dim)
        except TypeError:
            pass
    raise TypeError(f"{name} is of type {type_name(dim)}: expected {wanted}")


def number(name: str, value: Any) -> float:
    if is_number(value):
        return float(value)
    if is_traced_scalar(value):
        return number(name, value.item())
    raise TypeError(f"{name} is of type {type_name(value)}: expected a number")


def _wrap(dim: int, ndim: int) -> int:
    # As in PyTorch, a 0-d array answers to dims 0 and -1.
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise IndexError(f"dim is {dim}, which is out of range: expected {-count} to {count - 1}")
    return dim % count


def one_dim(dim: Any, ndim: int, wanted: str = "an int") -> list[int]:
    """The dim, counted from the left, in a list that is empty for a 0-d array."""
    if type(dim) is int and -ndim <= dim < ndim:
        return [dim % ndim]
    return [_wrap(index(dim, wanted), ndim)][:ndim]


def several_dims(dim: Any, ndim: int) -> list[int]:
    """Sorted and counted from the left. An empty tuple means all, as in torch.sum."""
    wanted = "an int or a tuple of ints"
    if not isinstance(dim, (tuple, list)):
        return one_dim(dim, ndim, wanted)
    dims = [_wrap(index(each, wanted), ndim) for each in dim]
    for position, each in enumerate(dims):
        if each in dims[:position]:
            raise RuntimeError(f"dim names {each} more than once: expected distinct dims")
    return [d for d in range(ndim) if d in dims or not dims]


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is of type {type_name(value)}: expected a bool")


def check_ndim(name: str, shape: Shape) -> None:
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"{name} has {len(shape)} dims: expected at most {MAX_DIMS}")


def broadcast(others: Shape, name: str, shape: Shape) -> Shape:
    """The shape of the operands so far, with one more."""
    check_ndim(name, shape)
    sizes = [1] * (len(shape) - len(others)) + list(others)
    for dim, size in enumerate(shape, len(sizes) - len(shape)):
        if sizes[dim] == 1:
            sizes[dim] = size
        elif size != 1 and size != sizes[dim]:
            raise RuntimeError(
                f"{name} has shape {list(shape)}: expected one that broadcasts with {list(others)}"
            )
    return tuple(sizes)


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> Shape:
    if keepdim:
        return tuple([1 if d in dims else size for d, size in enumerate(shape)])
    return tuple([size for d, size in enumerate(shape) if d not in dims])


def without(shape: Sequence[int], dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def check_shape(name: str, given: Sequence[int], wanted: Shape) -> None:
    if tuple(given) != wanted:
        raise RuntimeError(f"{name} has shape {list(given)}: expected {list(wanted)}")
