"""The linear forms in plain PyTorch, with fusedops' names for the options."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

DETAILS = {
    "argmax": lambda logits: logits.argmax(-1),
    "mean_logit": lambda logits: logits.mean(-1),
    "log_sum_sq_probs": lambda logits: (2 * logits.log_softmax(-1)).logsumexp(-1),
    "entropy": lambda logits: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1),
}


def logits_of(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    scale: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    logits = functional.linear(input, linear_weight).float()
    logits = logits if linear_bias is None else logits + linear_bias
    logits = logits if scale is None else logits * scale
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def loss_formula(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    details: Sequence[str] = (),
    **of_logits: Any,
) -> list[Tensor]:
    """`z_loss` and `token_weight` are right only with no class weights and no ignored token."""
    logits = logits_of(input, linear_weight, **of_logits)
    reduction = "mean" if token_weight is None else "none"
    loss = functional.cross_entropy(
        logits, target, weight, reduction=reduction, label_smoothing=label_smoothing
    )
    if token_weight is not None:
        loss = (loss * token_weight).mean()
    if z_loss:
        loss = loss + z_loss * logits.logsumexp(-1).square().mean()
    return [loss, *(DETAILS[name](logits.detach()) for name in details)]


def logprobs_formula(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    entropy: bool = False,
    details: Sequence[str] = (),
) -> list[Tensor]:
    logits = logits_of(input, linear_weight)
    if index.ndim == 1:
        logprobs = -functional.cross_entropy(logits, index, reduction="none")
    else:
        logprobs = logits.log_softmax(-1).gather(1, index)
    names = ["entropy"] * entropy + list(details)
    return [logprobs, *(DETAILS[name](logits.detach()) for name in names)]
