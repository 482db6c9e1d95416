"""A training step of a model shaped like Qwen2.5-0.5B, patched and not. The weights are random."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from harness.report import Row
from harness.timing import device_time, extra_gibibytes
from torch import Tensor

import fusedops

BATCH, LENGTH = 8, 2048
GIBIBYTES_SAVED = 22


def test_training_step(race: Callable[..., Row]) -> None:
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
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, (BATCH, LENGTH))
    models = {"fusedops": fusedops.transformers.patch(copy.deepcopy(stock)), "PyTorch": stock}

    def step(model: Any) -> Sequence[Tensor]:
        loss = model(input_ids=ids, labels=ids).loss
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    ours, theirs = (step(model)[0].item() for model in models.values())
    assert ours == pytest.approx(theirs, rel=1e-5)
    steps = {name: partial(step, model) for name, model in models.items()}
    row = race(
        f"Qwen2.5-0.5B step, {ids.numel()} tokens bf16",
        {name: partial(device_time, call, 2) for name, call in steps.items()},
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 1.15)
    row.memory = {name: extra_gibibytes(call) for name, call in steps.items()}
    row.aim_at_memory(row.memory["PyTorch"] - GIBIBYTES_SAVED)
