"""All that tensors and other arrays may differ in, since each follows its own library's habits."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple


class Dialect(NamedTuple):
    """A front end's dtypes, which are PyTorch's objects or else names, and its own rules."""

    boolean: Any
    float32: Any
    float64: Any
    promote: Callable[[Any, Any], Any]  # two dtypes that differ
    complex_dtypes: Collection[Any]  # tensors only
    # Tensors: any integers. Arrays: int32 and int64, to which NumPy's and CuPy's are converted.
    index_dtypes: Collection[Any]
    index_dtypes_in_words: str
    probability_dtypes: Collection[Any]  # of a target shaped as the logits
    takes_batch_of_one: bool  # a target of shape [1] for logits with no batch: tensors only
    # Arrays only: an fp64 scale or class weight makes the arithmetic fp64, and log-probabilities
    # have the arithmetic's dtype. Tensors have such an operand rounded first.
    widens_results: bool


def promoted(operands: Sequence[Any], dialect: Dialect) -> Any:
    """The dtype of inexact operands. As in PyTorch, real 0-d ones count only when all are."""
    deciding = [
        each for each in operands if len(each.shape) > 0 or each.dtype in dialect.complex_dtypes
    ]
    first, *others = deciding or operands
    dtype = first.dtype
    for each in others:
        if each.dtype != dtype:
            dtype = dialect.promote(dtype, each.dtype)
    return dtype


def at_least_fp32(dtype: Any, dialect: Dialect) -> Any:
    return dtype if dtype == dialect.float64 else dialect.float32
