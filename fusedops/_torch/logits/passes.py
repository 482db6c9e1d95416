"""What the operators on logits and on a linear head share: their arguments, results and passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C, _plans
from fusedops._spec import token_shapes
from fusedops._spec.arguments import Shape
from fusedops._spec.tokens import (
    FORMS,
    Results,
    Tokens,
    arrays_of,
    check_range,
    detail_fields,
    details_of,
    stats_fields,
    with_arrays,
)
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Operator
from fusedops._torch.base.tensors import DIALECT
from fusedops._torch.parallel.collectives import no_forward_mode, sum_in_place
from fusedops._torch.parallel.vocabulary import Vocabulary

from . import composed

# The fields of Tokens. Saved programs lack the last ones, which have defaults and end each schema.
SCHEMA = (
    "Tensor index, Tensor? weight, Tensor? scale, float scale_number, float softcap, int form, "
    "int ignore_index, float smoothing, float z_loss, str? group, SymInt vocab_start, "
    "bool check_targets"
)
LAST_SCHEMA = (
    "SymInt? num_classes=None, Tensor? token_weight=None, Tensor? mask=None, int details=0, "
    "bool has_ignored=False, bool unrounded=False"
)
RESULTS_SCHEMA = "Tensor, Tensor?, Tensor?, Tensor?, Tensor?"
# Nor can their operators gain results, so a call with these has an operator of its own.
DETAILS_SCHEMA = "Tensor?, Tensor?, Tensor?, Tensor?"
UPSTREAM_SCHEMA = (
    "Tensor? stats, Tensor? divisor, Tensor? upstream, Tensor? lse_upstream, "
    "Tensor? entropy_upstream"
)


class Upstream(NamedTuple):
    """Forward's by-products and its results' gradients. C takes it in the place of Results."""

    stats: Any
    divisor: Any
    picked: Any
    lse: Any = None
    entropy: Any = None

    argmax = mean_logit = log_sum_sq_probs = entropy_detail = None  # type: ignore[misc]

    def gradients(self) -> tuple[Any, Any, Any]:
        return self.picked, self.lse, self.entropy


def stats_dtype(dtype: torch.dtype, logits: Tensor) -> torch.dtype:
    """That of the arithmetic, for results of `dtype`."""
    is_wide = token_shapes.works_in_fp64(logits.ndim, (dtype, logits.dtype), DIALECT)
    return torch.float64 if is_wide else torch.float32


def upstream_dtype(gradients: Sequence[Tensor | None]) -> torch.dtype:
    return working_dtype(torch.float32, *gradients)


def allocate_results(
    like: Tensor, shape: Shape, tokens: Tokens, dtype: torch.dtype, keep_stats: bool
) -> Results:
    """`like` has the logits' number of dims, and is fp64 if they are. `shape` is the tokens'."""
    working, form = stats_dtype(dtype, like), FORMS[tokens.form]
    check_range(tokens, working == torch.float64)
    made = [
        like.new_empty(each, dtype=dtype if form.is_loss else working)
        for each in token_shapes.result_shapes(tokens.indices.shape, shape, form)
    ]
    if not (keep_stats or tokens.details):  # whose places C finds by the stats
        return Results(*made)
    kept = {"stats": like.new_empty((stats_fields(tokens), *shape), dtype=working)}
    if form.is_mean:
        kept["divisor"] = like.new_empty((), dtype=working)
    for field in detail_fields(tokens) if tokens.details else ():
        kept[field] = like.new_empty(shape, dtype=torch.int64 if field == "argmax" else working)
    return Results(*made, **kept)


def finish(partial: Tensor, tokens: Tokens, vocabulary: Vocabulary, results: Any) -> None:
    """From this rank's partial states, which are (fields, *the tokens' shape)."""
    shape = partial.shape[1:]
    states = vocabulary.exchange(partial.view(len(partial), math.prod(shape)))
    vocabulary.raise_own_fault()
    if len(shape) + 2 > _C.MAX_DIMS:  # so they stay flat, and the rest follow

        def flat(values: Any, at: int = 0) -> Any:
            is_shared = values is None or values.ndim == 0
            return values if is_shared else values.flatten(at, at + len(shape) - 1)

        indices, weight, scale, token_weight, mask = arrays_of(tokens)
        tokens = with_arrays(tokens, flat(indices), weight, flat(scale), flat(token_weight), mask)
        details = {field: flat(each) for field, each in details_of(results, tokens).items()}
        stats, divisor = flat(results.stats, 1), results.divisor
        results = Results(
            flat(results.picked),
            flat(results.lse),
            flat(results.entropy),
            stats,
            divisor,
            **details,
        )
    else:
        states = states.view(*states.shape[:2], *shape)
    _C.tokens_finish(workspace, None, states, 0, tokens, vocabulary, results)


def sum_over_shards(gradient: Tensor | None, tokens: Tokens) -> None:
    """For an operand that every rank has whole."""
    if gradient is not None and tokens.group is not None:
        sum_in_place(gradient, tokens.group)


class _Shard(NamedTuple):
    width: int
    tokens: Tokens


def _launch_verdict(call: _Shard, verdict: Tensor) -> None:
    vocabulary = Vocabulary(call.tokens, call.width)
    verdict.copy_(vocabulary.verdict(call.tokens.indices))
    vocabulary.raise_own_fault()


def _batched_verdict(_: int, batch_dims: _Shard, call: _Shard) -> Any:
    tokens, dim = call.tokens, batch_dims.tokens.weight
    if dim is not None:
        tokens = tokens._replace(weight=tokens.weight.select(dim, 0))
    return _verdict(_Shard(call.width, tokens)), None


_verdict: Operator = Operator(
    f"shards_verdict(SymInt width, {SCHEMA}, {LAST_SCHEMA}) -> Tensor",
    takes=_Shard,
    allocate=lambda call: call.tokens.indices.new_empty((), dtype=torch.float32),
    launch=_launch_verdict,
    composed=no_forward_mode,
    batched=_batched_verdict,
)


def composed_results(logits: Tensor, dim: int, tokens: Tokens, dtype: torch.dtype) -> Results:
    """With the same reports of bad shards as the kernels' exchange gives."""
    if tokens.group is None:
        return composed.results(logits, dim, tokens, dtype)
    constant = with_arrays(tokens, tokens.indices, tokens.weight, None, None, None)
    results = composed.results(logits, dim, tokens, dtype)
    verdict = _verdict(_Shard(logits.shape[dim], constant))  # last, as one rank may raise alone
    is_judged = [each is not None and each.is_floating_point() for each in results]
    pairs = zip(results, is_judged, strict=True)
    return Results(*[each * verdict.to(each.dtype) if judged else each for each, judged in pairs])


def save_call(
    ctx: Any, operands: Sequence[Any], tokens: Tokens, results: Any, *others: Any
) -> None:
    """`others` are further results that have no gradient."""
    by_products = results.stats, results.divisor, *others
    if tokens.details:
        by_products += tuple(details_of(results, tokens).values())
    ctx.mark_non_differentiable(*[each for each in by_products if each is not None])
    ctx.set_materialize_grads(False)
    ctx.tokens = with_arrays(tokens, None, None, None, None, None)
    ctx.save_for_backward(*arrays_of(tokens), results.stats, results.divisor, *operands)


def has_gradient(upstream: Any) -> bool:
    return not (upstream.picked is None and upstream.lse is None and upstream.entropy is None)


def saved_call(ctx: Any, upstream: Any) -> tuple[list[Any], Tokens, Upstream]:
    """The operands come first. `upstream` has the results' gradients."""
    indices, weight, scale, token_weight, mask, stats, divisor, *operands = ctx.saved_tensors
    pulled = Upstream(stats, divisor, upstream.picked, upstream.lse, upstream.entropy)
    return operands, with_arrays(ctx.tokens, indices, weight, scale, token_weight, mask), pulled


def token_weight_gradient(
    tokens: Tokens, upstream: Upstream, run: Callable[[Tokens, torch.dtype], Any]
) -> Tensor:
    """From the losses among the stats. `run` makes them again, where they need a graph."""
    is_mean, pulled = FORMS[tokens.form].is_mean, upstream.picked
    if upstream.stats is None or torch.is_grad_enabled():
        plain = tokens._replace(form=_C.EACH_LOSS, token_weight=None, details=0)
        losses = run(plain, upstream_dtype([pulled])).picked
        divisor = composed.divisor_of(tokens, losses.dtype) if is_mean else None
    else:
        losses, divisor = upstream.stats[-1], upstream.divisor
    pulled = pulled.to(losses.dtype)
    if divisor is not None:
        pulled = pulled / torch.where(divisor == 0, 1, divisor)
    gradient: Tensor = losses * torch.where(tokens.indices == tokens.ignore_index, 0, pulled)
    return gradient.to(tokens.token_weight.dtype)


def with_sorted_picks(
    tokens: Tokens, upstream: Any, vocabulary: Vocabulary, width: int
) -> tuple[Tokens, Any]:
    """Backward finds the mentions of a class among many indices by their being neighbours."""
    index = tokens.indices
    if index.ndim < upstream.stats.ndim or index.shape[-1] <= _C.MOST_UNSORTED_PICKS:
        return tokens, upstream
    if index.is_cpu and not _plans.has_stand_in():  # the CPU's kernel takes any order
        return tokens, upstream
    places = (index.long() - vocabulary.first).clamp_(-1, width)
    keys = places.int() if width < 2**31 else places  # which takes half the time
    keys[..., :1].fill_(-2)  # the first index stays first
    order = keys.argsort(dim=-1, stable=True)
    picked = None if upstream.picked is None else upstream.picked.gather(-1, order)
    return tokens._replace(indices=index.gather(-1, order)), upstream._replace(picked=picked)
