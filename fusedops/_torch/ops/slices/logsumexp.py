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
    operand_gradients,
    remember_operands,
)

# Up to this length, backward finds a slice's maximum and sum again for less than storing them.
_LONGEST_RECOMPUTED = 128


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


def _is_short(request: Request) -> bool:
    dims = request.dims
    if len(dims) != 1:
        return len(dims) == 0
    short = request.shape[dims[0]] <= _LONGEST_RECOMPUTED
    if torch.compiler.is_compiling():
        # A plain comparison would split a dynamic size into two graphs.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(short)
    return bool(short)


def logsumexp(request: Request) -> Any:
    keep_stats = needs_gradient(request.floats) and not _is_short(request)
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


def _backward(ctx: Any, needs: Needs, upstream: Results) -> Gradients:
    if upstream.lse is None:
        return {}
    input, scale, bias, mask, stats = ctx.saved_tensors
    scores = Scores(input, scale, ctx.scale_number, bias, mask)

    def times(factor: Factor) -> Any:
        return gradient(Backward(scores, ctx.dims, stats, upstream.lse, factor))

    return operand_gradients(ctx, needs, input, scale, upstream.lse, times)


def _allocate_gradient(call: Backward) -> Any:
    input, shape = call.scores.input, shape_of(call.scores)
    if shape == input.shape:
        return torch.empty_like(input, dtype=call.factor.dtype)
    return input.new_empty(shape, dtype=call.factor.dtype)


def _launch_gradient(call: Backward, result: Tensor) -> None:
    scores, dims, stats, upstream, factor = call
    if stats is None and len(dims) > 1:  # a graph that was traced with no gradient in mind
        stats = forward.run(Forward(scores, dims, False, upstream.dtype, True)).stats
    _C.logsumexp_backward(
        workspace, None, *scores, dims, stats, upstream, factor.tensor, factor.number, result
    )


def _composed_gradient(call: Backward) -> Tensor:
    sums = Exponentials(composed_scores(call.scores, call.upstream.dtype), call.dims)
    weight = torch.where(sums.is_empty, 0, call.upstream.reshape(sums.total.shape)) / sums.total
    return composed_product(sums.terms * weight, call.factor, call.scores.mask)


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    scores, dims, stats, upstream, factor = batch_first(size, batch_dims, call)
    scores, tensor = aligned_scores(scores, factor.tensor)
    stats = None if stats is None else stats.transpose(0, 1)
    factor = factor._replace(tensor=tensor)
    return gradient(Backward(scores, after_batch(dims), stats, upstream, factor)), 0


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
