"""The arguments of fusedops.special, whose errors have NumPy's types."""

from collections.abc import Callable
from typing import Any

from .arguments import Shape, broadcast, index


def is_python_number(value: object) -> bool:
    """Such a number takes the other operand's dtype. NumPy's float64 is a subclass, and doesn't."""
    return type(value) in (bool, int, float, complex)


def shape_of(a: Any, b: Any) -> Shape:
    if b is None or b.shape == a.shape:
        return tuple(a.shape)
    for size, other in zip(a.shape[::-1], b.shape[::-1], strict=False):
        if size != 1 and other != 1 and size != other:
            raise ValueError(
                f"b has shape {list(b.shape)}: expected one that broadcasts with {list(a.shape)}"
            )
    return broadcast(a.shape, "b", b.shape)


def axes_of(axis: Any, ndim: int, out_of_range: Callable[[str], Exception]) -> list[int]:
    """Sorted and counted from the left. None means all, and an empty tuple none."""
    if axis is None:
        return list(range(ndim))
    axes: list[int] = []
    for given in axis if isinstance(axis, (tuple, list)) else (axis,):
        each = index(given, "None, an int or a tuple of ints", "axis")
        if not -ndim <= each < ndim:
            raise out_of_range(
                f"axis is {each}, which is out of range: expected {-ndim} to {ndim - 1}"
            )
        if each % ndim in axes:
            raise ValueError(f"axis names {each % ndim} more than once: expected distinct axes")
        axes.append(each % ndim)
    return [each for each in range(ndim) if each in axes]
