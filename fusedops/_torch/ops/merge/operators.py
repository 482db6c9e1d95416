"""merge_attention and its gradient as PyTorch operators.

Both end in `parts`: the outputs, then as many LSEs. `dim` is LISTED, or where one pair is stacked.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import reduced_shape
from fusedops._spec.dialect import at_least_fp32
from fusedops._spec.merge import LISTED
from fusedops._torch.base.batching import batch_first
from fusedops._torch.base.composed import Exponentials, working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.base.tensors import DIALECT


class Forward(NamedTuple):
    dim: int
    base: float
    dtype: torch.dtype
    parts: Sequence[Tensor]


class Merged(NamedTuple):
    output: Any
    lse: Any


class Backward(NamedTuple):
    dim: int
    base: float
    of_outputs: bool
    of_lses: bool
    upstream: Merged
    parts: Sequence[Tensor]


def halves(items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    whole, half = tuple(items), len(items) // 2
    return whole[:half], whole[half:]


def _stacked(call: Forward | Backward, dtype: torch.dtype) -> tuple[Tensor, Tensor, Exponentials]:
    """Parts first: outputs with the empty ones zeroed, emptiness, and the LSEs' exponentials."""
    working = working_dtype(dtype, *call.parts)
    outputs, lses = (
        torch.stack([each.to(working) for each in half])
        if call.dim == LISTED
        else half[0].to(working).movedim(call.dim, 0)
        for half in halves(call.parts)
    )
    empty = lses.isinf()
    sums = Exponentials(torch.where(empty, -math.inf, lses), [0], math.log(call.base))
    return torch.where(empty[..., None], 0, outputs), empty, sums


def _composed(call: Forward) -> Merged:
    outputs, _, sums = _stacked(call, call.dtype)
    output = ((sums.terms / sums.total)[..., None] * outputs).sum(0).to(call.dtype)
    return Merged(output, sums.lse()[0].real.to(working_dtype(call.dtype.to_real())))


def _allocate(call: Forward) -> Merged:
    first = call.parts[0]
    shape = reduced_shape(first.shape, [call.dim], keepdim=False)
    lse = first.new_empty(shape[:-1], dtype=at_least_fp32(call.dtype, DIALECT))
    return Merged(first.new_empty(shape, dtype=call.dtype), lse)


def _launch(call: Forward, merged: Merged) -> None:
    _C.merge_attention(workspace, None, call.dim, call.base, *halves(call.parts), *merged)


def _with_batch(size: int, batch_dims: Any, call: Any) -> Any:
    dim = LISTED if call.dim == LISTED else call.dim + 1
    return batch_first(size, batch_dims, call)._replace(dim=dim)


def _save(ctx: Any, call: Forward, _: Merged) -> None:
    ctx.dim, ctx.base = call.dim, call.base
    ctx.save_for_backward(*call.parts)


def gradients_of_parts(call: Backward) -> list[Any]:
    """One for each, in its dtype, or None."""
    absent = [None] * (len(call.parts) // 2)
    found = gradient(call)
    gradients = [*(() if call.of_outputs else absent), *found, *(() if call.of_lses else absent)]
    for at, each in enumerate(gradients):
        if each is not None and each.dtype != call.parts[at].dtype:
            gradients[at] = each.to(call.parts[at].dtype)
    return gradients


def _backward(ctx: Any, needs: Needs, upstream: Merged) -> Gradients:
    of_outputs, of_lses = [any(half) for half in halves(needs["parts"])]
    call = Backward(ctx.dim, ctx.base, of_outputs, of_lses, upstream, list(ctx.saved_tensors))
    return {"parts": gradients_of_parts(call)}


def _composed_gradient(call: Backward) -> tuple[Tensor, ...]:
    pull, lse_pull = call.upstream
    outputs, empty, sums = _stacked(call, pull.dtype)
    weights, dots = sums.terms / sums.total, (outputs * pull).sum(-1)
    centred = (dots - (weights * dots).sum(0)) * math.log(call.base)

    def as_parts(stacked: Tensor) -> Sequence[Tensor]:
        return stacked.unbind() if call.dim == LISTED else [stacked.movedim(0, call.dim)]

    to_outputs = as_parts(torch.where(empty[..., None], 0, weights[..., None] * pull))
    to_outputs = [each.to(part.dtype) for each, part in zip(to_outputs, call.parts, strict=False)]
    to_lses = as_parts(torch.where(empty, 0, weights * (centred + lse_pull)))
    return (*(to_outputs if call.of_outputs else ()), *(to_lses if call.of_lses else ()))


def _allocate_gradient(call: Backward) -> tuple[Tensor, ...]:
    outputs, lses = halves(call.parts)
    working = working_dtype(call.upstream.output.dtype, call.upstream.lse, *call.parts)
    return (
        *[torch.empty_like(each) for each in outputs if call.of_outputs],
        *[torch.empty_like(each, dtype=working) for each in lses if call.of_lses],
    )


def _launch_gradient(call: Backward, results: tuple[Tensor, ...]) -> None:
    split = len(call.parts) // 2 * call.of_outputs
    gradients = results[:split], results[split:]
    _C.merge_attention_backward(
        workspace, None, call.dim, call.base, *halves(call.parts), *call.upstream, *gradients
    )


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    results = gradient(_with_batch(size, batch_dims, call))
    return results, (0,) * len(results)


forward: Operator = Operator(
    "merge_attention(int dim, float base, ScalarType dtype, Tensor[] parts) -> (Tensor, Tensor)",
    takes=Forward,
    returns=Merged,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    batched=lambda *given: (forward(_with_batch(*given)), Merged(0, 0)),
    save=_save,
    backward=_backward,
)
gradient = Operator(
    "merge_attention_backward(int dim, float base, bool of_outputs, bool of_lses, "
    "Tensor output_upstream, Tensor lse_upstream, Tensor[] parts) -> Tensor[]",
    takes=Backward,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
