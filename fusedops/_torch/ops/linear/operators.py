"""The linear forms and their gradient as PyTorch operators.

A mean or a sum forms its gradients in forward, for an upstream gradient of 1. The first backward
rescales and hands them over. Any other backward makes the logits again.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.tokens import (
    EACH_LOSS,
    FUSED,
    GRADIENT,
    MEAN_LOSS,
    PARTIAL,
    PARTIAL_FIELDS,
    Tokens,
    is_reduced,
)
from fusedops._torch.base.private import process_group
from fusedops._torch.logits import composed as composed_tokens
from fusedops._torch.logits import passes
from fusedops._torch.parallel.block_exchange import BlockExchange
from fusedops._torch.parallel.vocabulary import Vocabulary

from . import flops
from .passes import ChunkLoop, Head, bytes_a_token, plan
from .products import rescaled

_HEAD_SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor? rows, ScalarType product_dtype, "
    "SymInt workspace_bytes"
)
_WANTED_SCHEMA = "bool of_input, bool of_weight, bool of_bias"
_TOKENS_AT = len(Head._fields)
_REST_AT = _TOKENS_AT + passes.FIELDS
_FP16_ROOM = 2.0**15
_LARGEST_FP16_LSE = 1024  # that a z-loss has room for


def _split(args: Sequence[Any]) -> tuple[Head, Tokens, Sequence[Any]]:
    return Head(*args[:_TOKENS_AT]), Tokens(*args[_TOKENS_AT:_REST_AT]), args[_REST_AT:]


def _like(operand: Tensor | None, wanted: bool, dtype: torch.dtype | None = None) -> Tensor | None:
    return operand.new_empty(operand.shape, dtype=dtype) if wanted and operand is not None else None


def _allocate(*args: Any) -> tuple[Any, ...]:
    head, tokens, (dtype, keep_stats, *wanted) = _split(args)
    results = passes.allocate_results(head.input, head.input.shape[:-1], tokens, dtype, keep_stats)
    formed = []
    for operand, is_wanted in zip(head[:3], wanted, strict=True):
        # fp16 has no room for a gradient whose loss scale is still to come.
        fits = operand is not None and operand.dtype == head.dtype != torch.float16
        formed.append(_like(operand, is_wanted, None if fits else torch.float32))
    unit_dtype = passes.stats_dtype(dtype, head.input)
    return *results, *formed, head.input.new_empty((), dtype=unit_dtype) if any(wanted) else None


def _fp16_gain(tokens: Tokens, like: Tensor) -> Tensor:
    """The upstream gradient that lifts the logits' gradient to the top of fp16's range."""
    bound = torch.full_like(like, abs(tokens.z_loss)) * (2 * _LARGEST_FP16_LSE)
    has_weights = tokens.weight is not None and tokens.weight.numel() > 0
    bound += tokens.weight.abs().max() if has_weights else 1
    return _FP16_ROOM / (bound * abs(tokens.scale_number)).clamp(min=1e-20)


def _forming_upstream(head: Head, tokens: Tokens, unit: Tensor) -> tuple[Any, Any]:
    """The upstream gradient and divisor to form with. `unit` becomes the factor left to apply."""
    divisor = composed_tokens.divisor_of(tokens, unit.dtype) if tokens.form == MEAN_LOSS else None
    if head.dtype != torch.float16:
        unit.fill_(1)
        return None, divisor
    gain = _fp16_gain(tokens, unit)
    unit.copy_(1 / gain if divisor is None else torch.where(divisor == 0, 0, 1 / gain / divisor))
    return gain, None


def _summed_in_fp32(gradients: Sequence[Tensor | None], tokens: Tokens) -> list[Tensor | None]:
    """The same, but for a 16-bit input gradient that ranks add up: it is rounded after that."""
    of_input, *others = gradients
    if of_input is not None and tokens.group is not None and of_input.itemsize == 2:
        of_input = torch.empty_like(of_input, dtype=torch.float32)
    return [of_input, *others]


def _complete_input_gradient(whole: Tensor | None, own: Tensor | None, tokens: Tokens) -> None:
    passes.sum_over_shards(own, tokens)
    if whole is not None and own is not None and own is not whole:
        whole.copy_(own)


def _launch(*args: Any) -> None:
    head, tokens, (dtype, *_, outputs) = _split(args)
    *formed, unit = outputs[5:]
    shape, vocabulary = head.input.shape[:-1], Vocabulary(tokens, len(head.weight))
    gradients = _summed_in_fp32(formed, tokens)
    loop = ChunkLoop(head, tokens, gradients)
    fields = PARTIAL_FIELDS + math.prod(tokens.indices.shape[len(shape) :])
    partial = head.input.new_empty(
        (fields, head.taken), dtype=passes.stats_dtype(dtype, head.input)
    )
    # Behind the first product, as the device is idle until then after skip_ignored's wait.
    forming = cache(lambda: (None, None) if unit is None else _forming_upstream(head, tokens, unit))

    def take_states(chunk: slice, tokens: Tokens, logits: Tensor, gradient: Tensor | None) -> None:
        upstream, divisor = forming()
        results = upstream, None, None, partial[:, chunk], divisor
        step = PARTIAL if gradient is None else FUSED
        passes.run(step, logits, 1, tokens, vocabulary, results, gradient)

    is_short = False
    if tokens.group is not None:
        needed = bytes_a_token(head, tokens, gradients)
        if is_short := head.workspace_bytes < needed:
            vocabulary.report_workspace(head.workspace_bytes, needed)
            for each in (partial, *[each for each in gradients if each is not None]):
                each.fill_(math.nan)
    if tokens.group is None or not is_reduced(tokens.form):
        if not is_short:
            loop.run(take_states)
        forming()
        passes.finish(loop.spread(partial), tokens, vocabulary, outputs[:5])
        return

    if gradients[0] is not None:
        vocabulary.announce_input_gradient()
    ranks = process_group(tokens.group).size()
    blocks = BlockExchange(vocabulary, partial, head.rows, math.prod(shape), ranks)
    in_one_pass = unit is not None and loop.chunks.can_hold_blocks

    def form(chunk: slice, tokens: Tokens, logits: Tensor, gradient: Tensor | None) -> None:
        if in_one_pass:
            take_states(chunk, tokens, logits, None)
        each, (upstream, divisor) = tokens._replace(form=EACH_LOSS), forming()
        merged = passes.allocate_results(logits, logits.shape[:1], each, partial.dtype, True)
        passes.finish_states(blocks.of_chunk(chunk), logits.shape[:1], each, vocabulary, merged)
        results = upstream, None, None, merged[3], divisor
        passes.run(GRADIENT, logits, 1, tokens, vocabulary, results, gradient)

    if in_one_pass:
        loop.chunks.end_with_blocks(blocks.ends)
    elif not is_short:
        ChunkLoop(head, tokens, [None] * 3).run(take_states)
        blocks.of_all()
    if unit is not None and not is_short:
        loop.run(form)
    passes.finish_states(blocks.of_all(), shape, tokens, vocabulary, outputs[:5])
    gain = forming()[0]
    if gain is None or gradients[0] is None:
        _complete_input_gradient(formed[0], gradients[0], tokens)
    else:  # summed without fp16's gain, which a rank with another autocast dtype lacks
        passes.sum_over_shards(gradients[0].mul_(unit), tokens)
        gradients[0].div_(torch.where(unit == 0, 1, unit))


def _logits(head: Head, tokens: Tokens) -> Tensor:
    return composed_tokens.logits_of(*head[:3], head.dtype, tokens)


def _composed(*args: Any) -> tuple[Any, ...]:
    head, tokens, (dtype, *_) = _split(args)
    return (*passes.composed_results(_logits(head, tokens), -1, tokens, dtype), *[None] * 6)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    head, tokens, _ = _split(inputs)
    ctx.head_options = head[4:]
    ctx.dtypes = [None if each is None else each.dtype for each in head[:3]]
    # Not among the saved tensors, which would keep them after they are handed over.
    ctx.formed = None if output[-1] is None else output[5:]
    passes.save(ctx, head[:4], tokens, output[3:])


def _hand_over(ctx: Any, needs: Sequence[bool], upstream: Tensor) -> list[Tensor | None] | None:
    if ctx.formed is None or torch.is_grad_enabled():
        return None
    *formed, unit = ctx.formed
    if any([need and each is None for need, each in zip(needs, formed, strict=False)]):
        return None
    factor = upstream * unit
    wanted = [(i, each) for i, each in enumerate(formed) if needs[i]]
    is_eager = not torch.compiler.is_dynamo_compiling()
    in_place = is_eager and _C.is_direct(factor)
    if is_eager:  # under a mode too, so that every rank takes a second backward the same way
        ctx.formed = None
    gradients: list[Tensor | None] = [None] * 3
    for i, each in wanted:
        dtype = ctx.dtypes[i]
        gradients[i] = (
            rescaled(each, factor, dtype)
            if in_place
            else (each.to(factor.dtype) * factor).to(dtype)
        )
    return gradients


def _backward(ctx: Any, needs: Sequence[bool], *upstream: Any) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(needs)
    if all([each is None for each in upstream[:3]]):
        return tuple(gradients)
    handed = _hand_over(ctx, needs, upstream[0])
    if handed is not None:
        return (*handed, *gradients[3:])
    flops.join_counters()
    operands, tokens, stats = passes.restore(ctx)
    scale = _TOKENS_AT + passes.SCALE_FIELD
    *gradients[:3], gradients[scale] = gradient(
        *operands, *ctx.head_options, *tokens, *stats, *upstream[:3], *needs[:3], needs[scale]
    )
    return tuple(gradients)


def _allocate_gradient(*args: Any) -> tuple[Tensor | None, ...]:
    head, tokens, rest = _split(args)
    return tuple(map(_like, (*head[:3], tokens.scale), rest[-4:]))


def _launch_gradient(*args: Any) -> None:
    head, tokens, (stats, divisor, *rest, (*gradients, of_scale)) = _split(args)
    upstream = rest[:3]
    if stats is None:  # a graph that was traced with no gradient in mind
        dtype = passes.upstream_dtype(upstream)
        stats, divisor = forward.run(*head, *tokens, dtype, True, False, False, False)[3:5]
    own_gradients = _summed_in_fp32(gradients, tokens)
    loop, is_shared = ChunkLoop(head, tokens, own_gradients), is_reduced(tokens.form)
    vocabulary = Vocabulary(tokens, len(head.weight))
    stats = loop.flat(stats, leading=1).contiguous()
    if not is_shared:
        upstream = [loop.flat(each) for each in upstream]
    sums = None if of_scale is None else stats.new_empty(head.taken)

    def kernel(chunk: slice, tokens: Tokens, logits: Tensor, gradient: Tensor | None) -> None:
        own = [each if each is None or is_shared else each[chunk] for each in upstream]
        results = *own, stats[:, chunk], divisor
        part = None if sums is None else sums[chunk]
        passes.run(GRADIENT, logits, 1, tokens, vocabulary, results, gradient, part)

    loop.run(kernel)
    _complete_input_gradient(gradients[0], own_gradients[0], tokens)
    passes.sum_over_shards(sums, tokens)
    if sums is not None:
        of_scale.copy_(loop.spread(sums))


def _composed_gradient(*args: Any) -> tuple[Tensor | None, ...]:
    head, tokens, (_, _, *rest) = _split(args)
    upstream, wanted = rest[:3], rest[3:]

    def results(input: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Any:
        own = tokens._replace(scale=scale)
        logits = _logits(Head(input, weight, bias, *head[3:]), own)
        return composed_tokens.results(logits, -1, own, passes.upstream_dtype(upstream))

    return composed_tokens.pulled_back(results, (*head[:3], tokens.scale), wanted, upstream)


def _flops_of(head: Head, products: int) -> int:
    return 2 * head.taken * head.weight.numel() * products


def _flops(*args: Any) -> int:
    head, tokens, (*_, outputs) = _split(args)
    *formed, unit = outputs[5:]
    products = 1 + sum([each is not None for each in formed[:2]])
    # A compiler also asks, with sizes that are symbols.
    if unit is not None and tokens.group is not None and type(_flops_of(head, 1)) is int:
        products += not plan(head, tokens, _summed_in_fp32(formed, tokens)).can_hold_blocks
    return _flops_of(head, products)


def _flops_of_gradient(*args: Any) -> int:
    head, _, (stats, *_, outputs) = _split(args)
    return _flops_of(head, 1 + (stats is None) + sum([each is not None for each in outputs[:2]]))


forward = passes.TokenOperator(
    f"linear_tokens({_HEAD_SCHEMA}, {passes.SCHEMA}, ScalarType dtype, bool keep_stats,"
    f" {_WANTED_SCHEMA}, {passes.LAST_SCHEMA})"
    f" -> ({passes.RESULTS_SCHEMA}, Tensor?, Tensor?, Tensor?, Tensor?)",
    _TOKENS_AT,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    save=_save,
    backward=_backward,
)
gradient = passes.TokenOperator(
    f"linear_tokens_backward({_HEAD_SCHEMA}, {passes.SCHEMA}, {passes.UPSTREAM_SCHEMA},"
    f" {_WANTED_SCHEMA}, bool of_scale, {passes.LAST_SCHEMA})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _TOKENS_AT,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
)
forward.count_flops_by(_flops)
gradient.count_flops_by(_flops_of_gradient)
