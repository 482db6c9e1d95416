"""A training step of a model shaped like Qwen2.5-0.5B, patched and not. The weights are random."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from harness.head_peers import head_peers
from harness.report import Race
from harness.timing import batches_of, device_time
from torch import Tensor

import fusedops

BATCH, LENGTH, PROMPT = 8, 2048, 1024
SPEEDUP = 1.25
GIBIBYTES_SAVED = 22
# From the unpatched model's, which has bf16's error too, grown over 24 layers.
MOST_LOSS_ERROR, MOST_GRADIENT_ERROR = 1e-4, 0.05
Loss = Callable[[Any, Tensor, Tensor], Tensor]


def qwen() -> Any:
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def own_loss(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=ids, labels=labels).loss


def peer_loss(head: Callable[..., Tensor], model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """What Liger's own patch does with the loss, without its other kernels."""
    hidden = model.model(input_ids=ids).last_hidden_state
    target = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return head(hidden.flatten(0, 1), model.lm_head.weight, target.flatten())


def joined(found: Sequence[Tensor]) -> list[Tensor]:
    """The loss, and all the gradients as one: a key's bias has none but rounding."""
    return [found[0], torch.cat([each.flatten() for each in found[1:]])]


def test_training_step(race: Race, peers: list[str]) -> None:
    stock = qwen()
    patched = fusedops.transformers.patch(copy.deepcopy(stock))
    ids = torch.randint(stock.config.vocab_size, (BATCH, LENGTH), device=stock.device)
    labels = ids.clone()
    labels[:, :PROMPT] = -100

    def step(loss_of: Loss, model: Any) -> Sequence[Tensor]:
        loss = loss_of(model, ids, labels)
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    steps = {
        "fusedops": partial(step, own_loss, patched),
        "PyTorch": partial(step, own_loss, stock),
    }
    ligers = head_peers([name for name in peers if name.startswith("Liger")], "loss")
    steps |= {name: partial(step, partial(peer_loss, head), stock) for name, head in ligers.items()}
    wanted = steps["PyTorch"]()
    assert abs(steps["fusedops"]()[0] / wanted[0] - 1) < MOST_LOSS_ERROR
    name = f"Qwen2.5-0.5B step, {ids.numel()} tokens, half prompt, bf16"
    clock_of = batches_of(device_time, 1)
    row = race(name, steps, wanted, clock_of, MOST_GRADIENT_ERROR, compared=joined)
    row.aim("PyTorch", row.peers["PyTorch"], 1 / SPEEDUP)
    for name in ligers:
        row.aim(name, row.peers.get(name), 1)
    row.weigh(steps)
    row.aim_at_memory(row.memory["PyTorch"] - GIBIBYTES_SAVED)
    assert fusedops.transformers.status(patched).unfused_calls == 0
