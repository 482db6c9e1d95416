"""logsumexp and its gradient as PyTorch operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import reduced_shape
from fusedops._torch.base import composed
from fusedops._torch.base.batching import align_ranks, batch_first
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Operator

from . import scores


def _allocate(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    keep_stats: bool,
) -> tuple[Tensor, Tensor | None]:
    shape = reduced_shape(scores.shape_of(input, scale, bias, mask), dims, keepdim)
    result = input.new_empty(shape, dtype=dtype)
    if not keep_stats:
        return result, None
    return result, input.new_empty(
        (2, *shape), dtype=composed.working_dtype(dtype, input, scale, bias)
    )


def _launch(*args: Any) -> None:
    result, stats = args[-1]
    _C.logsumexp(workspace, None, *args[:6], stats, result)  # type: ignore[call-arg]


def _batched(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    args = batch_first(size, batch_dims, given)
    align_ranks(args, scores.POSITIONS)
    result, stats = forward(*args)
    return (result, stats), (0, None if stats is None else 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    input, scale, _, bias, mask = inputs[:5]
    stats = output[1]
    if stats is not None:
        ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(input, scale, bias, mask, stats)
    scores.remember_operands(ctx, inputs)


def _backward(
    ctx: Any, needs: Sequence[bool], upstream: Tensor | None, _: object
) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(needs)
    input, scale, bias, mask, stats = ctx.saved_tensors
    operands = input, scale, ctx.scale_number, bias, mask, ctx.dims, stats, upstream
    return scores.operand_gradients(
        ctx, needs, input, scale, upstream, lambda *factor: gradient(*operands, *factor)
    )


def _allocate_gradient(
    input: Tensor,
    scale: Tensor | None,
    number: float,
    bias: Tensor | None,
    mask: Tensor | None,
    *rest: Any,
) -> Tensor:
    shape = scores.shape_of(input, scale, bias, mask)
    if shape == input.shape:
        return torch.empty_like(input, dtype=rest[-1])
    return input.new_empty(shape, dtype=rest[-1])


def _launch_gradient(*args: Any) -> None:
    *operands, dims, stats, upstream, factor, factor_number, _, result = args
    if stats is None and len(dims) > 1:  # a graph that was traced with no gradient in mind
        stats = forward.run(*operands, dims, False, upstream.dtype, True)[1]
    _C.logsumexp_backward(
        workspace, None, *operands, dims, stats, upstream, factor, factor_number, result
    )  # type: ignore[call-arg]


def _batched_gradient(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    stats, factor = 6, 8
    args = batch_first(size, batch_dims, given)
    align_ranks(args, (*scores.POSITIONS, factor))
    if args[stats] is not None:
        args[stats] = args[stats].transpose(0, 1)
    return gradient(*args), 0


forward = Operator(
    f"logsumexp({scores.SCHEMA}, bool keepdim, ScalarType dtype, bool keep_stats)"
    " -> (Tensor, Tensor?)",
    allocate=_allocate,
    launch=_launch,
    composed=composed.logsumexp,
    batched=_batched,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    f"logsumexp_backward({scores.SCHEMA}, Tensor? stats, {scores.FACTOR_SCHEMA}) -> Tensor",
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=composed.logsumexp_backward,
    batched=_batched_gradient,
)
