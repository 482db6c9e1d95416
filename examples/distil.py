"""Distils gpt2 into distilgpt2, by PyTorch's formula and by fusedops, and compares the losses.

It needs transformers, and downloads both models (900 MB) on its first run. It trains on the text of
Python's help(). The argument is the number of steps.
"""

import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from timing import DEVICE, ON_GPU, compare
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 10
BATCH, LENGTH = (16, 256) if ON_GPU else (2, 32)
TEMPERATURE, TOLERANCE = 2.0, 1e-3
Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def fused(hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    return fusedops.linear_divergence(
        hidden, head, teacher_hidden, teacher_head, temperature=TEMPERATURE
    )


def formula(hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    student, teacher = [
        (states.flatten(0, 1) @ weight.T / TEMPERATURE).log_softmax(1)
        for states, weight in ((hidden, head), (teacher_hidden, teacher_head))
    ]
    return functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def head_of(model: torch.nn.Module, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The last hidden states and the head's weight, with no logits made."""
    return model.base_model(ids).last_hidden_state, model.get_output_embeddings().weight


def load(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)


def train(loss_of: Loss, teacher: torch.nn.Module, batches: Tensor) -> list[float]:
    student, losses = load(STUDENT), []
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5, fused=True)
    for ids in batches:
        loss = loss_of(*head_of(student, ids), *head_of(teacher, ids))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    ids = AutoTokenizer.from_pretrained(TEACHER)(
        "\n".join(topics.values()), verbose=False
    ).input_ids
    starts = torch.randint(len(ids) - LENGTH, (STEPS, BATCH, 1), generator=torch.manual_seed(0))
    batches = torch.tensor(ids)[starts + torch.arange(LENGTH)].to(DEVICE)
    teacher = load(TEACHER).requires_grad_(False)

    curves = [train(each, teacher, batches) for each in (formula, fused)]
    print("step  PyTorch  fusedops")
    for step, (theirs, ours) in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4}  {theirs:7.5f}  {ours:8.5f}")
        if not abs(ours / theirs - 1) <= TOLERANCE:
            raise SystemExit(f"the losses differ by more than {TOLERANCE}")

    student = [each.detach().requires_grad_() for each in head_of(load(STUDENT), batches[0])]
    operands = *student, *head_of(teacher, batches[0])
    compare(
        "Both heads, the loss and its gradients",
        lambda: torch.autograd.grad(fused(*operands), student),
        lambda: torch.autograd.grad(formula(*operands), student),
        TOLERANCE,
    )


if __name__ == "__main__":
    main()
