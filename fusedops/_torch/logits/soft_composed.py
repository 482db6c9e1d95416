"""The losses against soft targets in PyTorch's own terms, for what has no kernel."""

import math

import torch
from torch import Tensor

from fusedops._spec.soft import Soft, as_tokens, check_range
from fusedops._spec.tokens import FORMS, Results
from fusedops._torch.base.composed import Exponentials, working_dtype

from . import composed


def class_counts(mask: Tensor, dim: int, classes: int, dtype: torch.dtype) -> Tensor:
    """With size 1 at `dim`, and wherever the mask has it."""
    sizes = [classes if d == dim % mask.ndim else size for d, size in enumerate(mask.shape)]
    return mask.expand(sizes).sum(dim, keepdim=True, dtype=dtype)


def weighted_targets(soft: Soft, dim: int, dtype: torch.dtype) -> Tensor:
    """The probabilities after smoothing and class weights."""
    target: Tensor = soft.target.to(dtype)
    classes, mask = target.shape[dim], soft.class_mask
    if soft.smoothing:
        shares: Tensor | float = 1 / max(classes, 1)
        if mask is not None:
            shares = mask / class_counts(mask, dim, classes, dtype).clamp(min=1)
        target = target * (1 - soft.smoothing) + soft.smoothing * shares
    if soft.weight is None:
        return target
    weighted: Tensor = target.movedim(dim, -1) * soft.weight
    return weighted.movedim(-1, dim)


def reduced(losses: Tensor, soft: Soft) -> Tensor:
    form = FORMS[soft.form]
    if not form.is_mean:
        return losses.sum() if form.is_reduced else losses
    if soft.token_mask is None:
        return losses.mean()
    return composed.mean_of(losses.sum(), soft.token_mask.sum(dtype=losses.dtype))


def _cross_entropy(logits: Tensor, dim: int, soft: Soft, dtype: torch.dtype) -> Results:
    working = working_dtype(dtype, logits, soft.target)
    logits, tokens = composed.with_classes_last(logits.to(working), dim, as_tokens(soft))
    scores = composed.scores_of(logits, tokens)
    target, sums = weighted_targets(soft, dim, working).movedim(dim, -1), Exponentials(scores, [-1])
    logprobs = composed.log_softmax(sums)
    is_absent = (target == 0) & (logprobs == -math.inf)
    losses = -(torch.where(is_absent, 0, logprobs) * target).sum(-1)
    if soft.z_loss:
        losses = losses + soft.z_loss * sums.lse().squeeze(-1) ** 2
    if soft.token_weight is not None:
        losses = losses * soft.token_weight
    details = composed.described(scores, logprobs, None, tokens)
    return Results(reduced(losses, soft).to(dtype), **details)


def _relative_entropy(logs: Tensor, other_logs: Tensor) -> Tensor:
    probabilities = logs.exp()
    return (probabilities * torch.where(probabilities == 0, 0, logs - other_logs)).sum(-1)


def _from_mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    # Finite, or a class that both lack would have a NaN derivative.
    student, teacher = [each.clamp(min=-1e4) for each in (student, teacher)]
    leads = student >= teacher
    top, gap = torch.where(leads, student, teacher), student - teacher
    share = torch.where(leads, gap.new_full((), beta), 1 - beta)
    mixture = top + (share * torch.where(leads, -gap, gap).expm1()).log1p()
    return beta * _relative_entropy(teacher, mixture) + (1 - beta) * _relative_entropy(
        student, mixture
    )


def _divergence(logits: Tensor, soft: Soft, dtype: torch.dtype) -> Results:
    """In fp64 where there is any, since these sums cancel near agreement."""
    working = working_dtype(dtype, logits, soft.target)
    check_range(soft, working == torch.float64)
    precise = torch.float32 if logits.device.type == "mps" else torch.float64
    tokens, mask = as_tokens(soft), soft.token_mask
    of_teacher = tokens._replace(scale_number=soft.teacher_scale, softcap=soft.teacher_softcap)
    scores, teacher_scores = [
        composed.scores_of(composed.kept(each.to(precise), mask), options) / soft.temperature
        for each, options in ((logits, tokens), (soft.target, of_teacher))
    ]
    student = composed.log_softmax(Exponentials(scores, [-1]))
    teacher = composed.log_softmax(Exponentials(teacher_scores, [-1]))
    if soft.beta == 0:
        losses = _relative_entropy(teacher, student)
    elif soft.beta == 1:
        losses = _relative_entropy(student, teacher)
    else:
        losses = _from_mixture(student, teacher, soft.beta)
    losses = composed.kept(torch.where(losses < 0, losses - losses.detach(), losses), mask)
    details = {
        field: each.to(working) if each.is_floating_point() else each
        for field, each in composed.described(scores, student, mask, tokens).items()
    }
    return Results(reduced(losses, soft).to(dtype), **details)


def results(logits: Tensor, dim: int, soft: Soft, dtype: torch.dtype) -> Results:
    if soft.has_teacher:
        return _divergence(logits, soft, dtype)
    return _cross_entropy(logits, dim, soft, dtype)
