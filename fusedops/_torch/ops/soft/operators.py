"""A loss against soft targets and its gradient as PyTorch operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import without
from fusedops._spec.soft import Soft, check_range, stats_fields
from fusedops._spec.tokens import FORMS
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.logits import composed, soft_composed
from fusedops._torch.logits import soft as shared

_OPERANDS = ("logits", "target", "scale")


class Forward(NamedTuple):
    logits: Tensor
    dim: int
    soft: Soft
    dtype: torch.dtype
    keep_stats: bool


class Outputs(NamedTuple):
    picked: Any
    stats: Any = None
    divisor: Any = None  # of a mean


class Backward(NamedTuple):
    logits: Tensor
    dim: int
    soft: Soft
    upstream: Outputs  # with the loss's gradient in its place
    of_logits: bool
    of_target: bool
    of_scale: bool


class Found(NamedTuple):
    logits: Any
    target: Any
    scale: Any


def _allocate(call: Forward) -> Outputs:
    logits, dim, soft, dtype, keep_stats = call
    shape, form = without(logits.shape, dim), FORMS[soft.form]
    working = shared.stats_dtype(dtype, logits, soft.target)
    check_range(soft, working == torch.float64)
    loss = logits.new_empty(() if form.is_reduced else shape, dtype=dtype)
    if not keep_stats:
        return Outputs(loss)
    stats = logits.new_empty((stats_fields(soft), *shape), dtype=working)
    return Outputs(loss, stats, logits.new_empty((), dtype=working) if form.is_mean else None)


def _launch(call: Forward, outputs: Outputs) -> None:
    _C.soft_loss(workspace, None, call.logits, call.dim, call.soft, *outputs)


def _composed(call: Forward) -> Outputs:
    return Outputs(soft_composed.results(call.logits, call.dim, call.soft, call.dtype).picked)


def _save(ctx: Any, call: Forward, outputs: Outputs) -> None:
    ctx.dim = call.dim
    by_products = outputs.stats, outputs.divisor
    shared.save_call(ctx, call.soft, by_products, call.logits, *by_products)


def _backward(ctx: Any, needs: Needs, upstream: Outputs) -> Gradients:
    wanted = [needs[name] for name in _OPERANDS]
    if upstream.picked is None or not any(wanted):
        return {}
    soft, (logits, *by_products) = shared.saved_call(ctx)
    call = Backward(logits, ctx.dim, soft, Outputs(upstream.picked, *by_products), *wanted)
    return dict(zip(_OPERANDS, gradient(call), strict=True))


def _allocate_gradient(call: Backward) -> Found:
    logits, soft = call.logits, call.soft
    working = shared.stats_dtype(call.upstream.picked.dtype, logits, soft.target)
    return Found(
        torch.empty_like(logits) if call.of_logits else None,
        torch.empty_like(soft.target) if call.of_target else None,
        logits.new_empty(soft.scale.shape, dtype=working) if call.of_scale else None,
    )


def _launch_gradient(call: Backward, found: Found) -> None:
    logits, dim, soft, (upstream, stats, divisor), *_ = call
    if stats is None:  # a graph that was traced with no gradient in mind
        _, stats, divisor = forward.run(Forward(logits, dim, soft, upstream.dtype, True))
    _C.soft_loss_backward(workspace, None, logits, dim, soft, upstream, stats, divisor, *found)


def _composed_gradient(call: Backward) -> Found:
    logits, dim, soft, upstream, *wanted = call

    def loss(logits: Tensor, target: Tensor, scale: Any) -> Outputs:
        own = soft._replace(target=target, scale=scale)
        return _composed(Forward(logits, dim, own, upstream.picked.dtype, False))

    operands = logits, soft.target, soft.scale
    return Found(*composed.pulled_back(loss, operands, wanted, [upstream.picked]))


forward = Operator(
    f"soft_loss(Tensor logits, int dim, {shared.SCHEMA}, ScalarType dtype, bool keep_stats)"
    " -> (Tensor, Tensor?, Tensor?)",
    takes=Forward,
    returns=Outputs,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    f"soft_loss_backward(Tensor logits, int dim, {shared.SCHEMA}, Tensor upstream, Tensor? stats,"
    " Tensor? divisor, bool of_logits, bool of_target, bool of_scale)"
    " -> (Tensor?, Tensor?, Tensor?)",
    takes=Backward,
    returns=Found,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
)
