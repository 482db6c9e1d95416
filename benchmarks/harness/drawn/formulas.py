"""The operators in PyTorch: as a user would write them, and as references.

PyTorch's softmax and loss take a hundred times the floor on some shapes, so references avoid them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100


def scores(
    x: Tensor,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    x = x if scale is None else x * scale
    x = x if bias is None else x + bias
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    return x if mask is None else x.masked_fill(~mask, -math.inf)


def slices(operator: str, x: Tensor, dim: Any, dtype: Any = None, **options: Any) -> Tensor:
    if operator == "logsumexp":
        return torch.logsumexp(scores(x, dtype=dtype, **options), dim)
    return getattr(torch, operator)(scores(x, **options), dim, dtype)


def slices_reference(operator: str, x: Tensor, dim: Any, **options: Any) -> Tensor:
    x = scores(x, **options)
    if operator == "logsumexp":
        return x.logsumexp(dim)
    # The clamp is for a slice that is all masked out.
    logs = x - x.logsumexp(dim, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    logs = scores(logs, mask=options.get("mask"))  # a masked result takes no upstream gradient
    return logs.exp() if operator == "softmax" else logs


def loss(x: Tensor, target: Tensor, **options: Any) -> Tensor:
    lacks_kernel = {"z_loss", "token_weight"} & set(options)
    if lacks_kernel or {"mask", "label_smoothing"} <= set(options):
        return loss_reference(x, target, **options)
    own = {key: options.pop(key) for key in ("reduction", "label_smoothing") if key in options}
    weight = options.pop("weight", None)
    x = scores(x, **options)
    return functional.cross_entropy(
        x, target, None if weight is None else weight.to(x.dtype), **own
    )


def loss_reference(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    x, mask = scores(x, **options), options.get("mask")
    lse, is_counted = x.logsumexp(1), target != IGNORED
    target = target * is_counted
    weights = is_counted if weight is None else weight.to(x.dtype)[target] * is_counted
    losses = (lse - x.gather(1, target[:, None])[:, 0]) * weights
    if label_smoothing:
        spread = lse[:, None] - x
        spread = spread if weight is None else spread * weight.view(-1, *[1] * (x.ndim - 2))
        if mask is None:
            spread = spread.mean(1)
        else:
            spread = spread.masked_fill(~mask, 0).sum(1) / mask.sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * spread * is_counted
    losses = losses + z_loss * lse**2 * is_counted if z_loss else losses
    losses = losses if token_weight is None else losses * token_weight
    return losses if reduction == "none" else losses.sum() / weights.sum()


def logprobs(
    form: Callable[..., Tensor], x: Tensor, index: Tensor, entropy: bool, **options: Any
) -> list[Tensor]:
    logs = form("log_softmax", x, -1, dtype=torch.float32, **options)
    picked = logs.gather(1, index.view(len(x), -1)).view(index.shape)
    return [picked, -(logs.exp() * logs).sum(-1)] if entropy else [picked]


def merge(outputs: Tensor, lses: Tensor, dim: int = 0, base: float = math.e) -> list[Tensor]:
    lses = lses if base == math.e else lses * math.log(base)
    lse = lses.logsumexp(dim)
    output = ((lses - lse.unsqueeze(dim)).exp()[..., None] * outputs).sum(dim)
    return [output.to(outputs.dtype), lse if base == math.e else lse / math.log(base)]
