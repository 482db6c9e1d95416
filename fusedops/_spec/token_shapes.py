"""The shapes and dtypes that the operators on logits take and give, with PyTorch's exceptions.

An operand here is anything with a shape and a dtype.
"""

import math
from collections.abc import Sequence
from typing import Any

from fusedops._C import FEW_DIMS

from .arguments import Shape, check_shape, type_name, without
from .dialect import Dialect, at_least_fp32
from .slices import check_mask
from .tokens import FORMS, Form, Tokens


class _MissingDimError(IndexError, RuntimeError):
    """PyTorch's IndexError, which programs written for fusedops catch as a RuntimeError."""


class _UnbatchedTargetError(RuntimeError, ValueError):
    """PyTorch's RuntimeError, which programs written for fusedops catch as a ValueError."""


def class_dim(shape: Sequence[int], form: Form) -> int:
    """PyTorch's loss has the classes on dim 1. The token functions have them last."""
    if len(shape) == 0:
        raise _MissingDimError(f"{form.logits_name} has no dims: expected a dim of classes")
    return min(1, len(shape) - 1) if form.is_loss else len(shape) - 1


def _wrong_dtype(index: Any, form: Form, dialect: Dialect) -> RuntimeError:
    wanted = dialect.index_dtypes_in_words
    if form.is_loss:
        wanted += ", or probabilities shaped as the logits"
    return RuntimeError(f"{form.index_name} has dtype {index.dtype}: expected {wanted}")


def _check_target_shape(shape: Shape, tokens: Shape, logits: Shape, is_float: bool) -> None:
    if len(shape) == len(tokens) and shape == tokens:
        return
    if len(tokens) > 1 or len(shape) == 0:
        wrong_batch = len(shape) == 0 or shape[0] != tokens[0]
    else:
        wrong_batch = len(shape) == 1 or (len(tokens) > 0 and shape[0] != tokens[0])
    error: type[Exception] = ValueError if wrong_batch else RuntimeError
    if len(tokens) == 0 and (is_float or shape == logits):  # it looks like probabilities
        error = _UnbatchedTargetError
    raise error(f"target has shape {list(shape)}: expected {list(tokens)}")


def _check_probabilities(tokens: Tokens) -> None:
    if tokens.group is not None:
        raise NotImplementedError(
            "target holds probabilities: across ranks, expected class indices"
        )
    if tokens.ignore_index >= 0:
        raise RuntimeError(
            f"ignore_index is {tokens.ignore_index}: expected none with probabilities as target"
        )


def _check_index(tokens: Tokens, logits: Shape, wanted: Shape, dialect: Dialect) -> None:
    index, form = tokens.indices, FORMS[tokens.form]
    shape, is_float = tuple(index.shape), index.dtype not in dialect.index_dtypes
    if is_float and index.dtype not in dialect.probability_dtypes:
        raise _wrong_dtype(index, form, dialect)
    if not form.is_loss:
        if len(shape) - len(wanted) not in (0, 1) or shape[: len(wanted)] != wanted:
            raise RuntimeError(
                f"index has shape {list(shape)}: expected {list(wanted)}, or one more dim"
            )
    elif is_float and len(shape) == len(logits) and shape == logits:
        _check_probabilities(tokens)
        return
    elif not (len(wanted) == 0 and dialect.takes_batch_of_one and shape == (1,)):
        _check_target_shape(shape, wanted, logits, is_float)
    if is_float:
        raise _wrong_dtype(index, form, dialect)


def check_operands(tokens: Tokens, logits: Shape, dim: int, dialect: Dialect) -> Shape:
    """Checks all of its arrays but the scale. Returns the tokens' shape."""
    shape = without(logits, dim)
    _check_index(tokens, logits, shape, dialect)
    if tokens.weight is not None:
        given = tokens.weight.shape
        # Across ranks, the number of classes is known only after the exchange.
        check_shape("weight", given, (logits[dim] if tokens.group is None else math.prod(given),))
    if tokens.token_weight is not None:
        given = tuple(tokens.token_weight.shape)
        if not (len(shape) == 0 and given == (1,) and dialect.takes_batch_of_one):
            check_shape("token_weight", given, shape)
    if tokens.mask is not None:
        check_mask(tokens.mask, dialect)
        if not _broadcasts(tuple(tokens.mask.shape), logits):
            raise RuntimeError(
                f"mask has shape {list(tokens.mask.shape)}: "
                f"expected one that broadcasts to {list(logits)}"
            )
    return shape


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all([size == wanted or size == 1 for size, wanted in pairs])


def scale_shape(shape: Sequence[int], tokens: Shape, form: Form) -> Shape:
    """Its shape among the tokens' dims. It may also end in a 1 that stands for the classes."""
    if form.is_loss:
        if math.prod(shape) != 1:
            raise RuntimeError(f"scale has shape {list(shape)}: expected one element")
        return ()
    own = tuple(shape[:-1] if len(shape) == len(tokens) + 1 and shape[-1] == 1 else shape)
    if not _broadcasts(own, tokens):
        raise RuntimeError(
            f"scale has shape {list(shape)}: expected one that broadcasts to {list(tokens)}"
        )
    return own


def works_in_fp64(ndim: int, dtypes: Sequence[Any], dialect: Dialect) -> bool:
    """The kernels do for logits of `ndim` dims, and arrays of `dtypes` read or written."""
    return ndim > FEW_DIMS or dialect.float64 in dtypes


def logprobs_dtype(logits: Any, ndim: int, scale: Any, dialect: Dialect) -> Any:
    """`logits` and `scale` are dtypes."""
    is_widened = dialect.widens_results and works_in_fp64(ndim, [scale], dialect)
    return dialect.float64 if is_widened else at_least_fp32(logits, dialect)


def result_shapes(index: Sequence[int], tokens: Shape, form: Form) -> list[Shape]:
    """In the order of `Results`, for those that a call has."""
    if form.is_loss:
        return [() if form.is_reduced else tokens]
    return [tuple(index), tokens, tokens] if form.has_entropy else [tuple(index), tokens]


def named_outs(out: Any, form: Form) -> dict[str, Any]:
    """One array for each result, or None for each."""
    if form.is_loss:
        return {"out": out}
    count = 3 if form.has_entropy else 2
    if out is not None and not isinstance(out, (tuple, list)):
        raise TypeError(f"out is of type {type_name(out)}: expected a tuple of {count} arrays")
    given = [None] * count if out is None else [each for each in out if each is not None]
    if len(given) != count:
        raise ValueError(f"out has {len(given)} arrays: expected {count}")
    return {f"out[{i}]": each for i, each in enumerate(given)}
