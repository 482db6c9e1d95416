"""cross_entropy and token_logprobs from logits, and their gradient, as PyTorch operators."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import without
from fusedops._spec.tokens import FORMS, Results, Tokens, partial_fields
from fusedops._torch.base.batching import batch_first
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Gradients, Needs, Operator
from fusedops._torch.logits import composed, passes
from fusedops._torch.logits.passes import Upstream
from fusedops._torch.parallel.vocabulary import Vocabulary


class Forward(NamedTuple):
    logits: Tensor
    dim: int
    tokens: Tokens
    dtype: torch.dtype
    keep_stats: bool


class Backward(NamedTuple):
    logits: Tensor
    dim: int
    tokens: Tokens
    upstream: Upstream
    of_logits: bool
    of_scale: bool


class LogitsGradients(NamedTuple):
    logits: Any
    scale: Any


def _allocate(call: Forward) -> Results:
    logits, dim, tokens, dtype, keep_stats = call
    return passes.allocate_results(logits, without(logits.shape, dim), tokens, dtype, keep_stats)


def _launch(call: Forward, results: Results) -> None:
    logits, dim, tokens, dtype, _ = call
    vocabulary = Vocabulary(tokens, logits.shape[dim])
    if tokens.group is None:
        _C.tokens_forward(workspace, None, logits, dim, tokens, vocabulary, results)
        return
    shape = without(logits.shape, dim)
    fields = partial_fields(tokens, math.prod(tokens.indices.shape[len(shape) :]))
    partial = logits.new_empty((fields, *shape), dtype=passes.stats_dtype(dtype, logits))
    _C.tokens_partial(workspace, None, logits, dim, tokens, vocabulary, Results(stats=partial))
    passes.finish(partial, tokens, vocabulary, results)


def _composed(call: Forward) -> Results:
    return passes.composed_results(call.logits, call.dim, call.tokens, call.dtype)


def _as_more_tokens(size: int, batch_dims: Any, call: Any) -> Any:
    """The call with the batch as the tokens' first dim, or None if that is not what it is."""
    if FORMS[call.tokens.form].is_reduced or batch_dims.tokens.weight is not None:
        return None
    more = batch_first(size, batch_dims, call)
    return more._replace(dim=call.dim + 1, tokens=more.tokens._replace(weight=call.tokens.weight))


def _dims_of(results: Any) -> Any:
    return results._make([None if each is None else 0 for each in results])


def _batched(size: int, batch_dims: Forward, call: Forward) -> Any:
    more, operator = _as_more_tokens(size, batch_dims, call), forward_for(call.tokens)
    if more is None:
        return operator.one_by_one(size, batch_dims, call)
    results = operator(more)
    return results, _dims_of(results)._replace(stats=None if results.stats is None else 1)


def _save(ctx: Any, call: Forward, results: Results) -> None:
    ctx.dim = call.dim
    passes.save_call(ctx, [call.logits], call.tokens, results)


def _backward(ctx: Any, needs: Needs, upstream: Results) -> Gradients:
    if not passes.has_gradient(upstream):
        return {}
    (logits,), tokens, pulled = passes.saved_call(ctx, upstream)
    gradients: Gradients = {}
    if needs["logits"] or needs["scale"]:
        found = gradient(Backward(logits, ctx.dim, tokens, pulled, needs["logits"], needs["scale"]))
        gradients = {"logits": found.logits, "scale": found.scale}
    if needs["token_weight"]:
        gradients["token_weight"] = passes.token_weight_gradient(
            tokens, pulled, lambda own, dtype: forward(Forward(logits, ctx.dim, own, dtype, True))
        )
    return gradients


def _allocate_gradient(call: Backward) -> LogitsGradients:
    scale = call.tokens.scale
    return LogitsGradients(
        torch.empty_like(call.logits) if call.of_logits else None,
        scale.new_empty(scale.shape) if call.of_scale else None,
    )


def _launch_gradient(call: Backward, found: LogitsGradients) -> None:
    logits, dim, tokens, upstream, _, _ = call
    dtype = passes.stats_dtype(passes.upstream_dtype(upstream.gradients()), logits)
    # A graph that was traced with no gradient in mind has none, and vmap may have added dims.
    if upstream.stats is None or upstream.stats.dtype != dtype:
        again = forward.run(Forward(logits, dim, tokens, dtype, True))
        upstream = upstream._replace(stats=again.stats, divisor=again.divisor)
    sums = None
    if found.scale is not None:
        upstream = upstream._replace(stats=upstream.stats.contiguous())
        sums = upstream.stats.new_empty(found.scale.shape)
    vocabulary = Vocabulary(tokens, logits.shape[dim])
    tokens, upstream = passes.with_sorted_picks(tokens, upstream, vocabulary, logits.shape[dim])
    _C.tokens_backward(
        workspace, None, logits, dim, tokens, vocabulary, upstream, found.logits, sums
    )
    if found.scale is not None:
        passes.sum_over_shards(sums, tokens)
        found.scale.copy_(sums)


def _composed_gradient(call: Backward) -> LogitsGradients:
    tokens, upstream = call.tokens, call.upstream.gradients()
    dtype = passes.upstream_dtype(upstream)

    def results(logits: Tensor, scale: Tensor | None) -> Results:
        return composed.results(logits, call.dim, tokens._replace(scale=scale, details=0), dtype)

    operands, wanted = (call.logits, tokens.scale), (call.of_logits, call.of_scale)
    return LogitsGradients(*composed.pulled_back(results, operands, wanted, upstream))


def _batched_gradient(size: int, batch_dims: Backward, call: Backward) -> Any:
    more = _as_more_tokens(size, batch_dims, call)
    if more is None:
        return gradient.one_by_one(size, batch_dims, call)
    if more.upstream.stats is not None:
        stats = more.upstream.stats.transpose(0, 1)
        more = more._replace(upstream=more.upstream._replace(stats=stats))
    found = gradient(more)
    return found, _dims_of(found)


def _forward(name: str, results: str) -> Operator:
    return Operator(
        f"{name}(Tensor logits, int dim, {passes.SCHEMA}, ScalarType dtype, bool keep_stats,"
        f" {passes.LAST_SCHEMA}) -> ({results})",
        takes=Forward,
        returns=Results,
        allocate=_allocate,
        launch=_launch,
        composed=_composed,
        batched=_batched,
        save=_save,
        backward=_backward,
    )


def forward_for(tokens: Tokens) -> Operator:
    return _with_details if tokens.details else forward


forward = _forward("tokens", passes.RESULTS_SCHEMA)
_with_details = _forward("tokens_in_full", f"{passes.RESULTS_SCHEMA}, {passes.DETAILS_SCHEMA}")
gradient = Operator(
    f"tokens_backward(Tensor logits, int dim, {passes.SCHEMA}, {passes.UPSTREAM_SCHEMA},"
    f" bool of_logits, bool of_scale, {passes.LAST_SCHEMA}) -> (Tensor?, Tensor?)",
    takes=Backward,
    returns=LogitsGradients,
    allocate=_allocate_gradient,
    launch=_launch_gradient,
    composed=_composed_gradient,
    batched=_batched_gradient,
)
