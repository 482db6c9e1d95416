"""The steps that the front ends for logits and for a linear head share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec.arguments import Shape, check_shape
from fusedops._spec.tokens import EACH_LOSS, Tokens, index_name, is_loss, is_reduced
from fusedops._torch.base import outs, private, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.ops.tokens.operators import checked_target

from . import composed as composed_tokens

_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint16, torch.uint8)


def is_autocasting(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def result_dtype(logits: torch.dtype, like: Tensor, form: int, dtype: Any, out: Any) -> torch.dtype:
    tensors.check_dtype(dtype)
    if logits.is_complex or (is_loss(form) and dtype is None and not logits.is_floating_point):
        raise NotImplementedError(f"the logits have dtype {logits}: expected real floats")
    if not is_loss(form):
        return working_dtype(logits)
    if isinstance(out, Tensor):
        dtype = tensors.dtype_of_out(out, dtype)
    if dtype is None:
        return torch.float32 if logits.itemsize == 2 and is_autocasting(like) else logits
    if not dtype.is_floating_point:
        name = "out has dtype" if isinstance(out, Tensor) else "dtype is"
        raise NotImplementedError(f"{name} {dtype}: expected a floating-point dtype")
    return dtype  # type: ignore[no-any-return]


def _floats(name: str, operand: Tensor, working: torch.dtype) -> Tensor:
    """An fp64 weight or scale would make all of the arithmetic fp64."""
    if operand.is_complex():
        raise RuntimeError(f"{name} has dtype {operand.dtype}: expected real numbers")
    is_fine = operand.dtype in (working, torch.float16, torch.bfloat16, torch.float32)
    return operand if is_fine else operand.to(working)


def _has_probabilities(tokens: Tokens, logits: Shape) -> bool:
    target = tokens.indices
    if not (is_loss(tokens.form) and isinstance(target, Tensor) and target.is_floating_point()):
        return False
    return target.ndim == len(logits) and tuple(target.shape) == logits


def _checked_index(tokens: Tokens, logits: Shape, shape: Shape) -> Tensor:
    index: Tensor = tokens.indices
    if is_loss(tokens.form) and not shape and index.shape == (1,):
        index = index[0]  # as PyTorch allows
    looks_soft = len(shape) == 0 and (index.is_floating_point() or tuple(index.shape) == logits)
    _token_shapes.check_index(index.shape, shape, tokens.form, looks_soft)
    if index.dtype == torch.int64:
        return index
    if index.dtype not in (*_NARROW_INTEGERS, torch.uint32, torch.uint64):
        also = ", or probabilities shaped as the logits" if is_loss(tokens.form) else ""
        raise RuntimeError(
            f"{index_name(tokens.form)} has dtype {index.dtype}: expected integers{also}"
        )
    # PyTorch compares in the tensor's dtype, so that must hold ignore_index too.
    if index.dtype in _NARROW_INTEGERS and -(2**31) <= tokens.ignore_index < 2**31:
        return index if index.dtype == torch.int32 else index.int()
    wide = index.long()
    # From 2^63 on it has wrapped: keep it out of range, and apart from ignore_index.
    return torch.where(wide < 0, 2**63 - 1, wide) if index.dtype == torch.uint64 else wide


def checked(
    tokens: Tokens, first: Tensor, logits: Shape, dim: int, dtype: torch.dtype, check_targets: bool
) -> Tokens:
    """`logits` is their shape, and `dim` that of the classes."""
    index, weight, scale = tokens[:3]
    shape, working = _token_shapes.without(logits, dim), working_dtype(dtype, first)
    tensors.check_tensor(index_name(tokens.form), index, "input", first)
    is_soft = _has_probabilities(tokens, logits)
    if is_soft and tokens.group is not None:
        raise NotImplementedError(
            "target holds probabilities: across ranks, expected class indices"
        )
    if is_soft and tokens.ignore_index >= 0:
        raise RuntimeError(
            f"ignore_index is {tokens.ignore_index}: expected none with probabilities as target"
        )
    if not is_soft:
        index = _checked_index(tokens, logits, shape)
    if weight is not None:
        tensors.check_tensor("weight", weight, "input", first)
        # Across ranks, the number of classes is known only after the exchange.
        check_shape(
            "weight", weight.shape, (logits[dim] if tokens.group is None else weight.numel(),)
        )
        if not is_soft and tensors.needs_gradient([weight]):
            raise RuntimeError("weight requires grad: expected constant class weights")
        weight = _floats("weight", weight, working)
    if scale is not None:
        if not isinstance(scale, Tensor):
            scale = tensors.from_scalar("scale", scale, first, working)
        scale = _floats("scale", tensors.beside("scale", scale, first), working)
        # In the arithmetic's dtype first, so that its gradient is summed in that.
        scale = (
            scale.to(working).reshape(_token_shapes.scale_shape(scale.shape, shape)).expand(shape)
        )
    if check_targets and not is_soft:
        index = checked_target(index, logits[dim], tokens.ignore_index)
    return Tokens(index, weight, scale, *tokens[3:])


def results_of(
    run: Callable[[Tokens, torch.dtype], Any], tokens: Tokens, dtype: torch.dtype
) -> Any:
    # Under vmap, one launch can make each token's loss for the whole batch, but not each mean.
    if is_reduced(tokens.form) and private.are_transforms_active():
        fields: list[Any] = [*tokens[:5], EACH_LOSS, *tokens[6:]]  # torch.compile has no _replace
        losses = run(Tokens(*fields), working_dtype(dtype))[0]
        return composed_tokens.reduced(losses, tokens).to(dtype), None, None
    results = run(tokens, dtype)[:3]
    if results[0].dtype == dtype:
        return results
    return [None if each is None else each.to(dtype) for each in results]


def delivered(results: Sequence[Any], form: int, out: Any) -> Any:
    if out is None:
        return results
    named = _token_shapes.named_outs(out, form)
    results = results[: len(named)]
    wanted = []
    for (name, each), result in zip(named.items(), results, strict=True):
        tensors.check_tensor(name, each, "input", result)
        if each.dtype != result.dtype:
            raise RuntimeError(f"{name} has dtype {each.dtype}: expected {result.dtype}")
        wanted.append((name, each, tuple(result.shape)))
    outs.prepare(wanted, results)
    return [*outs.copied(named, results), None][:3]
