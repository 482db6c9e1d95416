"""The linear forms' arguments, and the records that C's loop reads by name."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import arguments

# A little over 1 GiB, so that 1 GiB of logits fits with its hidden states and cuBLAS's share.
DEFAULT_WORKSPACE_BYTES = 1112 << 20
BLOCK_TOKENS = 1024  # whose states ranks exchange at once, in a mean or a sum
_FARTHEST_LIMIT = 1 << 62

# What a callback gets: the array that it lies in, its address, its dtype's name, its shape, and its
# strides in bytes.
Matrix = tuple[Any, int, str, tuple[int, int], tuple[int, int]]


class Names(NamedTuple):
    """Of a model's arguments."""

    input: str
    weight: str
    bias: str


STUDENT = Names("input", "linear_weight", "linear_bias")
TEACHER = Names("teacher_input", "teacher_weight", "teacher_bias")


class Model(NamedTuple):
    input: Any
    weight: Any
    bias: Any


class Teacher(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    dtype: Any  # of its product, which C takes by name


class Gradients(NamedTuple):
    """Contiguous, or None for one that is not wanted."""

    input: Any = None
    weight: Any = None
    bias: Any = None
    scale: Any = None
    unit: Any = None  # the factor that those formed in forward still need


class Ranks(NamedTuple):
    size: int
    gather: Callable[[Matrix, Matrix], None]  # (this rank's rows, those of one rank after another)
    sum: Callable[[Matrix], None]
    block_tokens: int
    block_ends: Any  # with `rows`, in a mean or a sum: how many are taken up to each, on the CPU


class Loop(NamedTuple):
    """See fo_linear_call in csrc/ops/linear/linear.h."""

    weight: Any
    bias: Any
    rows: Any
    dtype: str
    limit: int
    # On the CPU: (left, right, bias, result, accumulates, bytes for temporaries)
    multiply: Callable[[Matrix, Matrix, Matrix | None, Matrix, bool, int], None]
    takes_any_weight: bool = False
    tf32: bool = False
    unrounded: bool = False
    is_backward: bool = False
    gradients: Gradients = Gradients()
    ranks: Ranks | None = None
    kept: Any = None


class Needs(NamedTuple):
    """See fo_linear_needs in the same file."""

    bytes: int
    least_limit: int
    is_fused: bool
    kept_bytes: int


def workspace_limit(max_workspace_bytes: Any) -> int:
    if max_workspace_bytes is None:
        return DEFAULT_WORKSPACE_BYTES
    limit = arguments.index(max_workspace_bytes, "an int", "max_workspace_bytes")
    return max(min(limit, _FARTHEST_LIMIT), -_FARTHEST_LIMIT)


def check_head(
    input: Sequence[int],
    linear_weight: Sequence[int],
    linear_bias: Sequence[int] | None,
    names: Names = STUDENT,
) -> None:
    if not input:
        raise RuntimeError(f"{names.input} has no dims: expected (..., hidden)")
    if len(linear_weight) != 2 or linear_weight[1] != input[-1]:
        raise RuntimeError(
            f"{names.weight} has shape {list(linear_weight)}: expected [classes, {input[-1]}]"
        )
    if linear_bias is not None:
        arguments.check_shape(names.bias, linear_bias, (linear_weight[0],))
