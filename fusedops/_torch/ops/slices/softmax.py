"""softmax, log_softmax and their gradient as PyTorch operators."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops import _C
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
    *rest: Any,
) -> Tensor:
    return input.new_empty(scores.shape_of(input, scale, bias, mask), dtype=rest[-1])


def _launch(*args: Any) -> None:
    *operands, _dtype, result = args
    _C.softmax(workspace, None, *operands, result)  # type: ignore[call-arg]


def _batched(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    args = batch_first(size, batch_dims, given)
    align_ranks(args, scores.POSITIONS)
    return forward(*args), 0


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, scale, _, _, mask, _, ctx.log, _ = inputs
    # As in PyTorch, the result is saved and the input may be freed, unless a scale may need it.
    ctx.save_for_backward(output, None if scale is None else input, scale, mask)
    scores.remember_operands(ctx, inputs)


def _backward(ctx: Any, needs: Sequence[bool], upstream: Tensor) -> tuple[Tensor | None, ...]:
    result, input, scale, mask = ctx.saved_tensors
    operands = result, mask, ctx.dims, ctx.log, upstream
    return scores.operand_gradients(
        ctx, needs, input, scale, upstream, lambda *factor: gradient(*operands, *factor)
    )


def _allocate_gradient(result: Tensor, *rest: Any) -> Tensor:
    return result.new_empty(result.shape, dtype=rest[-1])


def _launch_gradient(*args: Any) -> None:
    *operands, _dtype, result = args
    _C.softmax_backward(workspace, None, *operands, result)  # type: ignore[call-arg]


def _batched_gradient(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    result, mask, upstream, factor = 0, 1, 4, 5
    args = batch_first(size, batch_dims, given)
    align_ranks(args, (result, mask, upstream, factor))
    return gradient(*args), 0


forward = Operator(
    f"softmax({scores.SCHEMA}, bool log, ScalarType dtype) -> Tensor",
    allocate=_allocate,
    launch=_launch,
    composed=composed.softmax,
    batched=_batched,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    "softmax_backward(Tensor result, Tensor? mask, int[] dims, bool log, "
    f"{scores.FACTOR_SCHEMA}) -> Tensor",
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=composed.softmax_backward,
    batched=_batched_gradient,
)
