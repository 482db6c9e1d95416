"""softmax, log_softmax and their gradient as PyTorch operators."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import reduced_shape
from fusedops._spec.slices import Scores, shape_of
from fusedops._torch.base.batching import aligned, batch_first
from fusedops._torch.base.composed import Exponentials, sum_over, working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator

from .gradients import (
    NAMES,
    SUMS_SCHEMA,
    Sums,
    Targets,
    Wanted,
    needed_targets,
    operand_gradients,
    remember_operands,
)
from .scores import (
    FACTOR_SCHEMA,
    SCHEMA,
    Factor,
    Request,
    after_batch,
    aligned_scores,
    composed_product,
    composed_scores,
    masked,
)


class Forward(NamedTuple):
    scores: Scores
    dims: list[int]
    log: bool
    dtype: torch.dtype


class Backward(NamedTuple):
    result: Tensor
    mask: Any
    dims: list[int]
    log: bool
    upstream: Tensor
    factor: Factor


class Summing(NamedTuple):
    result: Tensor
    log: bool
    input: Any  # only for the scale's gradient
    scale: Any
    scale_number: float
    mask: Any
    dims: list[int]
    upstream: Tensor
    wanted: Wanted


def softmax(request: Request, log: bool = False) -> Any:
    call = Forward(request.scores, request.dims, log, request.dtype)
    return forward(call) if request.has_kernel() else _composed(call)


def log_softmax(request: Request) -> Any:
    return softmax(request, log=True)


def _allocate(call: Forward) -> Any:
    return call.scores.input.new_empty(shape_of(call.scores), dtype=call.dtype)


def _launch(call: Forward, result: Tensor) -> None:
    binding = _C.log_softmax if call.log else _C.softmax
    binding(workspace, None, *call.scores, call.dims, result)


def _infinite_slope(input: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros, with the derivative by `scale` that `composed_scores` leaves out of infinite entries.

    As in the kernels, it makes 0 of a gradient of 0 and infinity of any other. Three finite factors
    do that, where one infinite factor would make NaN of the 0.
    """
    input, scale = input.detach().to(dtype), scale.to(dtype)
    largest = torch.finfo(dtype).max
    steep = torch.where(input.isinf(), input.clamp(-largest, largest), 0)
    zeros = torch.where(input.isinf() & scale.isfinite(), scale - scale.detach(), 0)
    return zeros * steep * steep * steep


def _composed(call: Forward) -> Tensor:
    input, scale, _, _, mask = call.scores
    values = composed_scores(call.scores, call.dtype)
    if mask is not None:
        emptied = sum_over(mask.expand(values.shape), call.dims) == 0
        values = torch.where(emptied, 0, values)
    sums = Exponentials(values, call.dims)
    result = sums.exponents - sums.log_total() if call.log else sums.terms / sums.total
    if call.log and scale is not None:
        result = result + _infinite_slope(input, scale, values.dtype)
    return masked(result * sums.defined(), mask, -math.inf if call.log else 0).to(call.dtype)


def _batched(size: int, batch_dims: Forward, call: Forward) -> Any:
    scores, _ = aligned_scores(batch_first(size, batch_dims.scores, call.scores))
    return forward(call._replace(scores=scores, dims=after_batch(call.dims))), 0


def _save(ctx: Any, call: Forward, result: Tensor) -> None:
    input, scale, _, _, mask = call.scores
    # As in PyTorch, the result is saved and the input may be freed, unless a scale may need it.
    ctx.save_for_backward(result, None if scale is None else input, scale, mask)
    ctx.log = call.log
    remember_operands(ctx, call.scores, call.dims)


def gradients(
    log: bool, scores: Scores, dims: list[int], result: Tensor, upstream: Tensor, targets: Targets
) -> list[Any]:
    """Of the scores, it needs only what forward saves."""
    input, scale, number, _, mask = scores

    def times(factor: Factor) -> Any:
        return gradient(Backward(result, mask, dims, log, upstream, factor))

    def summed(wanted: Wanted) -> Any:
        return sums(Summing(result, log, input, scale, number, mask, dims, upstream, wanted))

    return operand_gradients(scores, result.shape, targets, times, summed)


def _backward(ctx: Any, needs: Needs, upstream: Tensor) -> Gradients:
    result, input, scale, mask = ctx.saved_tensors
    scores = Scores(input, scale, ctx.scale_number, None, mask)
    found = gradients(ctx.log, scores, ctx.dims, result, upstream, needed_targets(ctx, needs))
    return dict(zip(NAMES, found, strict=True))


def _allocate_gradient(call: Backward) -> Tensor:
    return call.result.new_empty(call.result.shape, dtype=call.factor.dtype)


def _launch_gradient(call: Backward, out: Tensor) -> None:
    result, mask, dims, log, upstream, factor = call
    binding = _C.log_softmax_backward if log else _C.softmax_backward
    binding(workspace, None, result, mask, dims, upstream, factor.tensor, factor.number, out)


def _scores_gradient(call: Backward | Summing, working: torch.dtype) -> Tensor:
    result, upstream = call.result.to(working), masked(call.upstream.to(working), call.mask, 0)
    if call.log:
        return upstream - result.exp() * sum_over(upstream, call.dims)
    return result * (upstream - sum_over(upstream * result, call.dims))


def _composed_gradient(call: Backward) -> Tensor:
    values = _scores_gradient(call, working_dtype(call.factor.dtype, call.result))
    return composed_product(values, call.factor, call.mask)


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    result, mask, dims, log, upstream, factor = batch_first(size, batch_dims, call)
    result, mask, upstream, tensor = aligned(result, mask, upstream, factor.tensor)
    factor = factor._replace(tensor=tensor)
    return gradient(Backward(result, mask, after_batch(dims), log, upstream, factor)), 0


def _allocate_sums(call: Summing) -> Sums:
    return call.wanted.allocate(call.result, call.result.shape)


def _dtype_of_sums(call: Summing) -> torch.dtype:
    return working_dtype(call.wanted.widest(), call.result, call.input, call.scale, call.upstream)


def _launch_sums(call: Summing, results: Sums) -> None:
    result, log, input, scale, number, mask, dims, upstream, _ = call
    if upstream.numel() == 0:
        return results.clear()
    shape = reduced_shape(upstream.shape, dims, True)
    norms = upstream.new_empty(shape, dtype=_dtype_of_sums(call))
    operands = result, log, input, scale, number, mask
    _C.softmax_backward_sums(workspace, None, *operands, dims, norms, upstream, *results)


def _composed_sums(call: Summing) -> Sums:
    scores = Scores(call.input, call.scale, call.scale_number, None, call.mask)
    return call.wanted.composed(_scores_gradient(call, _dtype_of_sums(call)), scores)


def _batched_sums(size: int, batch_dims: Summing, call: Summing) -> Any:
    result, log, input, scale, number, mask, dims, upstream, _ = batch_first(size, batch_dims, call)
    result, input, scale, mask, upstream = aligned(result, input, scale, mask, upstream)
    dims, wanted = after_batch(dims), call.wanted.batched()
    results = sums(Summing(result, log, input, scale, number, mask, dims, upstream, wanted))
    return results, results.batch_dims()


forward = Operator(
    f"softmax({SCHEMA}, bool log, ScalarType dtype) -> Tensor",
    takes=Forward,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    batched=_batched,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    f"softmax_backward(Tensor result, Tensor? mask, int[] dims, bool log, {FACTOR_SCHEMA})"
    " -> Tensor",
    takes=Backward,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
sums = Operator(
    "softmax_backward_sums(Tensor result, bool log, Tensor? input, Tensor? scale,"
    f" float scale_number, Tensor? mask, int[] dims, {SUMS_SCHEMA}",
    takes=Summing,
    returns=Sums,
    allocate=_allocate_sums,
    launch=_launch_sums,
    composed=_composed_sums,
    batched=_batched_sums,
)
