"""What TRL asks of a head for each token, from `linear_token_logprobs`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops._api.slices import logsumexp
from fusedops._api.tokens import linear_token_logprobs

from . import heads

PADDING = -1
DETAILS = {"log_sum_sq_probs": "log_sum_sq_probs", "mean_logits": "mean_logit", "is_top1": "argmax"}
OUTPUTS = ("log_probs", "entropy", *DETAILS)


class Call(NamedTuple):
    """The arguments of TRL's ChunkedLogProbFunction, by its names and in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None  # the classes that each token's sampler could draw
    score_ids: Tensor | None  # more classes whose log-probabilities are wanted


class Scores(NamedTuple):
    """Its results, likewise."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


def obstacle(call: Call) -> str | None:
    """Why the call has to stay on TRL's own head."""
    if reason := heads.obstacle(call.hidden, call.weight, call.bias):
        return reason
    unknown = [name for name in call.outputs if name not in OUTPUTS]
    return f"the trainer asks for {unknown[0]!r}, which is unknown here" if unknown else None


def _as_set(support: Tensor, classes: int) -> Tensor:
    """Each class at most once, with padding in the place of the rest."""
    ids = support.sort(-1).values
    is_left_out = (ids < 0) | (ids >= classes)
    is_left_out[:, 1:] |= ids[:, 1:] == ids[:, :-1]
    return ids.masked_fill_(is_left_out, PADDING)


def _from_columns(
    call: Call, logprobs: Tensor, scored: Tensor, support: Tensor
) -> tuple[Tensor, Tensor]:
    """The target's and the scored log-probabilities, over the support if there is one."""
    of_target, of_scored, of_support = logprobs.split([1, scored.shape[1], support.shape[1]], 1)
    if call.support_ids is None:
        return of_target[:, 0].contiguous(), of_scored.contiguous()
    is_member = support != PADDING
    # With the target kept out of the sum, a confident token keeps its small loss.
    others = logsumexp(of_support, 1, mask=is_member & (support != call.targets[:, None]))
    if call.score_ids is not None:
        total = logsumexp(of_support, 1, keepdim=True, mask=is_member)
        of_scored = (of_scored - total).masked_fill(scored == PADDING, 0)
    return -torch.nn.functional.softplus(others - of_target[:, 0]), of_scored


def scores(call: Call, workspace_bytes: int) -> Scores:
    hidden, targets = call.hidden, call.targets
    weight, bias = heads.beside(hidden, call.weight, call.bias)

    # One index a token takes the fewest products, so there are columns only on demand.
    index, has_columns = targets, call.support_ids is not None or call.score_ids is not None
    if has_columns:
        none = targets.new_empty(len(targets), 0)
        scored = none if call.score_ids is None else call.score_ids.clamp(min=PADDING)
        support = none if call.support_ids is None else _as_set(call.support_ids, len(weight))
        index = torch.cat([targets[:, None], scored, support], 1)

    # TRL divides by the temperature after the cap, which is to divide both the scale and the cap.
    scale, cap = call.logit_scale / call.temperature, call.final_logit_softcapping
    names = tuple(ours for theirs, ours in DETAILS.items() if theirs in call.outputs)
    found = linear_token_logprobs(
        hidden,
        weight,
        index,
        linear_bias=bias,
        scale=None if scale == 1 else scale,
        softcap=None if cap is None else cap / call.temperature,
        entropy="entropy" in call.outputs,
        ignore_index=PADDING if has_columns else None,
        details=names,
        max_workspace_bytes=workspace_bytes,
    )
    stats = found[0] if names else found
    details: dict[str, Tensor] = found[1] if names else {}
    log_probs, score_log_probs = stats.logprobs, None
    if has_columns:
        log_probs, score_log_probs = _from_columns(call, stats.logprobs, scored, support)
    return Scores(
        log_probs,
        stats.entropy,
        details.get("log_sum_sq_probs"),
        details.get("mean_logit"),
        details["argmax"] == targets if "argmax" in details else None,
        None if call.score_ids is None else score_log_probs,
    )
