"""The public operators on logits and on a linear head."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fusedops import _C
from fusedops._spec import tokens as spec
from fusedops._spec.arguments import check_flag
from fusedops._spec.frameworks import fx_tracer, is_eager
from fusedops._spec.linear import DEFAULT_WORKSPACE_BYTES, workspace_limit

from . import fx
from .front_ends import front_end_of
from .public import public

Array = TypeVar("Array")
_NO_DETAILS = ()


def _limit(max_workspace_bytes: object) -> object:
    return DEFAULT_WORKSPACE_BYTES if max_workspace_bytes is None else max_workspace_bytes


@public
def cross_entropy(
    input: Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    scale: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weight: Any = None,
    mask: Any = None,
    dtype: Any = None,
    check_targets: bool = False,
    out: Any = None,
) -> Array:
    """PyTorch's cross_entropy, on softcap * tanh(scale * input / softcap). Classes are on dim 1.

    `z_loss * lse**2` is added to each counted token's loss, and `token_weight` multiplies it. Only
    the classes where `mask` is true take part. `dtype` is the result's. On CUDA a
    target out of range gives a NaN loss, or with `check_targets` a wait and an IndexError.

    >>> import torch, fusedops
    >>> logits, target = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([1])
    >>> fusedops.cross_entropy(logits, target)
    tensor(0.2877)
    """
    if size_average is not None or reduce is not None:
        reduction = spec.legacy_reduction(size_average, reduce)
    loss: Array
    if out is None and check_targets is False and is_eager():
        # fmt: off
        loss = _C.try_cross_entropy(
            input, target, reduction, ignore_index, scale, softcap,
            weight, label_smoothing, z_loss, token_weight, mask, dtype,
        )
        # fmt: on
        if loss is not None:
            return loss
    numbers = ignore_index, label_smoothing, scale, softcap, z_loss
    if tracer := fx_tracer(input, target, weight, token_weight, mask, out, *numbers):
        return fx.record(tracer, cross_entropy, locals())  # type: ignore[no-any-return]
    check_flag("check_targets", check_targets)
    tokens = spec.for_loss(
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        scale,
        softcap,
        z_loss,
        token_weight,
        mask,
    )
    loss = front_end_of(input).from_logits(input, tokens, dtype, check_targets, out).picked
    return loss


@public
def token_logprobs(
    logits: Any,
    index: Any,
    *,
    scale: Any = None,
    softcap: float | None = None,
    entropy: bool = False,
    ignore_index: int | None = None,
    details: Sequence[str] = _NO_DETAILS,
    out: Any = None,
) -> Any:
    """The log-probabilities of `index`, the LSE and the entropy, from one read of the logits.

    `logits` is (..., classes), and `index` is (...) or (..., K). `scale` is a number, or an array
    that broadcasts to (...). All three results are differentiable. They come as a `TokenStats`,
    and with `details` as a pair of that and a dict of those.

    >>> import torch, fusedops
    >>> logits, target = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([1])
    >>> fusedops.token_logprobs(logits, target, entropy=True)
    TokenStats(logprobs=tensor([-0.2877]), lse=tensor([1.3863]), entropy=tensor([0.5623]))
    """
    if out is None and details is _NO_DETAILS and is_eager():
        made = _C.try_token_logprobs(logits, index, entropy, ignore_index, scale, softcap)
        if made is not None:
            return spec.TokenStats(*made)
    if tracer := fx_tracer(logits, index, scale, softcap, ignore_index, out):
        return fx.record(tracer, token_logprobs, locals())
    tokens = spec.for_logprobs(index, scale, softcap, entropy, ignore_index, details)
    results = front_end_of(logits).from_logits(logits, tokens, None, False, out)
    return spec.returned(spec.token_stats(results), results, details)


@public
def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    scale: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weight: Any = None,
    details: Sequence[str] = _NO_DETAILS,
    dtype: Any = None,
    check_targets: bool = False,
    skip_ignored: bool = False,
    max_workspace_bytes: int | None = None,
    options: object = None,
    out: Any = None,
) -> Any:
    """`cross_entropy` of input @ linear_weight.T + linear_bias, a chunk of tokens at a time.

    `input` is (..., hidden) and `target` is (...). A chunk takes up to `max_workspace_bytes`, about
    1 GiB by default. `skip_ignored` drops ignored tokens before the matrix products, for one wait
    for the device. With `details` it returns the loss and a dict of those. With a `dtype` of 32
    bits or more, or any of PyTorch's `options`, the logits are not rounded to 16 bits.

    >>> import torch, fusedops
    >>> hidden, head, target = torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([1])
    >>> fusedops.linear_cross_entropy(hidden, head, target)
    tensor(1.3863)
    """
    waits = check_targets is not False or skip_ignored is not False
    if out is None and details is _NO_DETAILS and not waits and is_eager():
        # fmt: off
        loss = _C.try_linear_cross_entropy(
            input, linear_weight, linear_bias, _limit(max_workspace_bytes), options is not None,
            target, reduction, ignore_index, scale, softcap,
            weight, label_smoothing, z_loss, token_weight, None, dtype,
        )
        # fmt: on
        if loss is not None:
            return loss
    numbers = ignore_index, label_smoothing, scale, softcap, z_loss
    if tracer := fx_tracer(
        input, linear_weight, target, linear_bias, weight, token_weight, out, *numbers
    ):
        return fx.record(tracer, linear_cross_entropy, locals())
    check_flag("check_targets", check_targets)
    check_flag("skip_ignored", skip_ignored)
    tokens = spec.for_loss(
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        scale,
        softcap,
        z_loss,
        token_weight,
        None,
        details,
    )
    if options is not None:
        tokens = tokens._replace(unrounded=True)
    head = input, linear_weight, linear_bias, workspace_limit(max_workspace_bytes)
    results = front_end_of(input).from_head(*head, tokens, dtype, check_targets, skip_ignored, out)
    return spec.returned(results.picked, results, details)


@public
def linear_token_logprobs(
    input: Any,
    linear_weight: Any,
    index: Any,
    *,
    linear_bias: Any = None,
    scale: Any = None,
    softcap: float | None = None,
    entropy: bool = False,
    ignore_index: int | None = None,
    details: Sequence[str] = _NO_DETAILS,
    max_workspace_bytes: int | None = None,
    out: Any = None,
) -> Any:
    """`token_logprobs` of input @ linear_weight.T + linear_bias, a chunk of tokens at a time.

    >>> import torch, fusedops
    >>> hidden, head, target = torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([1])
    >>> fusedops.linear_token_logprobs(hidden, head, target).logprobs
    tensor([-1.3863])
    """
    if out is None and details is _NO_DETAILS and is_eager():
        # fmt: off
        made = _C.try_linear_token_logprobs(
            input, linear_weight, linear_bias, _limit(max_workspace_bytes), True,
            index, entropy, ignore_index, scale, softcap,
        )
        # fmt: on
        if made is not None:
            return spec.TokenStats(*made)
    if tracer := fx_tracer(
        input, linear_weight, index, linear_bias, scale, softcap, ignore_index, out
    ):
        return fx.record(tracer, linear_token_logprobs, locals())
    tokens = spec.for_logprobs(index, scale, softcap, entropy, ignore_index, details)
    head = input, linear_weight, linear_bias, workspace_limit(max_workspace_bytes)
    results = front_end_of(input).from_head(*head, tokens, None, False, False, out)
    return spec.returned(spec.token_stats(results), results, details)
