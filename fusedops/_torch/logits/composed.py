"""The operators on logits in PyTorch's own terms, for the cases and derivatives with no kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._spec.tokens import (
    FORMS,
    Results,
    Tokens,
    check_range,
    detail_fields,
    ignored_index,
    keeps_fp32_logits,
)
from fusedops._torch.base.composed import Exponentials, working_dtype
from fusedops._torch.parallel.collectives import gathered, shared, summed
from fusedops._torch.parallel.vocabulary import Vocabulary


def _shared(replicated: Tensor, tokens: Tokens) -> Any:
    return replicated if tokens.group is None else shared(replicated, tokens.group)


def _sum_of_shards(local: Tensor, tokens: Tokens) -> Any:
    return local if tokens.group is None else summed(local, tokens.group)


def with_classes_last(logits: Tensor, dim: int, tokens: Tokens) -> tuple[Tensor, Tokens]:
    if tokens.mask is not None:
        tokens = tokens._replace(mask=tokens.mask.expand(logits.shape).movedim(dim, -1))
    return logits.movedim(dim, -1), tokens


def _counted(tokens: Tokens, token_dims: int) -> Tensor | None:
    """None where no token can be ignored."""
    index: Tensor = tokens.indices
    if ignored_index(tokens) is None:
        return None
    if index.ndim == token_dims:
        return index != tokens.ignore_index
    return (index[..., :1] != tokens.ignore_index).all(-1)


def kept(values: Tensor, where: Tensor | None) -> Tensor:
    """`where` lacks the values' last dim, or else has their shape."""
    if where is None:
        return values
    return torch.where(where if where.ndim == values.ndim else where[..., None], values, 0)


def scores_of(logits: Tensor, tokens: Tokens) -> Tensor:
    check_range(tokens, logits.dtype == torch.float64)
    if tokens.mask is not None:
        logits = torch.where(tokens.mask, logits, -math.inf)
    if tokens.scale is None and tokens.scale_number == 1 and not tokens.softcap:
        return logits
    absent = logits == -math.inf
    scale = (
        tokens.scale_number if tokens.scale is None else _shared(tokens.scale, tokens)[..., None]
    )
    scores = torch.where(absent, 0, logits) * scale
    if tokens.softcap:
        scores = tokens.softcap * torch.tanh(scores / tokens.softcap)
    return torch.where(absent, -math.inf, scores)


def log_softmax(sums: Exponentials) -> Tensor:
    return (sums.exponents - sums.log_total()) * sums.defined()


def _logprobs_and_lse(scores: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    group = tokens.group
    if group is None:
        sums = Exponentials(scores, [-1])
        return log_softmax(sums), sums.lse().squeeze(-1)
    values = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf)  # if it has none
    top = gathered(values.amax(-1), group).amax(0)[..., None]
    # A score above all others stays out of the sum, and the others are taken against it. Then
    # neither the small terms nor its own gradient are a difference of two numbers near 1.
    is_top = scores == top
    has_leader = summed(is_top.sum(-1), group) == 1
    leads, shifted = is_top & has_leader[..., None], scores - top
    lead = summed(torch.where(leads, shifted, 0).sum(-1), group)  # 0, for its gradient
    shifted = torch.where(leads, 0, shifted - shared(lead, group)[..., None])
    others = summed(torch.where(leads, 0, shifted.exp()).sum(-1), group)
    log_sum = torch.where(has_leader, others, others - 1).log1p()
    return shifted - shared(log_sum, group)[..., None], top[..., 0] + lead + log_sum


def _picked(logprobs: Tensor, index: Tensor, tokens: Tokens) -> Tensor:
    """`index` is (..., K). One out of range gives NaN, or on the CPU of one rank raises."""
    width = logprobs.shape[-1]
    index = index.long() - Vocabulary(tokens, width).first
    if index.is_cpu and tokens.group is None:
        index.new_empty(width).index_select(0, index.flatten())
    here = (index >= 0) & (index < width)
    padded = torch.nn.functional.pad(logprobs, (0, 1))
    picked: Tensor = _sum_of_shards(padded.gather(-1, torch.where(here, index, width)), tokens)
    return picked * torch.where(_sum_of_shards(here.int(), tokens) > 0, 1, math.nan)


def divisor_of(tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """Of the mean."""
    target: Tensor = tokens.indices
    counted = target != tokens.ignore_index
    if tokens.weight is None or tokens.weight.numel() == 0:
        return counted.sum(dtype=dtype)
    weights = tokens.weight[target.clamp(0, len(tokens.weight) - 1)[None]]
    return torch.where(counted, weights, 0).sum(dtype=dtype)


def reduced(losses: Tensor, tokens: Tokens) -> Tensor:
    form = FORMS[tokens.form]
    if not form.is_reduced:
        return losses
    total = losses.sum()
    return mean_of(total, divisor_of(tokens, losses.dtype)) if form.is_mean else total


def mean_of(total: Tensor, divisor: Tensor) -> Tensor:
    """NaN where no token counts, but with gradients of zero."""
    return total / torch.where(divisor == 0, 1, divisor) + torch.where(divisor == 0, math.nan, 0)


def _entropy(logprobs: Tensor, tokens: Tokens) -> Any:
    terms = logprobs.exp() * torch.where(logprobs == -math.inf, 0, logprobs)
    return -_sum_of_shards(terms.sum(-1), tokens)


def _classes(scores: Tensor, tokens: Tokens) -> Any:
    """The number that take part."""
    if tokens.mask is not None:
        return _sum_of_shards(tokens.mask.sum(-1), tokens)
    return _sum_of_shards(scores.new_full((), scores.shape[-1], dtype=torch.int64), tokens)


def _argmax(scores: Tensor, tokens: Tokens) -> Tensor:
    padded = torch.nn.functional.pad(scores, (0, 1), value=-math.inf)  # if it has none
    own = padded.argmax(-1) + Vocabulary(tokens, scores.shape[-1]).first
    if tokens.group is None:
        return own
    best = gathered(padded.amax(-1), tokens.group)
    return torch.where(best < best.amax(0), 2**63 - 1, gathered(own, tokens.group)).amin(0)


def described(
    scores: Tensor, logprobs: Tensor, counted: Tensor | None, tokens: Tokens
) -> dict[str, Tensor]:
    scores, logprobs = scores.detach(), logprobs.detach()
    formulas: dict[str, Callable[[], Tensor]] = {
        "argmax": lambda: _argmax(scores, tokens),
        "mean_logit": lambda: _sum_of_shards(scores.sum(-1), tokens) / _classes(scores, tokens),
        "log_sum_sq_probs": lambda: _sum_of_shards((2 * logprobs).exp().sum(-1), tokens).log(),
        "entropy_detail": lambda: _entropy(logprobs, tokens),
    }
    return {field: kept(formulas[field](), counted) for field in detail_fields(tokens)}


def _losses(logprobs: Tensor, lse: Tensor, counted: Tensor | None, tokens: Tokens) -> Tensor:
    weighted, width = logprobs, logprobs.shape[-1]
    if tokens.weight is not None:
        vocabulary = Vocabulary(tokens, width)
        weighted = weighted * vocabulary.weight[vocabulary.first :][:width]
    target = kept(tokens.indices, counted)
    losses = (tokens.smoothing - 1) * _picked(weighted, target[..., None], tokens)[..., 0]
    if tokens.smoothing:
        spread = _sum_of_shards(kept(weighted, tokens.mask).sum(-1), tokens)
        losses = losses - tokens.smoothing * spread / _classes(logprobs, tokens)
    if tokens.z_loss:
        losses = losses + tokens.z_loss * lse**2
    losses = kept(losses, counted)
    return losses if tokens.token_weight is None else losses * kept(tokens.token_weight, counted)


def results(logits: Tensor, dim: int, tokens: Tokens, dtype: torch.dtype) -> Results:
    logits, tokens = with_classes_last(logits.to(working_dtype(dtype, logits)), dim, tokens)
    counted, index = _counted(tokens, logits.ndim - 1), tokens.indices
    if counted is not None and tokens.scale is not None:
        tokens = tokens._replace(scale=kept(tokens.scale, counted))
    if counted is not None and tokens.mask is not None:
        tokens = tokens._replace(mask=tokens.mask | ~counted[..., None])
    scores = scores_of(kept(logits, counted), tokens)
    logprobs, lse = _logprobs_and_lse(scores, tokens)
    details = described(scores, logprobs, counted, tokens)
    if FORMS[tokens.form].is_loss:
        return Results(
            reduced(_losses(logprobs, lse, counted, tokens), tokens).to(dtype), **details
        )
    picks = index if index.ndim == logits.ndim else index[..., None]
    is_named = None if counted is None else counted[..., None] & (picks != tokens.ignore_index)
    picked = kept(_picked(logprobs, kept(picks, is_named), tokens), is_named)
    entropy = kept(_entropy(logprobs, tokens), counted) if FORMS[tokens.form].has_entropy else None
    return Results(picked.reshape(index.shape), kept(lse, counted), entropy, **details)


def product(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tokens: Tokens
) -> Tensor:
    """Of operands that are rounded to `dtype`."""
    input, linear_weight = input.to(dtype), linear_weight.to(dtype)
    if not (dtype.is_floating_point and dtype.itemsize == 2 and keeps_fp32_logits(tokens)):
        return torch.nn.functional.linear(
            input, linear_weight, None if bias is None else bias.to(dtype)
        )
    # Autocast knows no meta device.
    with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
        return torch.nn.functional.linear(
            input.float(), linear_weight.float(), None if bias is None else bias.float()
        )


def logits_of(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tokens: Tokens
) -> Tensor:
    input = _shared(kept(input, _counted(tokens, input.ndim - 1)), tokens)
    return product(input, linear_weight, bias, dtype, tokens)


def pulled_back(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    wanted: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The gradients of the wanted operands, from the results that have an upstream gradient."""

    def of_wanted(given: dict[int, Tensor]) -> list[Tensor]:
        outputs = function(*[given.get(i, operand) for i, operand in enumerate(operands)])
        pairs = zip(outputs, upstream, strict=False)  # by-products come last
        return [output.to(each.dtype) for output, each in pairs if each is not None]

    chosen = {i: operands[i] for i, is_wanted in enumerate(wanted) if is_wanted}
    _, pull_back = torch.func.vjp(of_wanted, chosen)  # type: ignore[misc]
    (gradients,) = pull_back([each for each in upstream if each is not None])
    return tuple([gradients.get(i) for i in range(len(operands))])
