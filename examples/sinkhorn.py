"""Log-domain Sinkhorn. `scale=` and `bias=` make each half step one read of the cost matrix."""

import math
from collections.abc import Callable

import torch
from timing import DEVICE, ON_GPU, compare
from torch import Tensor

import fusedops

POINTS = 8192 if ON_GPU else 200
EPSILON, ITERATIONS = 0.05, 30


def fused_half_step(cost: Tensor, potential: Tensor, dim: int) -> Tensor:
    return fusedops.logsumexp(cost, dim, keepdim=True, scale=-1 / EPSILON, bias=potential)


def plain_half_step(cost: Tensor, potential: Tensor, dim: int) -> Tensor:
    return torch.logsumexp(potential - cost / EPSILON, dim, keepdim=True)


def potentials(half_step: Callable[[Tensor, Tensor, int], Tensor], cost: Tensor) -> list[Tensor]:
    """Between uniform marginals. The transport plan is exp(rows + columns - cost / EPSILON)."""
    columns = cost.new_zeros(1, POINTS)
    for _ in range(ITERATIONS):
        rows = -math.log(POINTS) - half_step(cost, columns, 1)
        columns = -math.log(POINTS) - half_step(cost, rows, 0)
    return [rows, columns]


def main() -> None:
    torch.manual_seed(0)
    sources, targets = torch.rand(2, POINTS, 2, device=DEVICE)
    cost = torch.cdist(sources, targets + 0.2) ** 2
    compare(
        f"{ITERATIONS} iterations on {POINTS} points",
        lambda: potentials(fused_half_step, cost),
        lambda: potentials(plain_half_step, cost),
    )
    plan = (sum(potentials(fused_half_step, cost)) - cost / EPSILON).exp()
    worst = (plan.sum(1) * POINTS - 1).abs().max()
    print(f"Transport cost {(plan * cost).sum():.4f}, marginals within {worst:.1e}")


if __name__ == "__main__":
    main()
