"""The steps that the front ends for logits and for a linear head share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._C import EACH_LOSS
from fusedops._spec import token_shapes
from fusedops._spec.arguments import Shape
from fusedops._spec.tokens import (
    FORMS,
    Form,
    Results,
    Tokens,
    arrays_of,
    details_of,
    ignored_index,
    token_stats,
    with_arrays,
)
from fusedops._torch.base import outs, private, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.operator import Operator
from fusedops._torch.base.tensors import DIALECT

from . import composed

_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint16, torch.uint8)


def is_autocasting(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def result_dtype(logits: torch.dtype, like: Tensor, form: Form, dtype: Any, out: Any) -> Any:
    tensors.check_dtype(dtype)
    if logits.is_complex or (form.is_loss and dtype is None and not logits.is_floating_point):
        raise NotImplementedError(f"the logits have dtype {logits}: expected real floats")
    if not form.is_loss:
        return token_shapes.logprobs_dtype(logits, like.ndim, None, DIALECT)
    if out is not None and isinstance(out, Tensor):
        dtype = tensors.dtype_of_out(out, dtype)
    if dtype is None:
        return torch.float32 if logits.itemsize == 2 and is_autocasting(like) else logits
    if not dtype.is_floating_point:
        name = "out has dtype" if isinstance(out, Tensor) else "dtype is"
        raise NotImplementedError(f"{name} {dtype}: expected a floating-point dtype")
    return dtype


def _floats(name: str, operand: Tensor, working: torch.dtype) -> Tensor:
    """An fp64 weight or scale would make all of the arithmetic fp64."""
    if operand.is_complex():
        raise RuntimeError(f"{name} has dtype {operand.dtype}: expected real numbers")
    is_fine = operand.dtype in (working, torch.float16, torch.bfloat16, torch.float32)
    return operand if is_fine else operand.to(working)


def _for_kernels(index: Tensor, ignore_index: int) -> Tensor:
    if index.dtype == torch.int64:
        return index
    # PyTorch compares in the tensor's dtype, so that must hold ignore_index too.
    if index.dtype in _NARROW_INTEGERS and -(2**31) <= ignore_index < 2**31:
        return index if index.dtype == torch.int32 else index.int()
    wide = index.long()
    # From 2^63 on it has wrapped: keep it out of range, and apart from ignore_index.
    return torch.where(wide < 0, 2**63 - 1, wide) if index.dtype == torch.uint64 else wide


def holds_probabilities(checked: Tokens) -> bool:
    return checked.indices.is_floating_point()  # type: ignore[no-any-return]


def checked(tokens: Tokens, first: Tensor, logits: Shape, dim: int, dtype: torch.dtype) -> Tokens:
    """`logits` is their shape, and `dim` that of the classes."""
    (index, weight, scale, token_weight, mask), form = arrays_of(tokens), FORMS[tokens.form]
    tensors.check_tensor(form.index_name, index, "input", first)
    if weight is not None:
        tensors.check_tensor("weight", weight, "input", first)
    if token_weight is not None:
        tensors.check_tensor("token_weight", token_weight, "input", first)
    if mask is not None:
        mask = tensors.beside("mask", mask, first)
    shape = token_shapes.check_operands(tokens, logits, dim, DIALECT)
    if not holds_probabilities(tokens):
        is_batch_of_one = form.is_loss and index.ndim > len(shape)
        index = _for_kernels(index[0] if is_batch_of_one else index, tokens.ignore_index)
        if weight is not None and tensors.needs_gradient([weight]):
            raise RuntimeError("weight requires grad: expected constant class weights")
    if weight is not None:
        weight = _floats("weight", weight, working_dtype(dtype, first))
    if token_weight is not None:
        token_weight = _floats("token_weight", token_weight, working_dtype(dtype, first))
        token_weight = token_weight[0] if token_weight.ndim > len(shape) else token_weight
    if mask is not None and mask.ndim < len(logits):
        mask = mask[(None,) * (len(logits) - mask.ndim)]
    if scale is not None:
        working = working_dtype(dtype, first)
        if not isinstance(scale, Tensor):
            scale = tensors.from_scalar("scale", scale, first, working)
        scale = _floats("scale", tensors.beside("scale", scale, first), working)
        # In the arithmetic's dtype first, so that its gradient is summed in that.
        scale = (
            scale.to(working)
            .reshape(token_shapes.scale_shape(scale.shape, shape, form))
            .expand(shape)
        )
    return with_arrays(tokens, index, weight, scale, token_weight, mask)


class _Target(NamedTuple):
    values: Tensor
    classes: int
    ignore_index: int | None
    is_index: bool  # of log-probabilities, as it also is with no ignore_index


def _launch_check(call: _Target, copy: Tensor) -> None:
    if call.values.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_targets is True during graph capture: expected False")
    name = "index" if call.is_index or call.ignore_index is None else "target"
    _C.check_indices(call.values.cpu(), call.classes, call.ignore_index, name)
    copy.copy_(call.values)


# It returns a copy, or a compiler would drop it.
_checked_target: Operator = Operator(
    "checked_target(Tensor target, SymInt classes, int? ignore_index, bool is_index=False)"
    " -> Tensor",
    takes=_Target,
    allocate=lambda call: torch.empty_like(call.values),
    launch=_launch_check,
    composed=lambda call: call.values,
    batched=lambda _, batch_dims, call: (_checked_target(call), batch_dims.values),
    tags=(torch.Tag.cudagraph_unsafe,),
)


def in_range(tokens: Tokens, classes: int) -> Tokens:
    """Waits for the indices, and raises for one that is out of range."""
    call = _Target(tokens.indices, classes, ignored_index(tokens), tokens.has_ignored)
    return tokens._replace(indices=_checked_target(call))


def results_of(
    run: Callable[[Tokens, torch.dtype], Any], tokens: Tokens, dtype: torch.dtype, first: Tensor
) -> Any:
    """`run` gives a record with the fields of Results."""
    # Under vmap, one launch can make each token's loss for the whole batch, but not each mean.
    if FORMS[tokens.form].is_reduced and private.are_transforms_active():
        results = run(tokens._replace(form=EACH_LOSS), working_dtype(dtype))
        usual = [composed.reduced(results.picked, tokens).to(dtype)]
    else:
        results = run(tokens, dtype)
        if results.picked.dtype == dtype and not tokens.details:
            return results
        usual = [each.to(dtype) for each in token_stats(results) if each is not None]
    details = {
        field: each.to(working_dtype(dtype, first)) if each.is_floating_point() else each
        for field, each in details_of(results, tokens).items()
    }
    return Results(*usual, **details)


def delivered(results: Any, tokens: Tokens, out: Any) -> Any:
    if out is None:
        return results
    named = token_shapes.named_outs(out, FORMS[tokens.form])
    made = [each for each in token_stats(results) if each is not None]
    wanted = []
    for (name, each), result in zip(named.items(), made, strict=True):
        tensors.check_tensor(name, each, "input", result)
        if each.dtype != result.dtype:
            raise RuntimeError(f"{name} has dtype {each.dtype}: expected {result.dtype}")
        wanted.append((name, each, tuple(result.shape)))
    outs.prepare(wanted, made)
    return Results(*outs.copied(named, made), **details_of(results, tokens))
