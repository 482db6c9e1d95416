"""What each of PyTorch's operations does to a formula for logits. None if no formula holds it."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .formula import Formula

ARITHMETIC = {"add", "sub", "mul", "div"}


def followed(
    name: str, function: Any, formula: Formula, args: list[Any], kwargs: dict[str, Any]
) -> Formula | None:
    """`args` are those after the logits."""
    if name in ("contiguous", "clone"):
        return formula
    if formula.is_transposed:
        return None
    if name in ("flatten", "squeeze", "unsqueeze"):
        moved = formula.for_tokens(lambda each: function(each, *args, **kwargs))
        return moved if moved.inputs[0].shape[-1] == formula.inputs[0].shape[-1] else None
    if kwargs:
        return None
    if name == "tanh":
        return formula.tanh()
    if name == "getitem":
        return _indexed(formula, args[0])
    if name in ARITHMETIC and len(args) == 1:
        return _combined(name, formula, args[0])
    dims = args[0] if args and isinstance(args[0], (tuple, list)) else args
    if name == "mT":
        name, dims = "transpose", [-1, -2]
    if name in ("view", "reshape"):
        return _reshaped(formula, dims)
    if name in ("transpose", "permute") and len(formula.shape()) == 3:
        is_for_loss = [dim % 3 for dim in dims] in ([1, 2], [2, 1], [0, 2, 1])
        return formula.but(is_transposed=True) if is_for_loss else None
    return None


def _combined(name: str, formula: Formula, other: Any) -> Formula | None:
    if isinstance(other, Formula):
        addend = other.times(-1 if name == "sub" else 1)
        if name not in ("add", "sub") or addend is None or addend.is_transposed:
            return None
        return formula.plus_formula(addend)
    if isinstance(other, Tensor):
        other = other if other.is_floating_point() else other.float()
    elif not isinstance(other, numbers.Real):
        return None
    if name in ("add", "sub"):
        return formula.plus(other if name == "add" else -other)
    return formula.times(other if name == "mul" else 1 / other)


def _reshaped(formula: Formula, sizes: Any) -> Formula | None:
    """Only the tokens may be rearranged."""
    *tokens, classes = formula.shape()
    *wanted, last = sizes
    if last != classes and (last != -1 or math.prod(wanted) != math.prod(tokens)):
        return None
    return formula.for_tokens(lambda each: each.reshape(*wanted, each.shape[-1]))


def _dims_taken(index: Any) -> int:
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return index.ndim
    return 0 if index is None or index is Ellipsis else 1


def _indexed(formula: Formula, key: Any) -> Formula | None:
    """Any choice of tokens, and a slice of the classes."""
    key = key if isinstance(key, tuple) else (key,)
    if any([isinstance(each, list | bool) for each in key]):
        return None
    has_ellipsis = any([each is Ellipsis for each in key])
    reaches_classes = sum([_dims_taken(each) for each in key]) == len(formula.shape())
    if key and key[-1] is Ellipsis:
        return _indexed(formula, key[:-1])
    if has_ellipsis or reaches_classes:
        classes = key[-1]
        if not isinstance(classes, slice):
            return None
        is_whole = classes.start is None and classes.stop is None and classes.step is None
        formula = formula if is_whole else formula.for_classes(classes)
        key = (*key[:-1], slice(None))
    return formula.for_tokens(lambda each: each[key])
