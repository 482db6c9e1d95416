"""Trains a linear-chain CRF. `bias=` spares each step a (batch, tags, tags) temporary."""

from collections.abc import Callable

import torch
from timing import DEVICE, ON_GPU, compare
from torch import Tensor

import fusedops

BATCH, LENGTH, TAGS = (1024, 32, 256) if ON_GPU else (32, 12, 16)
Step = Callable[[Tensor, Tensor], Tensor]


def fused_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return fusedops.logsumexp(forward[:, :, None], 1, bias=transitions)


def plain_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return torch.logsumexp(forward[:, :, None] + transitions, 1)


def loss_of(step: Step, emissions: Tensor, transitions: Tensor, tags: Tensor) -> Tensor:
    """The negative log-likelihood of `tags`, for each token."""
    forward = emissions[0]
    for emission in emissions[1:]:
        forward = step(forward, transitions) + emission
    score = emissions.gather(2, tags[..., None]).sum() + transitions[tags[:-1], tags[1:]].sum()
    return (forward.logsumexp(1).sum() - score) / tags.numel()


def main() -> None:
    torch.manual_seed(0)
    # Each tag is one or two after the last, and the emissions are a noisy hint of it.
    moves = torch.randint(1, 3, (LENGTH, BATCH), device=DEVICE)
    tags = (moves.cumsum(0) + torch.randint(TAGS, (BATCH,), device=DEVICE)) % TAGS
    emissions = torch.randn(LENGTH, BATCH, TAGS, device=DEVICE)
    emissions += 2 * torch.nn.functional.one_hot(tags, TAGS)
    transitions = torch.zeros(TAGS, TAGS, device=DEVICE, requires_grad=True)

    def loss_and_gradient(step: Step) -> tuple[Tensor, Tensor]:
        loss = loss_of(step, emissions, transitions, tags)
        return loss.detach(), torch.autograd.grad(loss, transitions)[0]

    compare(
        f"Loss and gradient of {BATCH} sequences of {LENGTH}, with {TAGS} tags",
        lambda: loss_and_gradient(fused_step),
        lambda: loss_and_gradient(plain_step),
    )
    optimizer = torch.optim.Adam([transitions], lr=0.3)
    losses = []
    for _ in range(20):
        loss, transitions.grad = loss_and_gradient(fused_step)
        optimizer.step()
        losses.append(loss.item())
    print(f"Training took the loss from {losses[0]:.3f} to {losses[-1]:.3f}")
    if not losses[-1] < losses[0] / 2:
        raise SystemExit("training did not halve the loss")


if __name__ == "__main__":
    main()
