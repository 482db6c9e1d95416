"""A training step of a model shaped like Qwen2.5-0.5B, patched and not. The weights are random."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from harness.head_peers import head_peers
from harness.report import Row
from harness.timing import device_time, extra_gibibytes
from torch import Tensor

import fusedops

BATCH, LENGTH, PROMPT = 8, 2048, 1024
SPEEDUP = 1.25
GIBIBYTES_SAVED = 22
# From the unpatched model's, which has bf16's error too, grown over 24 layers.
MOST_LOSS_ERROR, MOST_PEER_LOSS_ERROR, MOST_GRADIENT_ERROR = 1e-4, 1e-2, 0.05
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


def errors_of(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> tuple[float, float]:
    """The loss's, and in norm that of all the gradients together."""
    pairs = zip(found[1:], wanted[1:], strict=True)
    distance = torch.stack([torch.dist(ours.float(), theirs.float()) for ours, theirs in pairs])
    size = torch.stack([each.float().norm() for each in wanted[1:]])
    return abs(found[0].item() / wanted[0].item() - 1), (distance.norm() / size.norm()).item()


def test_training_step(race: Callable[..., Row], peers: list[str]) -> None:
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
    wanted = steps["PyTorch"]()
    loss_error, error = errors_of(steps["fusedops"](), wanted)
    assert loss_error < MOST_LOSS_ERROR and error < MOST_GRADIENT_ERROR
    errors, failures = {"fusedops": error, "PyTorch": 0.0}, {}
    ligers = head_peers([name for name in peers if name.startswith("Liger")], "loss")
    for name, head in ligers.items():
        candidate = partial(step, partial(peer_loss, head), stock)
        try:
            loss_error, error = errors_of(candidate(), wanted)
        except Exception as failure:
            failures[name] = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
            continue
        if loss_error < MOST_PEER_LOSS_ERROR and error < 2 * MOST_GRADIENT_ERROR:
            steps[name], errors[name] = candidate, error
        else:
            failures[name] = f"off by {max(loss_error, error):.2g}"
    del wanted

    row = race(
        f"Qwen2.5-0.5B step, {ids.numel()} tokens, half prompt, bf16",
        {name: partial(device_time, call, 1) for name, call in steps.items()},
    )
    row.errors, row.failures = errors, failures
    row.aim("PyTorch", row.peers["PyTorch"], 1 / SPEEDUP)
    for name in ligers:
        row.aim(name, row.peers.get(name), 1)
    row.memory = {name: extra_gibibytes(call) for name, call in steps.items()}
    row.aim_at_memory(row.memory["PyTorch"] - GIBIBYTES_SAVED)
    assert fusedops.transformers.status(patched).unfused_calls == 0
