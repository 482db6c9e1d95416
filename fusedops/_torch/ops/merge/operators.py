"""merge_attention and its gradient as PyTorch operators.

Both end in `parts`: the outputs, then as many LSEs. `dim` is LISTED, or where one pair is stacked.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import reduced_shape
from fusedops._spec.merge import LISTED
from fusedops._torch.base.batching import batch_first
from fusedops._torch.base.composed import Exponentials, working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Operator


def _halves(items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return tuple(items[: len(items) // 2]), tuple(items[len(items) // 2 :])


def _weights(
    dim: int, base: float, dtype: torch.dtype, parts: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Parts first: outputs with the empty ones zeroed, emptiness, weights. Then the merged LSE."""
    working = working_dtype(dtype, *parts)
    outputs, lses = (
        torch.stack([each.to(working) for each in half])
        if dim == LISTED
        else half[0].to(working).movedim(dim, 0)
        for half in _halves(parts)
    )
    empty = lses.isinf()
    sums = Exponentials(torch.where(empty, -math.inf, lses), [0], math.log(base))
    lse = torch.where(sums.is_empty, -math.inf, sums.shift + sums.log_total() / math.log(base))
    return torch.where(empty[..., None], 0, outputs), empty, sums.terms / sums.total, lse[0]


def _composed(dim: int, base: float, dtype: torch.dtype, *parts: Tensor) -> tuple[Tensor, Tensor]:
    outputs, _, weights, lse = _weights(dim, base, dtype, parts)
    return (weights[..., None] * outputs).sum(0).to(dtype), lse.real.to(
        working_dtype(dtype.to_real())
    )


def _allocate(dim: int, base: float, dtype: torch.dtype, *parts: Tensor) -> tuple[Tensor, Tensor]:
    shape = reduced_shape(parts[0].shape, [dim], keepdim=False)
    return parts[0].new_empty(shape, dtype=dtype), parts[0].new_empty(
        shape[:-1], dtype=working_dtype(dtype)
    )


def _launch(dim: int, base: float, dtype: torch.dtype, *rest: Any) -> None:
    *parts, (output, lse) = rest
    _C.merge_attention(workspace, None, dim, base, *_halves(parts), output, lse)


def _with_batch(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    dim, *rest = batch_first(size, batch_dims, given)
    return [dim if dim == LISTED else dim + 1, *rest]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.dim, ctx.base, _, *parts = inputs
    ctx.save_for_backward(*parts)


def _backward(ctx: Any, needs: Sequence[bool], *upstream: Tensor) -> tuple[Tensor | None, ...]:
    parts = ctx.saved_tensors
    wanted = [any(half) for half in _halves(needs[3:])]
    found = iter(gradient(ctx.dim, ctx.base, *wanted, *upstream, *parts))
    gradients = [
        next(found).to(part.dtype) if is_wanted else None
        for is_wanted, half in zip(wanted, _halves(parts), strict=True)
        for part in half
    ]
    return (None, None, None, *gradients)


def _composed_gradient(
    dim: int,
    base: float,
    of_outputs: bool,
    of_lses: bool,
    pull: Tensor,
    lse_pull: Tensor,
    *parts: Tensor,
) -> tuple[Tensor, ...]:
    outputs, empty, weights, _ = _weights(dim, base, pull.dtype, parts)
    dots = (outputs * pull).sum(-1)
    centred = (dots - (weights * dots).sum(0)) * math.log(base)

    def as_parts(stacked: Tensor) -> Sequence[Tensor]:
        return stacked.unbind() if dim == LISTED else [stacked.movedim(0, dim)]

    to_outputs = as_parts(torch.where(empty[..., None], 0, weights[..., None] * pull))
    to_outputs = [each.to(part.dtype) for each, part in zip(to_outputs, parts, strict=False)]
    to_lses = as_parts(torch.where(empty, 0, weights * (centred + lse_pull)))
    return (*(to_outputs if of_outputs else ()), *(to_lses if of_lses else ()))


def _allocate_gradient(
    dim: int,
    base: float,
    of_outputs: bool,
    of_lses: bool,
    pull: Tensor,
    lse_pull: Tensor,
    *parts: Tensor,
) -> tuple[Tensor, ...]:
    outputs, lses = _halves(parts)
    working = working_dtype(pull.dtype, lse_pull, *parts)
    return (
        *[torch.empty_like(each) for each in outputs if of_outputs],
        *[torch.empty_like(each, dtype=working) for each in lses if of_lses],
    )


def _launch_gradient(
    dim: int,
    base: float,
    of_outputs: bool,
    of_lses: bool,
    pull: Tensor,
    lse_pull: Tensor,
    *rest: Any,
) -> None:
    *parts, results = rest
    split = len(parts) // 2 * of_outputs
    _C.merge_attention_backward(
        workspace,
        None,
        dim,
        base,
        *_halves(parts),
        pull,
        lse_pull,
        results[:split],
        results[split:],
    )


def _batched_gradient(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    results = gradient(*_with_batch(size, batch_dims, given))
    return results, (0,) * len(results)


forward: Operator = Operator(
    "merge_attention(int dim, float base, ScalarType dtype, Tensor[] parts) -> (Tensor, Tensor)",
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    batched=lambda *call: (forward(*_with_batch(*call)), (0, 0)),
    save=_save,
    backward=_backward,
    list_at=3,
)
gradient = Operator(
    "merge_attention_backward(int dim, float base, bool of_outputs, bool of_lses, "
    "Tensor output_upstream, Tensor lse_upstream, Tensor[] parts) -> Tensor[]",
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
    list_at=6,
)
