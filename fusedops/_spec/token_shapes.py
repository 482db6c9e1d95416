"""The shapes that the operators on logits take, with PyTorch's exception types."""

from collections.abc import Sequence
from typing import Any

from .arguments import Shape, check_shape, type_name
from .tokens import LOGPROBS_AND_ENTROPY, is_loss, is_reduced


class _MissingDimError(IndexError, RuntimeError):
    """PyTorch's IndexError, which programs written for fusedops catch as a RuntimeError."""


class _UnbatchedTargetError(RuntimeError, ValueError):
    """PyTorch's RuntimeError, which programs written for fusedops catch as a ValueError."""


def class_dim(shape: Sequence[int], form: int) -> int:
    """PyTorch's loss has the classes on dim 1. The token functions have them last."""
    if not shape:
        name = "input" if is_loss(form) else "logits"
        raise _MissingDimError(f"{name} has no dims: expected a dim of classes")
    return min(1, len(shape) - 1) if is_loss(form) else len(shape) - 1


def without(shape: Sequence[int], dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def check_index(shape: Sequence[int], tokens: Shape, form: int, looks_soft: bool = False) -> None:
    """`looks_soft` says that a lone token's target has the dtype or the shape of probabilities."""
    shape = tuple(shape)
    if not is_loss(form):
        if len(shape) - len(tokens) not in (0, 1) or shape[: len(tokens)] != tokens:
            raise RuntimeError(
                f"index has shape {list(shape)}: expected {list(tokens)}, or one more dim"
            )
    elif len(shape) != len(tokens) or shape != tokens:
        if len(tokens) > 1 or not shape:
            wrong_batch = not shape or shape[0] != tokens[0]
        else:
            wrong_batch = len(shape) == 1 or (bool(tokens) and shape[0] != tokens[0])
        error: type[Exception] = ValueError if wrong_batch else RuntimeError
        if looks_soft:
            error = _UnbatchedTargetError
        raise error(f"target has shape {list(shape)}: expected {list(tokens)}")


def scale_shape(shape: Sequence[int], tokens: Shape) -> Shape:
    """Its shape among the tokens' dims. It may also end in a 1 that stands for the classes."""
    own = tuple(shape[:-1] if len(shape) == len(tokens) + 1 and shape[-1] == 1 else shape)
    pairs = zip(own[::-1], tokens[::-1], strict=False)
    if len(own) > len(tokens) or not all([size == wanted or size == 1 for size, wanted in pairs]):
        raise RuntimeError(
            f"scale has shape {list(shape)}: expected one that broadcasts to {list(tokens)}"
        )
    return own


def check_head(
    input: Sequence[int], linear_weight: Sequence[int], linear_bias: Sequence[int] | None
) -> None:
    if not input:
        raise RuntimeError("input has no dims: expected (..., hidden)")
    if len(linear_weight) != 2 or linear_weight[1] != input[-1]:
        raise RuntimeError(
            f"linear_weight has shape {list(linear_weight)}: expected [classes, {input[-1]}]"
        )
    if linear_bias is not None:
        check_shape("linear_bias", linear_bias, (linear_weight[0],))


def result_shapes(index: Sequence[int], tokens: Shape, form: int) -> list[Shape]:
    if is_loss(form):
        return [() if is_reduced(form) else tokens]
    return [tuple(index), *[tokens] * (1 + (form == LOGPROBS_AND_ENTROPY))]


def named_outs(out: Any, form: int) -> dict[str, Any]:
    """One array for each result, or None for each."""
    if is_loss(form):
        return {"out": out}
    count = 2 + (form == LOGPROBS_AND_ENTROPY)
    if out is not None and not isinstance(out, (tuple, list)):
        raise TypeError(f"out is of type {type_name(out)}: expected a tuple of {count} arrays")
    given = [None] * count if out is None else [each for each in out if each is not None]
    if len(given) != count:
        raise ValueError(f"out has {len(given)} arrays: expected {count}")
    return {f"out[{i}]": each for i, each in enumerate(given)}
