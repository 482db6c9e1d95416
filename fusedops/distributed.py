"""The operators over a torch.distributed process group. Every rank must make the same call.

Results are the same on every rank, and backward takes the same upstream gradient on every rank. A
sharded argument then gets its slice of the unsharded gradient, and a replicated one (hidden states,
a scale) its whole gradient: nothing is left to sum or to average over the group.

The examples show the results in a default group of one rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._spec import arguments as _arguments
from ._spec import tokens as _tokens
from ._spec.linear import workspace_limit
from ._spec.merge import Parts
from ._spec.tokens import Tokens
from ._torch import from_head, from_logits
from ._torch.base import tensors
from ._torch.sharded import across_ranks

__all__ = [
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "logsumexp",
    "merge_attention",
    "token_logprobs",
]


def _name_of(group: Any) -> str:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "there is no process group: expected init_process_group to have been called"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        given = _arguments.type_name(group)
        raise TypeError(f"group is of type {given}: expected a process group that has this rank")
    return group.group_name


def _check_local(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or tensors.is_dtensor(value):
        raise TypeError(
            f"{name} is of type {_arguments.type_name(value)}: expected a rank's own tensor"
        )
    tensors.check_tensor(name, value, name, value)


def _sharded(
    local: Tokens, group: Any, vocab_start: Any, num_classes: Any, check_targets: bool = False
) -> Tokens:
    if vocab_start is not None:
        vocab_start = _arguments.index(vocab_start, "an int", "vocab_start")
    if num_classes is not None:
        num_classes = _arguments.index(num_classes, "an int", "num_classes")
        if not 0 <= num_classes < 2**61:
            raise ValueError(f"num_classes is {num_classes}: expected a count, from 0")
        if isinstance(local.weight, Tensor):
            _arguments.check_shape("weight", local.weight.shape, (num_classes,))
    _arguments.check_flag("check_targets", check_targets)
    return _tokens.across(local, _name_of(group), vocab_start, check_targets, num_classes)


def logsumexp(input: Tensor, group: Any = None) -> Tensor:
    """The log-sum-exp over the ranks, element by element.

    >>> import torch, fusedops
    >>> fusedops.distributed.logsumexp(torch.tensor([1.0, 2.0]))
    tensor([1., 2.])
    """
    _check_local("input", input)
    return across_ranks.logsumexp(input, _name_of(group))


def merge_attention(
    output: Tensor, lse: Tensor, group: Any = None, *, base: float = math.e
) -> tuple[Tensor, Tensor]:
    """`fusedops.merge_attention` of one part on each rank. No rank holds another's output.

    >>> import torch, fusedops
    >>> fusedops.distributed.merge_attention(torch.ones(1, 2), torch.zeros(1))
    (tensor([[1., 1.]]), tensor([0.]))
    """
    _check_local("output", output)
    tensors.check_tensor("lse", lse, "output", output)
    if output.ndim == 0:
        raise RuntimeError("output has shape []: expected [..., D]")
    _arguments.check_shape("lse", lse.shape, tuple(output.shape[:-1]))
    base = Parts(output, lse, 0, base, None).base
    dtype = tensors.autocast_dtype(
        tensors.promoted_dtype([output]) or torch.get_default_dtype(), output
    )
    return across_ranks.merge_attention(output, lse, base, dtype, _name_of(group))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    scale: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
    check_targets: bool = False,
    out: Tensor | None = None,
    group: Any = None,
    vocab_start: int | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """`fusedops.cross_entropy`, where this rank's logits are the classes from `vocab_start` on.

    Without it, the shards are equal and in rank order. `target` and `weight` are the same on every
    rank, and cover the whole vocabulary. With `num_classes`, the shards must add up to it.
    `mask` is for this rank's logits.

    >>> import torch, fusedops
    >>> logits, target = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([1])
    >>> fusedops.distributed.cross_entropy(logits, target)
    tensor(0.2877)
    """
    _check_local("input", input)
    if size_average is not None or reduce is not None:
        reduction = _tokens.legacy_reduction(size_average, reduce)
    options = target, weight, ignore_index, reduction, label_smoothing, scale, softcap, z_loss
    sharded = _sharded(
        _tokens.for_loss(*options, token_weight, mask),
        group,
        vocab_start,
        num_classes,
        check_targets,
    )
    return from_logits(input, sharded, dtype, False, out).picked  # type: ignore[no-any-return]


def token_logprobs(
    logits: Tensor,
    index: Tensor,
    *,
    scale: Any = None,
    softcap: float | None = None,
    entropy: bool = False,
    ignore_index: int | None = None,
    details: Sequence[str] = (),
    out: Any = None,
    group: Any = None,
    vocab_start: int | None = None,
    num_classes: int | None = None,
) -> Any:
    """`fusedops.token_logprobs`, with the classes sharded as in `cross_entropy`.

    >>> import torch, fusedops
    >>> logits, target = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([1])
    >>> fusedops.distributed.token_logprobs(logits, target, entropy=True)
    TokenStats(logprobs=tensor([-0.2877]), lse=tensor([1.3863]), entropy=tensor([0.5623]))
    """
    _check_local("logits", logits)
    local = _tokens.for_logprobs(index, scale, softcap, entropy, ignore_index, details)
    results = from_logits(
        logits, _sharded(local, group, vocab_start, num_classes), None, False, out
    )
    return _tokens.returned(_tokens.token_stats(results), results, details)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    scale: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    details: Sequence[str] = (),
    dtype: torch.dtype | None = None,
    check_targets: bool = False,
    skip_ignored: bool = False,
    max_workspace_bytes: int | None = None,
    options: object = None,
    out: Tensor | None = None,
    group: Any = None,
    vocab_start: int | None = None,
    num_classes: int | None = None,
) -> Any:
    """`fusedops.linear_cross_entropy`, where this rank has the head's rows from `vocab_start` on.

    `input` is the same on every rank.

    >>> import torch, fusedops
    >>> hidden, head, target = torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([1])
    >>> fusedops.distributed.linear_cross_entropy(hidden, head, target)
    tensor(1.3863)
    """
    _check_local("input", input)
    _check_local("linear_weight", linear_weight)
    _arguments.check_flag("skip_ignored", skip_ignored)
    given = target, weight, ignore_index, reduction, label_smoothing, scale, softcap, z_loss
    local = _tokens.for_loss(*given, token_weight, None, details)._replace(
        unrounded=options is not None
    )
    sharded = _sharded(local, group, vocab_start, num_classes, check_targets)
    head = input, linear_weight, linear_bias, workspace_limit(max_workspace_bytes)
    results = from_head(*head, sharded, dtype, False, skip_ignored, out)
    return _tokens.returned(results.picked, results, details)


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    scale: Any = None,
    softcap: float | None = None,
    entropy: bool = False,
    ignore_index: int | None = None,
    details: Sequence[str] = (),
    max_workspace_bytes: int | None = None,
    out: Any = None,
    group: Any = None,
    vocab_start: int | None = None,
    num_classes: int | None = None,
) -> Any:
    """`fusedops.linear_token_logprobs`, with the head sharded as in `linear_cross_entropy`.

    >>> import torch, fusedops
    >>> hidden, head, target = torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([1])
    >>> fusedops.distributed.linear_token_logprobs(hidden, head, target).logprobs
    tensor([-1.3863])
    """
    _check_local("input", input)
    _check_local("linear_weight", linear_weight)
    local = _tokens.for_logprobs(index, scale, softcap, entropy, ignore_index, details)
    sharded = _sharded(local, group, vocab_start, num_classes)
    head = input, linear_weight, linear_bias, workspace_limit(max_workspace_bytes)
    results = from_head(*head, sharded, None, False, False, out)
    return _tokens.returned(_tokens.token_stats(results), results, details)
