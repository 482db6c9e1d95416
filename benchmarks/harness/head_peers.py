"""Other libraries' heads."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .head_formulas import logprobs_formula, loss_formula
from .peers import Function, named, peers_of

TRL_CHUNK_SIZE = 32768  # what its trainers pass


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


def negated_losses(loss: Function, *operands: Tensor) -> Tensor:
    return -loss(*operands, reduction="none")


class Peer(NamedTuple):
    loss: Function
    logprobs: Function | None
    takes: Collection[str]  # of the loss's options, and "indices" for several a token


def from_loss(name: str, takes: Collection[str], **settings: Any) -> Peer:
    loss = named(name, **settings)
    return Peer(loss, partial(negated_losses, loss), takes)


liger = partial(
    from_loss,
    "liger_kernel.transformers.functional.liger_fused_linear_cross_entropy",
    ["softcap", "label_smoothing"],
)
cce = partial(from_loss, "cut_cross_entropy.linear_cross_entropy", ["softcap"])
quack = partial(named, "quack.linear_cross_entropy.chunked_linear_cross_entropy")
FORMULAS = Peer(loss_formula, logprobs_formula, ["softcap", "label_smoothing", "indices"])
PEERS = {
    "QuACK": Peer(quack(), None, []),
    # Its default chunk is 4096 tokens, and it fails where the hidden size is the same.
    "QuACK+": Peer(quack(chunk_size=8192), None, []),
    "Liger": liger(),
    "Liger+": liger(chunk_mem_const=16),
    "TRL": Peer(trl_loss, trl_logprobs, ["softcap", "indices"]),
    "CCE": cce(),
    "CCE+": cce(impl="torch_compile"),
}


def head_peers(
    chosen: Collection[str], form: str, needs: Collection[str] = ()
) -> dict[str, Function]:
    """Those that can do the job. `form` is "loss" or "logprobs"."""

    def can_serve(peer: Peer) -> bool:
        return getattr(peer, form) is not None and set(needs) <= set(peer.takes)

    able = [name for name in chosen if can_serve(PEERS.get(name, FORMULAS))]
    others = {name: getattr(peer, form) for name, peer in PEERS.items()}
    return peers_of(able, getattr(FORMULAS, form), others)
