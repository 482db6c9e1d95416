"""The linear forms against soft targets as PyTorch operators, which go as operators.py says."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec import linear
from fusedops._spec.linear import Teacher
from fusedops._spec.soft import Soft, as_tokens, check_range
from fusedops._spec.tokens import FORMS, Results, detail_fields, details_of
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.logits import composed, soft_composed
from fusedops._torch.logits import soft as shared
from fusedops._torch.logits.passes import Upstream

from . import flops, loop, operators
from .loop import Head
from .operators import Outputs, Wanted, like

_MODELS_SCHEMA = (
    f"{operators.HEAD_SCHEMA}, Tensor? teacher_input, Tensor? teacher_weight, "
    "Tensor? teacher_bias, ScalarType teacher_dtype"
)
_OPERANDS = (*operators.OPERANDS, "target")


class Forward(NamedTuple):
    head: Head
    teacher: Teacher
    soft: Soft
    dtype: torch.dtype
    wanted: Wanted  # formed at once
    of_scale: bool


class Backward(NamedTuple):
    head: Head
    teacher: Teacher
    soft: Soft
    upstream: Tensor
    divisor: Tensor | None
    wanted: Wanted
    of_scale: bool
    of_target: bool


class Found(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    scale: Any
    target: Any


def _allocate(call: Forward) -> Outputs:
    head, teacher, soft, dtype, wanted, of_scale = call
    input, form = head.input, FORMS[soft.form]
    working = shared.stats_dtype(dtype, input, teacher.input if soft.has_teacher else soft.target)
    check_range(soft, working == torch.float64)
    shape = input.shape[:-1]
    made = {
        field: input.new_empty(shape, dtype=torch.int64 if field == "argmax" else working)
        for field in detail_fields(soft)
    }
    if form.is_mean:
        made["divisor"] = input.new_empty((), dtype=working)
    results = Results(input.new_empty(() if form.is_reduced else shape, dtype=dtype), **made)
    return operators.with_formed(results, head, wanted, of_scale, working)


def _launch(call: Forward, outputs: Outputs) -> None:
    loop.run_soft(call.head, call.teacher, call.soft, outputs, outputs.formed(), is_backward=False)


def _composed(call: Forward) -> Outputs:
    head, teacher, soft = call.head, call.teacher, call.soft

    def logits_of(model: Head | Teacher) -> Tensor:
        input = composed.kept(model.input, soft.token_mask)
        return composed.product(input, model.weight, model.bias, model.dtype, as_tokens(soft))

    own = soft._replace(target=logits_of(teacher)) if soft.has_teacher else soft
    results = soft_composed.results(logits_of(head), -1, own, call.dtype)
    return Outputs(results.picked, None, None, None, None, **details_of(results, soft))


def _save(ctx: Any, call: Forward, outputs: Outputs) -> None:
    head, teacher, soft = call.head, call.teacher, call.soft
    formed = operators.keep_formed(ctx, head, soft.scale, outputs)
    by_products = outputs.divisor, *formed, *details_of(outputs, soft).values()
    ctx.teacher_dtype = teacher.dtype
    models = head.input, head.weight, head.bias, teacher.input, teacher.weight, teacher.bias
    shared.save_call(ctx, soft, by_products, outputs.divisor, *models)


def _backward(ctx: Any, needs: Needs, upstream: Outputs) -> Gradients:
    of_input, of_weight, of_bias, of_scale, of_target = [needs[name] for name in _OPERANDS]
    wanted = Wanted(of_input, of_weight, of_bias)
    if upstream.picked is None or not (any(wanted) or of_scale or of_target):
        return {}
    found = None if of_target else operators.hand_over(ctx, [*wanted, of_scale], upstream)
    if found is not None:
        return dict(zip(operators.OPERANDS, found, strict=True))
    flops.join_counters()
    soft, (divisor, input, weight, bias, *of_teacher) = shared.saved_call(ctx)
    head = Head(input, weight, bias, None, ctx.product_dtype, ctx.workspace_bytes)
    teacher = Teacher._make([*of_teacher, ctx.teacher_dtype])
    soft = soft._replace(details=0)
    call = Backward(head, teacher, soft, upstream.picked, divisor, wanted, of_scale, of_target)
    return dict(zip(_OPERANDS, gradient(call), strict=True))


def _allocate_gradient(call: Backward) -> Found:
    head, soft = call.head, call.soft
    operands = head.input, head.weight, head.bias, soft.scale, soft.target
    return Found(*map(like, operands, (*call.wanted, call.of_scale, call.of_target)))


def _launch_gradient(call: Backward, found: Found) -> None:
    upstream = Upstream(None, call.divisor, call.upstream.contiguous())
    gradients = linear.Gradients(found.input, found.weight, found.bias, found.scale)
    loop.run_soft(call.head, call.teacher, call.soft, upstream, gradients, True, found.target)


def _composed_gradient(call: Backward) -> Found:
    head, teacher, soft, upstream, *_ = call

    def loss(input: Tensor, weight: Tensor, bias: Any, scale: Any, target: Any) -> Outputs:
        own = head._replace(input=input, weight=weight, bias=bias)
        options = soft._replace(scale=scale, target=target)
        return _composed(Forward(own, teacher, options, upstream.dtype, Wanted(), False))

    operands = head.input, head.weight, head.bias, soft.scale, soft.target
    wanted = (*call.wanted, call.of_scale, call.of_target)
    return Found(*composed.pulled_back(loss, operands, wanted, [upstream]))


def _flops(call: Forward | Backward) -> int:
    head, soft, wanted = call.head, call.soft, call.wanted
    taken = math.prod(head.input.shape[:-1])
    # A compiler also asks, with tensors that have no values.
    if type(soft.token_mask) is Tensor and loop.skips_masked(soft):
        taken = int(soft.token_mask.sum())
    of_teacher = call.teacher.weight.numel() if soft.has_teacher else 0
    return 2 * taken * (head.weight.numel() * (1 + wanted.of_input + wanted.of_weight) + of_teacher)


forward = Operator(
    f"linear_soft_loss({_MODELS_SCHEMA}, {shared.SCHEMA}, ScalarType dtype,"
    f" {operators.WANTED_SCHEMA}, bool of_scale) -> ({operators.OUTPUTS_SCHEMA})",
    takes=Forward,
    returns=Outputs,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    save=_save,
    backward=_backward,
)
gradient = Operator(
    f"linear_soft_loss_backward({_MODELS_SCHEMA}, {shared.SCHEMA}, Tensor upstream,"
    f" Tensor? divisor, {operators.WANTED_SCHEMA}, bool of_scale, bool of_target)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    takes=Backward,
    returns=Found,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
)
flops.register(forward, _flops)
flops.register(gradient, _flops)
