"""A language model's head in bf16, and how a call on it is timed against its bare products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .report import Row
from .timing import device_time, extra_gibibytes
from .workloads import Function

Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary
Step = Callable[[], Sequence[Tensor]]
MOST_GIBIBYTES = 1.1
BATCH_MICROSECONDS = 150_000


class Head:
    def __init__(self, shape: Shape) -> None:
        self.shape = tokens, hidden, classes = shape
        self.input = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
        self.weight = (
            torch.randn(classes, hidden, dtype=torch.bfloat16, device="cuda") / hidden**0.5
        )
        self.target = torch.randint(classes, (tokens,), device="cuda")

    def name(self, operator: str, note: str = "") -> str:
        return f"{operator} {'x'.join(map(str, self.shape))} {note}".strip()

    def step(self, function: Function) -> Step:
        leaves = [each.detach().requires_grad_() for each in (self.input, self.weight)]

        def run() -> Sequence[Tensor]:
            results = function(*leaves, self.target)
            results = [results] if isinstance(results, Tensor) else results
            return torch.autograd.grad(results, leaves, list(map(torch.ones_like, results)))

        return run

    def products(self, count: int) -> Step:
        weight = self.weight[: len(self.weight) // 64 * 64]

        def run() -> Sequence[Tensor]:
            logits = self.input @ weight.T
            operands = [(logits, weight), (logits.T, self.input)][: count - 1]
            return [left @ right for left, right in operands]

        return run


def measure(race: Callable[..., Row], name: str, steps: dict[str, Step], most: float) -> Row:
    """One of the steps is the floor."""
    for step in steps.values():
        step()
    # A card runs products faster for some tens of milliseconds, until its power limit bites.
    calls = {key: round(BATCH_MICROSECONDS / device_time(step, 1)) for key, step in steps.items()}
    clocks = {key: partial(device_time, step, max(calls[key], 1)) for key, step in steps.items()}
    row = race(name, clocks)
    row.floor = row.peers.pop("floor")
    row.aim("floor", row.floor, most)
    row.aim("fastest peer", min(row.peers.values(), default=None), 1)
    row.memory = {key: extra_gibibytes(step) for key, step in steps.items() if key != "floor"}
    return row
