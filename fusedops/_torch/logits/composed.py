"""The operators on logits in PyTorch's own terms, for the cases and derivatives with no kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._spec.tokens import FORMS, Results, Tokens, check_range
from fusedops._torch.base.composed import Exponentials, working_dtype
from fusedops._torch.parallel.collectives import gathered, shared, summed
from fusedops._torch.parallel.vocabulary import Vocabulary


def _shared(replicated: Tensor, tokens: Tokens) -> Any:
    return replicated if tokens.group is None else shared(replicated, tokens.group)


def _sum_of_shards(local: Tensor, tokens: Tokens) -> Any:
    return local if tokens.group is None else summed(local, tokens.group)


def _scores(logits: Tensor, tokens: Tokens) -> Tensor:
    check_range(tokens, logits.dtype == torch.float64)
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


def _log_softmax(sums: Exponentials) -> Tensor:
    return (sums.exponents - sums.log_total()) * sums.defined()


def _logprobs_and_lse(scores: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    group = tokens.group
    if group is None:
        sums = Exponentials(scores, [-1])
        return _log_softmax(sums), sums.lse().squeeze(-1)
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


def _loss(logits: Tensor, tokens: Tokens) -> Tensor:
    counted, width = tokens.indices != tokens.ignore_index, logits.shape[-1]
    scores = _scores(torch.where(counted[..., None], logits, 0), tokens)
    weighted, lse = _logprobs_and_lse(scores, tokens)
    if tokens.weight is not None:
        vocabulary = Vocabulary(tokens, width)
        weighted = weighted * vocabulary.weight[vocabulary.first :][:width]
    target = torch.where(counted, tokens.indices, 0)
    losses = (tokens.smoothing - 1) * _picked(weighted, target[..., None], tokens)[..., 0]
    if tokens.smoothing:
        classes = _sum_of_shards(target.new_full((), width), tokens)
        losses = losses - tokens.smoothing * _sum_of_shards(weighted.sum(-1), tokens) / classes
    if tokens.z_loss:
        losses = losses + tokens.z_loss * lse**2
    return reduced(torch.where(counted, losses, 0), tokens)


def results(logits: Tensor, dim: int, tokens: Tokens, dtype: torch.dtype) -> Results:
    logits = logits.movedim(dim, -1).to(working_dtype(dtype, logits))
    if FORMS[tokens.form].is_loss:
        return Results(_loss(logits, tokens).to(dtype))
    (logprobs, lse), index = _logprobs_and_lse(_scores(logits, tokens), tokens), tokens.indices
    picked = _picked(logprobs, index if index.ndim == logits.ndim else index[..., None], tokens)
    entropy = None
    if FORMS[tokens.form].has_entropy:
        terms = logprobs.exp() * torch.where(logprobs == -math.inf, 0, logprobs)
        entropy = -_sum_of_shards(terms.sum(-1), tokens)
    return Results(picked.reshape(index.shape), lse, entropy)


def soft_loss(logits: Tensor, dim: int, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """Against a probability for each class."""
    working = working_dtype(dtype, logits, tokens.indices)
    scores = _scores(logits.movedim(dim, -1).to(working), tokens)
    target = tokens.indices.movedim(dim, -1).to(working)
    if tokens.smoothing:
        target = target * (1 - tokens.smoothing) + tokens.smoothing / max(scores.shape[-1], 1)
    if tokens.weight is not None:
        target = target * tokens.weight
    sums, form = Exponentials(scores, [-1]), FORMS[tokens.form]
    logprobs = _log_softmax(sums)
    is_absent = (target == 0) & (logprobs == -math.inf)
    losses: Tensor = -(torch.where(is_absent, 0, logprobs) * target).sum(-1)
    if tokens.z_loss:
        losses = losses + tokens.z_loss * sums.lse().squeeze(-1) ** 2
    if form.is_reduced:
        losses = losses.mean() if form.is_mean else losses.sum()
    return losses.to(dtype)


def logits_of(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tokens: Tokens
) -> Tensor:
    if FORMS[tokens.form].is_loss and tokens.indices.shape == input.shape[:-1]:
        input = torch.where((tokens.indices != tokens.ignore_index)[..., None], input, 0)
    bias = None if bias is None else bias.to(dtype)
    return torch.nn.functional.linear(
        _shared(input, tokens).to(dtype), linear_weight.to(dtype), bias
    )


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
