"""The linear forms and their gradient as PyTorch operators.

A mean or a sum forms its gradients in forward, for an upstream gradient of 1. The first backward
rescales and hands them over. So may results for each token, with a frozen head: see ahead.py.
Any other backward makes the logits again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import linear
from fusedops._spec.tokens import FORMS, Results, Tokens, ignored_index
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.logits import composed, passes
from fusedops._torch.logits.passes import Upstream

from . import flops, loop
from .loop import Head

HEAD_SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor? rows, ScalarType product_dtype, "
    "SymInt workspace_bytes"
)
WANTED_SCHEMA = "bool of_input, bool of_weight, bool of_bias"
OPERANDS = ("input", "linear_weight", "bias", "scale")  # as the schema names them


class Wanted(NamedTuple):
    of_input: bool = False
    of_weight: bool = False
    of_bias: bool = False


class Forward(NamedTuple):
    head: Head
    tokens: Tokens
    dtype: torch.dtype
    keep_stats: bool
    wanted: Wanted  # formed at once
    forms_scale: bool = False  # and so is the scale's gradient


class Outputs(NamedTuple):
    """The fields of Results, and the gradients that were formed."""

    picked: Any
    lse: Any
    entropy: Any
    stats: Any
    divisor: Any
    of_input: Any = None
    of_weight: Any = None
    of_bias: Any = None
    unit: Any = None
    of_scale: Any = None
    argmax: Any = None
    mean_logit: Any = None
    log_sum_sq_probs: Any = None
    entropy_detail: Any = None

    def formed(self) -> linear.Gradients:
        return linear.Gradients(
            self.of_input, self.of_weight, self.of_bias, self.of_scale, self.unit
        )


class Backward(NamedTuple):
    head: Head
    tokens: Tokens
    upstream: Upstream
    wanted: Wanted
    of_scale: bool


class HeadGradients(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    scale: Any


def like(operand: Tensor | None, wanted: bool) -> Tensor | None:
    return operand.new_empty(operand.shape) if wanted and operand is not None else None


def _formed_like(operand: Tensor | None, wanted: bool, products: torch.dtype) -> Tensor | None:
    if not wanted or operand is None:
        return None
    # fp16 has no room for a gradient whose loss scale is still to come.
    fits = operand.dtype == products != torch.float16
    return operand.new_empty(operand.shape, dtype=products if fits else torch.float32)


def _outputs(results: Results, *formed: Any) -> Outputs:
    picked, lse, entropy, stats, divisor, *details = results
    return Outputs(picked, lse, entropy, stats, divisor, *formed, *details)


def with_formed(
    results: Results, head: Head, wanted: Wanted, forms_scale: bool, working: torch.dtype
) -> Outputs:
    """Allocates the gradients that forward forms."""
    input = head.input
    return _outputs(
        results,
        _formed_like(input, wanted.of_input, head.dtype),
        _formed_like(head.weight, wanted.of_weight, head.dtype),
        _formed_like(head.bias, wanted.of_bias, head.dtype),
        input.new_empty((), dtype=working) if any(wanted) or forms_scale else None,
        input.new_empty(input.shape[:-1], dtype=working) if forms_scale else None,
    )


def _allocate(call: Forward) -> Outputs:
    head, tokens, dtype, keep_stats, wanted, forms_scale = call
    results = passes.allocate_results(head.input, head.input.shape[:-1], tokens, dtype, keep_stats)
    return with_formed(results, head, wanted, forms_scale, passes.stats_dtype(dtype, head.input))


def _launch(call: Forward, outputs: Outputs) -> None:
    head, tokens, formed = call.head, call.tokens, outputs.formed()
    if loop.run(head, tokens, outputs, formed, is_backward=False):
        return
    # A compiled call that expected the fused head.
    loop.run(head, tokens, outputs, linear.Gradients(), is_backward=False)
    ones = Upstream(outputs.stats, None, torch.ones_like(outputs.picked))
    loop.run(head, tokens, ones, linear.Gradients(formed.input), is_backward=True)


def _composed(call: Forward) -> Outputs:
    head, tokens = call.head, call.tokens
    logits = composed.logits_of(head.input, head.weight, head.bias, head.dtype, tokens)
    return _outputs(passes.composed_results(logits, -1, tokens, call.dtype), *[None] * 5)


def keep_formed(ctx: Any, head: Head, scale: Any, outputs: Outputs) -> linear.Gradients:
    input, weight, bias, _, ctx.product_dtype, ctx.workspace_bytes = head
    ctx.dtypes = [None if each is None else each.dtype for each in (input, weight, bias, scale)]
    formed = outputs.formed()
    # Not among the saved tensors, which would keep them after they are handed over.
    ctx.formed = None if formed.unit is None else formed
    return formed


def _save(ctx: Any, call: Forward, outputs: Outputs) -> None:
    formed = keep_formed(ctx, call.head, call.tokens.scale, outputs)
    passes.save_call(ctx, call.head[:4], call.tokens, outputs, *formed)


def _weigh_each_token(ctx: Any, upstream: Any) -> list[Any] | None:
    formed, is_eager = ctx.formed.input, not torch.compiler.is_dynamo_compiling()
    if is_eager:
        ctx.formed = None
    if upstream.lse is not None or upstream.entropy is not None:
        return None
    _, tokens, _ = passes.saved_call(ctx, upstream)
    factors = upstream.picked
    if ignored_index(tokens) is not None:
        factors = factors.masked_fill(tokens.indices == tokens.ignore_index, 0)
    factors = factors.reshape(*formed.shape[:-1], 1)
    in_place = is_eager and _C.is_direct(factors)
    weighed = formed.mul_(factors) if in_place else formed * factors
    return [weighed.to(ctx.dtypes[0]), None, None, None]


def hand_over(ctx: Any, is_wanted: Sequence[bool], upstream: Any) -> list[Any] | None:
    """The gradients that forward formed, if they will do. They go as `is_wanted` does, by operand.

    It reads `formed`, `tokens`, `dtypes` and `product_dtype` of `ctx`, and what `save_call` saves.
    """
    formed = ctx.formed
    if formed is None or torch.is_grad_enabled():
        return None
    if not FORMS[ctx.tokens.form].is_reduced:
        return _weigh_each_token(ctx, upstream)
    found = [formed[at] if wanted else None for at, wanted in enumerate(is_wanted)]
    if any([wanted and found[at] is None for at, wanted in enumerate(is_wanted)]):
        return None
    factor, is_direct = upstream.picked, False
    if not torch.compiler.is_dynamo_compiling():
        ctx.formed = None  # under a mode too, so that every rank takes a second backward alike
        is_direct = _C.is_direct(factor)
    if not is_direct or ctx.product_dtype == torch.float16:  # else the unit is 1
        factor = factor * formed.unit
    scaled = loop.rescaled if is_direct else _composed_rescaling
    return [
        None if each is None else scaled(each, factor, ctx.dtypes[at])
        for at, each in enumerate(found)
    ]


def _composed_rescaling(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (gradient.to(factor.dtype) * factor).to(dtype)


def _backward(ctx: Any, needs: Needs, upstream: Outputs) -> Gradients:
    if not passes.has_gradient(upstream):
        return {}
    is_wanted = [needs[name] for name in OPERANDS]
    found = hand_over(ctx, is_wanted, upstream) if any(is_wanted) else [None] * len(OPERANDS)
    if found is not None and not needs["token_weight"]:
        return dict(zip(OPERANDS, found, strict=True))
    flops.join_counters()
    (input, weight, bias, rows), tokens, pulled = passes.saved_call(ctx, upstream)
    head = Head(input, weight, bias, rows, ctx.product_dtype, ctx.workspace_bytes)
    if found is None:
        found = gradient(Backward(head, tokens, pulled, Wanted(*is_wanted[:3]), needs["scale"]))
    gradients = dict(zip(OPERANDS, found, strict=True))
    if needs["token_weight"]:
        gradients["token_weight"] = passes.token_weight_gradient(
            tokens, pulled, lambda own, dtype: forward(Forward(head, own, dtype, True, Wanted()))
        )
    return gradients


def _allocate_gradient(call: Backward) -> HeadGradients:
    head, wanted = call.head, call.wanted
    return HeadGradients(
        like(head.input, wanted.of_input),
        like(head.weight, wanted.of_weight),
        like(head.bias, wanted.of_bias),
        like(call.tokens.scale, call.of_scale),
    )


def _launch_gradient(call: Backward, found: HeadGradients) -> None:
    head, tokens, upstream, _, _ = call
    if upstream.stats is None:  # a graph that was traced with no gradient in mind
        dtype = passes.upstream_dtype(upstream.gradients())
        again = forward.run(Forward(head, tokens, dtype, True, Wanted()))
        upstream = upstream._replace(stats=again.stats, divisor=again.divisor)
    loop.run(head, tokens, upstream, linear.Gradients(*found), is_backward=True)


def _composed_gradient(call: Backward) -> HeadGradients:
    head, tokens, upstream = call.head, call.tokens, call.upstream.gradients()

    def results(input: Tensor, weight: Tensor, bias: Tensor | None, scale: Any) -> Results:
        own = tokens._replace(scale=scale, details=0)
        logits = composed.logits_of(input, weight, bias, head.dtype, own)
        return composed.results(logits, -1, own, passes.upstream_dtype(upstream))

    operands = head.input, head.weight, head.bias, tokens.scale
    wanted = (*call.wanted, call.of_scale)
    return HeadGradients(*composed.pulled_back(results, operands, wanted, upstream))


def _taken(head: Head) -> int:
    return math.prod(head.input.shape[:-1]) if head.rows is None else head.rows.shape[0]


def _flops_of(head: Head, wanted: Wanted, times_logits_are_made: int) -> int:
    products = times_logits_are_made + wanted.of_input + wanted.of_weight
    return 2 * _taken(head) * head.weight.numel() * products


def _flops(call: Forward) -> int:
    head, wanted = call.head, call.wanted
    once = _flops_of(head, wanted, 1)
    # A compiler also asks, with sizes that are symbols.
    if call.tokens.group is None or not (any(wanted) or call.forms_scale) or type(once) is not int:
        return once
    twice = loop.makes_logits_twice(head, call.tokens, _taken(head), wanted.of_input)
    return _flops_of(head, wanted, 1 + twice)


def _flops_of_gradient(call: Backward) -> int:
    return _flops_of(call.head, call.wanted, 1 + (call.upstream.stats is None))


def _forward(name: str, results: str) -> Operator:
    operator = Operator(
        f"{name}({HEAD_SCHEMA}, {passes.SCHEMA}, ScalarType dtype, bool keep_stats,"
        f" {WANTED_SCHEMA}, {passes.LAST_SCHEMA}, bool forms_scale=False) -> ({results})",
        takes=Forward,
        returns=Outputs,
        allocate=_allocate,
        launch=_launch,
        composed=_composed,
        save=_save,
        backward=_backward,
    )
    flops.register(operator, _flops)
    return operator


def forward_for(call: Forward) -> Operator:
    return _in_full if call.tokens.details or call.forms_scale else forward


_FIRST_OUTPUTS_SCHEMA = f"{passes.RESULTS_SCHEMA}, Tensor?, Tensor?, Tensor?, Tensor?"
OUTPUTS_SCHEMA = f"{_FIRST_OUTPUTS_SCHEMA}, Tensor?, {passes.DETAILS_SCHEMA}"
forward = _forward("linear_tokens", _FIRST_OUTPUTS_SCHEMA)
_in_full = _forward("linear_tokens_in_full", OUTPUTS_SCHEMA)
gradient = Operator(
    f"linear_tokens_backward({HEAD_SCHEMA}, {passes.SCHEMA}, {passes.UPSTREAM_SCHEMA},"
    f" {WANTED_SCHEMA}, bool of_scale, {passes.LAST_SCHEMA})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    takes=Backward,
    returns=HeadGradients,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
)
flops.register(gradient, _flops_of_gradient)
