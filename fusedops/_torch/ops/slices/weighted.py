"""log(sum(weights * exp(input))) and its gradients as PyTorch operators.

The gradients come from logsumexp's kernels, which take the stats' sum with either sign.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import formulas
from fusedops._spec.arguments import Shape, broadcast, reduced_shape
from fusedops._torch.base import tensors
from fusedops._torch.base.batching import aligned, batch_first
from fusedops._torch.base.composed import sum_over, working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator

from .gradients import broadcast_dims
from .scores import after_batch

SCHEMA = "Tensor input, Tensor weights, int[] dims"


class Terms(NamedTuple):
    input: Tensor
    weights: Tensor
    dims: list[int]


class Forward(NamedTuple):
    terms: Terms
    keepdim: bool
    dtype: torch.dtype  # the widest
    with_signs: bool
    keep_stats: bool


class Results(NamedTuple):
    lse: Any
    signs: Any
    stats: Any = None


class Backward(NamedTuple):
    terms: Terms
    stats: Any
    upstream: Tensor
    of_weights: bool  # or of the input
    summed: list[int]  # dims that the weights' gradient is summed over, and keeps
    dtype: torch.dtype


def logsumexp(
    input: Tensor,
    weights: Tensor,
    dims: list[int],
    keepdim: bool,
    dtype: torch.dtype,
    with_signs: bool,
) -> Results:
    both = [input, weights]
    keep_stats = tensors.needs_gradient(both)
    call = Forward(Terms(input, weights, dims), keepdim, dtype, with_signs, keep_stats)
    has_kernel = tensors.has_kernel(both) and not tensors.is_dtensor(*both)
    return forward(call) if has_kernel else _composed(call)  # type: ignore[no-any-return]


def _shape_of(terms: Terms) -> Shape:
    return broadcast(terms.input.shape, "weights", terms.weights.shape)


def _widened(terms: Terms, dtype: torch.dtype) -> Terms:
    working = working_dtype(dtype)
    return Terms(terms.input.to(working), terms.weights.to(working), terms.dims)


def _with_batch(terms: Terms) -> Terms:
    input, weights = aligned(terms.input, terms.weights)
    return Terms(input, weights, after_batch(terms.dims))


def _allocate(call: Forward) -> Results:
    new = call.terms.input.new_empty
    shape = reduced_shape(_shape_of(call.terms), call.terms.dims, call.keepdim)
    return Results(
        new(shape, dtype=call.dtype),
        new(shape, dtype=call.dtype) if call.with_signs else None,
        new((2, *shape), dtype=working_dtype(call.dtype)) if call.keep_stats else None,
    )


def _launch(call: Forward, results: Results) -> None:
    _C.weighted_logsumexp(workspace, None, *call.terms, results.stats, results.signs, results.lse)


def _composed(call: Forward) -> Results:
    terms = _widened(call.terms, call.dtype)
    lse, signs = formulas.logsumexp(torch, *terms, call.keepdim, call.with_signs)
    return Results(lse.to(call.dtype), None if signs is None else signs.to(call.dtype))


def _batched(size: int, batch_dims: Forward, call: Forward) -> Any:
    terms = _with_batch(batch_first(size, batch_dims.terms, call.terms))
    results = forward(call._replace(terms=terms))
    return results, Results(0, 0 if call.with_signs else None, None if results.stats is None else 1)


def _save(ctx: Any, call: Forward, results: Results) -> None:
    ctx.mark_non_differentiable(*[each for each in results[1:] if each is not None])
    ctx.set_materialize_grads(False)
    input, weights, ctx.dims = call.terms
    ctx.save_for_backward(input, weights, results.stats)


def _backward(ctx: Any, needs: Needs, upstream: Results) -> Gradients:
    if upstream.lse is None:
        return {}
    input, weights, stats = ctx.saved_tensors
    terms, found = Terms(input, weights, ctx.dims), {}
    shape = _shape_of(terms)
    if needs["input"]:
        summed = broadcast_dims(input.shape, shape)
        dtype = working_dtype(input.dtype) if summed else input.dtype
        whole = gradient(Backward(terms, stats, upstream.lse, False, [], dtype))
        found["input"] = sum_over(whole, summed).to(input.dtype).reshape(input.shape)
    if needs["weights"]:
        summed = broadcast_dims(weights.shape, shape)
        call = Backward(terms, stats, upstream.lse, True, summed, weights.dtype)
        found["weights"] = gradient(call).reshape(weights.shape)
    return found


def _allocate_gradient(call: Backward) -> Tensor:
    input, shape = call.terms.input, reduced_shape(_shape_of(call.terms), call.summed, True)
    if shape == input.shape:
        return torch.empty_like(input, dtype=call.dtype)
    return input.new_empty(shape, dtype=call.dtype)


def _launch_gradient(call: Backward, result: Tensor) -> None:
    (input, weights, dims), stats, upstream, of_weights, summed, _ = call
    shape = _shape_of(call.terms)
    if 0 in shape:
        result.zero_()
        return
    if stats is None:  # the graph was traced with no gradient in mind
        stats = forward.run(Forward(call.terms, False, upstream.dtype, False, True)).stats
    mask = weights != 0
    if of_weights:  # a weight of 0 has a gradient too, unless its entry's term would overflow
        top = stats[0].reshape(reduced_shape(shape, dims, True))
        mask = mask | (input < top + formulas.largest_gap(top))
    read = input, None, 1.0, None, mask, dims, stats, upstream
    if summed:
        _C.logsumexp_backward_sums(workspace, None, *read, None, None, result)
    else:
        _C.logsumexp_backward(workspace, None, *read, None if of_weights else weights, 1.0, result)


def _composed_gradient(call: Backward) -> Tensor:
    terms = _widened(call.terms, call.upstream.dtype)
    each = formulas.WeightedSum(torch, *terms)
    factor = torch.where(each.is_zero, 0, call.upstream.reshape(each.total.shape)) / each.total
    whole = each.exponentials * factor
    return sum_over(whole if call.of_weights else whole * terms.weights, call.summed).to(call.dtype)


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    terms, stats, upstream, of_weights, summed, dtype = batch_first(size, batch_dims, call)
    stats = None if stats is None else stats.transpose(0, 1)
    batched = Backward(_with_batch(terms), stats, upstream, of_weights, after_batch(summed), dtype)
    return gradient(batched), 0


forward = Operator(
    f"weighted_logsumexp({SCHEMA}, bool keepdim, ScalarType dtype, bool with_signs,"
    " bool keep_stats) -> (Tensor, Tensor?, Tensor?)",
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
    f"weighted_logsumexp_backward({SCHEMA}, Tensor? stats, Tensor upstream, bool of_weights,"
    " int[] summed, ScalarType dtype) -> Tensor",
    takes=Backward,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
