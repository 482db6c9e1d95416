"""Other libraries' heads. Each imports its library when called, so a broken one fails as a peer."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .head_formulas import logprobs_formula, loss_formula
from .peers import compiled, is_installed

TRL_CHUNK_SIZE = 32768  # what its trainers pass


def quack_loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(input, weight, target)


def liger_loss(input: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(input, weight, target, **options)


def cce_loss(input: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(input, weight, target, **options)


def trl_logprobs(
    input: Tensor, weight: Tensor, index: Tensor, softcap: float | None = None
) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    target, scored = (index, None) if index.ndim == 1 else (index[:, 0].contiguous(), index)
    results = ChunkedLogProbFunction.apply(
        input, weight, None, target, 1.0, TRL_CHUNK_SIZE, softcap, 1.0, ("log_probs",), None, scored
    )
    return results[0 if scored is None else 5]


def trl_loss(input: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Its trainers drop the ignored tokens first, which waits for the device."""
    counted = target != -100
    return -trl_logprobs(input[counted], weight, target[counted], **options).mean()


def negated_losses(loss: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return -loss(*operands, reduction="none")


class Peer(NamedTuple):
    package: str
    loss: Callable[..., Any]
    logprobs: Callable[..., Any] | None
    takes: Collection[str]  # of the loss's options, and "indices" for several a token


def liger(**settings: int) -> Peer:
    loss = partial(liger_loss, **settings)
    return Peer("liger_kernel", loss, partial(negated_losses, loss), ["softcap", "label_smoothing"])


FORMULAS = Peer("torch", loss_formula, logprobs_formula, ["softcap", "label_smoothing", "indices"])
PEERS = {
    "PyTorch": FORMULAS,
    "compile": FORMULAS,
    "QuACK": Peer("quack", quack_loss, None, []),
    "Liger": liger(),
    "Liger16": liger(chunk_mem_const=16),
    "TRL": Peer("trl", trl_loss, trl_logprobs, ["softcap", "indices"]),
    "CCE": Peer("cut_cross_entropy", cce_loss, partial(negated_losses, cce_loss), ["softcap"]),
}


def head_peers(
    chosen: Collection[str], form: str, needs: Collection[str] = ()
) -> dict[str, Callable[..., Any]]:
    """Those that are installed and can do the job. `form` is "loss" or "logprobs"."""
    found = {}
    for name in chosen:
        peer = PEERS[name]
        function = getattr(peer, form)
        if function and set(needs) <= set(peer.takes) and is_installed(peer.package):
            found[name] = compiled(function) if name == "compile" else function
    return found
