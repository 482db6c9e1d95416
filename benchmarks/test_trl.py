"""The head's part of a step in TRL's trainers, on fusedops and on TRL's own kernel.

The head is shaped like Qwen2.5-0.5B's, in bf16, and half of the tokens are prompt. Each step runs
TRL's forward, with the outputs that its trainer asks for, on a backbone that does nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from harness.checks import Step
from harness.heads import MOST_GIBIBYTES, Head
from harness.report import Race
from harness.timing import device_time, extra_gibibytes
from torch import Tensor

import fusedops

BATCH, LENGTH, HIDDEN, CLASSES = 8, 2048, 896, 151936
TEACHER_HIDDEN = 3584
LEAST_SPEEDUP = 1.3
Forward = Callable[[], Any]


class HeadAlone(torch.nn.Module):
    def __init__(self, head: torch.nn.Linear, **options: Any) -> None:
        super().__init__()
        self.head, self.config = head, pytest.importorskip("transformers").Qwen2Config()
        pytest.importorskip("trl.trainer.utils").add_fused_lm_head(self, **options)

    def base_model(self, states: Tensor, **_: Any) -> Any:
        return SimpleNamespace(last_hidden_state=states)

    def get_output_embeddings(self) -> torch.nn.Linear:
        return self.head


def sft_loss(output: Any, reference: Forward) -> Tensor:
    return -output.log_probs.sum() / output.label_mask.sum()


def dpo_loss(output: Any, reference: Forward) -> Tensor:
    with torch.no_grad():
        baseline = reference().log_probs
    chosen, rejected = (output.log_probs - baseline).sum(1).chunk(2)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo_loss(output: Any, reference: Forward) -> Tensor:
    advantages = torch.linspace(-1, 2, BATCH, device="cuda")[:, None]
    ratios = (output.log_probs - output.log_probs.detach()).exp()
    return -(advantages * ratios * output.label_mask).sum() / output.label_mask.sum()


TRAINERS = {
    "SFT": (sft_loss, ("log_probs", "entropy", "is_top1")),
    "DPO": (dpo_loss, ("log_probs", "entropy", "mean_logits", "is_top1")),
    "GRPO": (grpo_loss, ("log_probs", "entropy")),
}


def step_of(trainer: str, trains_head: bool) -> Step:
    loss_of, outputs = TRAINERS[trainer]
    with torch.device("cuda"):
        head = torch.nn.Linear(HIDDEN, CLASSES, bias=False, dtype=torch.bfloat16)
        states = torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.randint(CLASSES, (BATCH, LENGTH))
    labels[:, : LENGTH // 2] = -100
    leaves = [states, head.requires_grad_(trains_head).weight][: 1 + trains_head]
    policy, reference = (
        partial(model, states, labels=labels, fused_lm_head=True)
        for model in (HeadAlone(head, outputs=outputs), HeadAlone(head))
    )

    def step() -> Sequence[Tensor]:
        with torch.autocast("cuda", torch.bfloat16):
            output = policy()
            loss = loss_of(output, reference)
        results = [each.detach() for each in (loss, *(output[name] for name in outputs))]
        return [*results, *torch.autograd.grad(loss, leaves)]

    return step


def distillation_step(trains_head: bool) -> Step:
    """From a teacher shaped like Qwen2.5-7B, at the trainer's default beta."""
    module = pytest.importorskip("trl.trainer.distillation_trainer")
    beta = pytest.importorskip("trl").DistillationConfig.beta
    student, teacher = (Head((BATCH * LENGTH, size, CLASSES)) for size in (HIDDEN, TEACHER_HIDDEN))
    leaves = [each.requires_grad_() for each in (student.input, student.weight)[: 1 + trains_head]]
    mask = torch.arange(BATCH * LENGTH, device="cuda") % LENGTH >= LENGTH // 2
    operands = student.input, teacher.input, student.weight, teacher.weight

    def step() -> Sequence[Tensor]:
        with torch.autocast("cuda", torch.bfloat16):
            results = module._chunked_divergence_loss(*operands, mask, beta)
        return [*(each.detach() for each in results), *torch.autograd.grad(results[0], leaves)]

    return step


@pytest.fixture
def on() -> Iterator[Callable[..., Any]]:
    """Calls a function with the named head in place. Either way the card idles as long before."""

    def run(head: str, function: Callable[..., Any], *arguments: Any) -> Any:
        fusedops.trl.enable()
        if head == "TRL":
            fusedops.trl.disable()
        result = function(*arguments)
        status = fusedops.trl.status()
        assert (status.fused_calls > 0) == (head == "fusedops") and status.unfused_calls == 0
        return result

    yield run
    fusedops.trl.disable()


@pytest.mark.parametrize("tuning", ["full", "LoRA"])
@pytest.mark.parametrize("trainer", [*TRAINERS, "distillation"])
def test_head_of_a_step(race: Race, on: Callable[..., Any], trainer: str, tuning: str) -> None:
    make_step = partial(step_of, trainer) if trainer in TRAINERS else distillation_step
    step, heads = make_step(trains_head=tuning == "full"), ("fusedops", "TRL")
    steps = {head: partial(on, head, step) for head in heads}

    def clock_of(switched: Any) -> Callable[[], float]:
        return partial(on, switched.args[0], device_time, step)

    name = f"TRL's {trainer}, {tuning}: the head on {BATCH}x{LENGTH} tokens"
    row = race(name, steps, steps["TRL"](), clock_of)
    row.aim("TRL", row.peers["TRL"], 1 / LEAST_SPEEDUP)
    row.memory = {head: on(head, extra_gibibytes, step) for head in heads}
    row.aim_at_memory(row.memory["TRL"] + MOST_GIBIBYTES)
