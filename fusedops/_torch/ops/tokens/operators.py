"""cross_entropy and token_logprobs from logits, and their gradient, as PyTorch operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.token_shapes import without
from fusedops._spec.tokens import FORWARD, GRADIENT, PARTIAL, PARTIAL_FIELDS, Tokens, is_reduced
from fusedops._torch.base.batching import batch_first
from fusedops._torch.base.operator import Operator
from fusedops._torch.logits import composed as composed_tokens
from fusedops._torch.logits import passes
from fusedops._torch.parallel.vocabulary import Vocabulary

_TOKENS_AT = 2
_REST_AT = _TOKENS_AT + passes.FIELDS
_WEIGHT_AT = _TOKENS_AT + Tokens._fields.index("weight")


def _split(args: Sequence[Any]) -> tuple[Tensor, int, Tokens, Sequence[Any]]:
    return args[0], args[1], Tokens(*args[_TOKENS_AT:_REST_AT]), args[_REST_AT:]


def _allocate(*args: Any) -> tuple[Any, ...]:
    logits, dim, tokens, (dtype, keep_stats) = _split(args)
    return passes.allocate_results(logits, without(logits.shape, dim), tokens, dtype, keep_stats)


def _launch(*args: Any) -> None:
    logits, dim, tokens, (dtype, _, results) = _split(args)
    vocabulary = Vocabulary(tokens, logits.shape[dim])
    if tokens.group is None:
        passes.run(FORWARD, logits, dim, tokens, vocabulary, results)
        return
    shape = without(logits.shape, dim)
    fields = PARTIAL_FIELDS + math.prod(tokens.indices.shape[len(shape) :])
    partial = logits.new_empty((fields, *shape), dtype=passes.stats_dtype(dtype, logits))
    passes.run(PARTIAL, logits, dim, tokens, vocabulary, (None, None, None, partial, None))
    passes.finish(partial, tokens, vocabulary, results)


def _composed(*args: Any) -> tuple[Any, ...]:
    logits, dim, tokens, (dtype, _) = _split(args)
    return (*passes.composed_results(logits, dim, tokens, dtype), None, None)


def _as_more_tokens(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> list[Any] | None:
    """The arguments with the batch as the tokens' first dim, if that is what it is."""
    _, dim, tokens, _ = _split(given)
    if is_reduced(tokens.form) or batch_dims[_WEIGHT_AT] is not None:
        return None
    args = batch_first(size, batch_dims, given)
    args[1], args[_WEIGHT_AT] = dim + 1, tokens.weight
    return args


def _batched(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    args = _as_more_tokens(size, batch_dims, given)
    if args is None:
        return forward.one_by_one(size, batch_dims, given)
    results = forward(*args)
    dims = [
        None if each is None else dim for each, dim in zip(results, (0, 0, 0, 1, 0), strict=True)
    ]
    return results, tuple(dims)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    logits, ctx.dim, tokens, _ = _split(inputs)
    passes.save(ctx, [logits], tokens, output[3:])


def _backward(ctx: Any, needs: Sequence[bool], *upstream: Any) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(needs)
    if any([each is not None for each in upstream[:3]]):
        (logits,), tokens, stats = passes.restore(ctx)
        scale = _TOKENS_AT + passes.SCALE_FIELD
        gradients[0], gradients[scale] = gradient(
            logits, ctx.dim, *tokens, *stats, *upstream[:3], needs[0], needs[scale]
        )
    return tuple(gradients)


def _allocate_gradient(*args: Any) -> tuple[Tensor | None, Tensor | None]:
    logits, _, tokens, (*_, of_logits, of_scale) = _split(args)
    return (
        torch.empty_like(logits) if of_logits else None,
        tokens.scale.new_empty(tokens.scale.shape) if of_scale else None,
    )


def _launch_gradient(*args: Any) -> None:
    logits, dim, tokens, (stats, divisor, *upstream, _, _, (of_logits, of_scale)) = _split(args)
    dtype = passes.stats_dtype(passes.upstream_dtype(upstream), logits)
    # A graph that was traced with no gradient in mind has none, and vmap may have added dims.
    if stats is None or stats.dtype != dtype:
        stats, divisor = forward.run(logits, dim, *tokens, dtype, True)[3:]
    sums = None
    if of_scale is not None:
        stats, sums = stats.contiguous(), stats.new_empty(of_scale.shape)
    results = *upstream, stats, divisor
    vocabulary = Vocabulary(tokens, logits.shape[dim])
    passes.run(GRADIENT, logits, dim, tokens, vocabulary, results, of_logits, sums)
    passes.sum_over_shards(sums, tokens)
    if of_scale is not None:
        of_scale.copy_(sums)


def _composed_gradient(*args: Any) -> tuple[Tensor | None, ...]:
    logits, dim, tokens, (_, _, *upstream, of_logits, of_scale) = _split(args)
    dtype = passes.upstream_dtype(upstream)

    def results(logits: Tensor, scale: Tensor | None) -> Any:
        return composed_tokens.results(logits, dim, tokens._replace(scale=scale), dtype)

    operands = logits, tokens.scale
    return composed_tokens.pulled_back(results, operands, (of_logits, of_scale), upstream)


def _batched_gradient(size: int, batch_dims: Sequence[Any], given: Sequence[Any]) -> Any:
    args = _as_more_tokens(size, batch_dims, given)
    if args is None:
        return gradient.one_by_one(size, batch_dims, given)
    if args[_REST_AT] is not None:
        args[_REST_AT] = args[_REST_AT].transpose(0, 1)
    results = gradient(*args)
    return results, tuple([None if each is None else 0 for each in results])


def _launch_check(target: Tensor, classes: int, ignore_index: int | None, copy: Tensor) -> None:
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("check_targets is True during graph capture: expected False")
    _C.check_indices(target.cpu(), classes, ignore_index)
    copy.copy_(target)


forward = passes.TokenOperator(
    f"tokens(Tensor logits, int dim, {passes.SCHEMA}, ScalarType dtype, bool keep_stats,"
    f" {passes.LAST_SCHEMA}) -> ({passes.RESULTS_SCHEMA})",
    _TOKENS_AT,
    allocate=_allocate,
    launch=_launch,
    composed=_composed,
    batched=_batched,
    save=_save,
    backward=_backward,
)
gradient = passes.TokenOperator(
    f"tokens_backward(Tensor logits, int dim, {passes.SCHEMA}, {passes.UPSTREAM_SCHEMA},"
    f" bool of_logits, bool of_scale, {passes.LAST_SCHEMA}) -> (Tensor?, Tensor?)",
    _TOKENS_AT,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
# It returns a copy, or a compiler would drop it.
checked_target: Operator = Operator(
    "checked_target(Tensor target, SymInt classes, int? ignore_index) -> Tensor",
    allocate=lambda target, *_: torch.empty_like(target),
    launch=_launch_check,
    composed=lambda target, *_: target,
    batched=lambda _, dims, args: (checked_target(*args), dims[0]),
    tags=(torch.Tag.cudagraph_unsafe,),
)
