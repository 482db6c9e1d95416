"""logsumexp and its gradient as PyTorch operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import reduced_shape
from fusedops._spec.slices import Scores, shape_of
from fusedops._torch.base.batching import batch_first
from fusedops._torch.base.composed import Exponentials
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.base.tensors import needs_gradient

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
    arithmetic_dtype,
    composed_product,
    composed_scores,
)


class Forward(NamedTuple):
    scores: Scores
    dims: list[int]
    keepdim: bool
    dtype: torch.dtype
    keep_stats: bool


class Results(NamedTuple):
    lse: Any
    stats: Any = None  # each slice's maximum and sum, along a first dim


class Backward(NamedTuple):
    scores: Scores
    dims: list[int]
    stats: Any
    upstream: Tensor
    factor: Factor


class Summing(NamedTuple):
    scores: Scores
    dims: list[int]
    stats: Any
    upstream: Tensor
    wanted: Wanted


def _holds(comparison: Any) -> bool:
    if torch.compiler.is_compiling():
        # A plain comparison would split a dynamic size into two graphs.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(comparison)
    return bool(comparison)


def _is_short(request: Request) -> bool:
    dims = request.dims
    if len(dims) != 1:
        return len(dims) == 0
    input, own = request.scores.input, dims[0] - len(request.shape)
    is_dense = -own <= input.ndim and _holds(input.stride(own) == 1)
    longest = _C.LONGEST_RECOMPUTED if is_dense else _C.LONGEST_RECOMPUTED_ACROSS
    return _holds(request.shape[own] <= longest)


def _sums_a_gradient(request: Request) -> bool:
    return any(each.requires_grad and each.shape != request.shape for each in request.floats)


def logsumexp(request: Request) -> Any:
    keep_stats = needs_gradient(request.floats) and (
        not _is_short(request) or _sums_a_gradient(request)
    )
    call = Forward(request.scores, request.dims, request.keepdim, request.dtype, keep_stats)
    return (forward(call) if request.has_kernel() else _composed(call)).lse


def _allocate(call: Forward) -> Results:
    scores = call.scores
    shape = reduced_shape(shape_of(scores), call.dims, call.keepdim)
    lse, stats = scores.input.new_empty(shape, dtype=call.dtype), None
    if call.keep_stats:
        stats = scores.input.new_empty((2, *shape), dtype=arithmetic_dtype(scores, call.dtype))
    return Results(lse, stats)


def _launch(call: Forward, results: Results) -> None:
    _C.logsumexp(workspace, None, *call.scores, call.dims, results.stats, results.lse)


def _composed(call: Forward) -> Results:
    lse = Exponentials(composed_scores(call.scores, call.dtype), call.dims).lse().to(call.dtype)
    return Results(lse if call.keepdim or not call.dims else lse.squeeze(list(call.dims)))


def _batched(size: int, batch_dims: Forward, call: Forward) -> Any:
    scores, _ = aligned_scores(batch_first(size, batch_dims.scores, call.scores))
    results = forward(call._replace(scores=scores, dims=after_batch(call.dims)))
    return results, Results(0, None if results.stats is None else 1)


def _save(ctx: Any, call: Forward, results: Results) -> None:
    input, scale, _, bias, mask = call.scores
    if results.stats is not None:
        ctx.mark_non_differentiable(results.stats)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(input, scale, bias, mask, results.stats)
    remember_operands(ctx, call.scores, call.dims)


def gradients(
    scores: Scores, dims: list[int], stats: Any, upstream: Tensor, targets: Targets
) -> list[Any]:
    def times(factor: Factor) -> Any:
        return gradient(Backward(scores, dims, stats, upstream, factor))

    def summed(wanted: Wanted) -> Any:
        return sums(Summing(scores, dims, stats, upstream, wanted))

    return operand_gradients(scores, shape_of(scores), targets, times, summed)


def _backward(ctx: Any, needs: Needs, upstream: Results) -> Gradients:
    if upstream.lse is None:
        return {}
    input, scale, bias, mask, stats = ctx.saved_tensors
    scores = Scores(input, scale, ctx.scale_number, bias, mask)
    found = gradients(scores, ctx.dims, stats, upstream.lse, needed_targets(ctx, needs))
    return dict(zip(NAMES, found, strict=True))


def _found_stats(call: Backward | Summing) -> Any:
    """For a graph that was traced with no gradient in mind."""
    return forward.run(Forward(call.scores, call.dims, False, call.upstream.dtype, True)).stats


def _allocate_gradient(call: Backward) -> Any:
    input, shape = call.scores.input, shape_of(call.scores)
    if shape == input.shape:
        return torch.empty_like(input, dtype=call.factor.dtype)
    return input.new_empty(shape, dtype=call.factor.dtype)


def _launch_gradient(call: Backward, result: Tensor) -> None:
    scores, dims, stats, upstream, factor = call
    if stats is None and len(dims) > 1:
        stats = _found_stats(call)
    _C.logsumexp_backward(
        workspace, None, *scores, dims, stats, upstream, factor.tensor, factor.number, result
    )


def _scores_gradient(call: Backward | Summing) -> Tensor:
    each = Exponentials(composed_scores(call.scores, call.upstream.dtype), call.dims)
    weight = torch.where(each.is_empty, 0, call.upstream.reshape(each.total.shape)) / each.total
    return each.terms * weight


def _composed_gradient(call: Backward) -> Tensor:
    return composed_product(_scores_gradient(call), call.factor, call.scores.mask)


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    scores, dims, stats, upstream, factor = batch_first(size, batch_dims, call)
    scores, tensor = aligned_scores(scores, factor.tensor)
    stats = None if stats is None else stats.transpose(0, 1)
    factor = factor._replace(tensor=tensor)
    return gradient(Backward(scores, after_batch(dims), stats, upstream, factor)), 0


def _allocate_sums(call: Summing) -> Sums:
    return call.wanted.allocate(call.scores.input, shape_of(call.scores))


def _launch_sums(call: Summing, results: Sums) -> None:
    scores, dims, stats, upstream, _ = call
    if 0 in shape_of(scores):
        return results.clear()
    stats = _found_stats(call) if stats is None else stats
    _C.logsumexp_backward_sums(workspace, None, *scores, dims, stats, upstream, *results)


def _composed_sums(call: Summing) -> Sums:
    return call.wanted.composed(_scores_gradient(call), call.scores)


def _batched_sums(size: int, batch_dims: Summing, call: Summing) -> Any:
    scores, dims, stats, upstream, _ = batch_first(size, batch_dims, call)
    scores, _ = aligned_scores(scores)
    stats = None if stats is None else stats.transpose(0, 1)
    results = sums(Summing(scores, after_batch(dims), stats, upstream, call.wanted.batched()))
    return results, results.batch_dims()


forward = Operator(
    f"logsumexp({SCHEMA}, bool keepdim, ScalarType dtype, bool keep_stats) -> (Tensor, Tensor?)",
    takes=Forward,
    returns=Results,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    batched=_batched,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    f"logsumexp_backward({SCHEMA}, Tensor? stats, {FACTOR_SCHEMA}) -> Tensor",
    takes=Backward,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
sums = Operator(
    f"logsumexp_backward_sums({SCHEMA}, Tensor? stats, {SUMS_SCHEMA}",
    takes=Summing,
    returns=Sums,
    allocate=_allocate_sums,
    launch=_launch_sums,
    composed=_composed_sums,
    batched=_batched_sums,
)
