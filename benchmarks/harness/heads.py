"""A language model's head in bf16, and how a call on it is checked, and timed against its floor."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedops

from .checks import Step
from .report import Race, Row
from .timing import device_time

Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary
MOST_GIBIBYTES = 1.1
BATCH_MICROSECONDS = 150_000


def loss(*operands: Tensor, **options: Any) -> list[Tensor]:
    result = fusedops.linear_cross_entropy(*operands, **options)
    if "details" not in options:
        return [result]
    return [result[0], *(result[1][name] for name in options["details"])]


def logprobs(*operands: Tensor, **options: Any) -> list[Tensor]:
    result = fusedops.linear_token_logprobs(*operands, **options)
    stats, details = result if "details" in options else (result, {})
    entropy = [] if stats.entropy is None else [stats.entropy]
    return [stats.logprobs, *entropy, *(details[name] for name in options.get("details", ()))]


@contextmanager
def tf32() -> Iterator[None]:
    """It holds bf16 operands exactly."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


class Head:
    def __init__(self, shape: Shape, indices: int = 1) -> None:
        self.shape = tokens, hidden, classes = shape
        self.input = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
        self.weight = (
            torch.randn(classes, hidden, dtype=torch.bfloat16, device="cuda") / hidden**0.5
        )
        self.target = torch.randint(classes, (tokens, indices), device="cuda").squeeze(1)
        self.upstream = torch.randn(self.target.shape, device="cuda")

    def name(self, operator: str, note: str = "") -> str:
        return f"{operator} {'x'.join(map(str, self.shape))} {note}".strip()

    def step(self, function: Callable[..., Any], products: int = 3, **options: Any) -> Step:
        """The step returns the results, and then the first one's gradients.

        One product gives no gradient, two the input's, and three the weight's too.
        """
        operands = [self.input.detach(), self.weight.detach()]
        leaves = [each.requires_grad_() for each in operands[: products - 1]]
        leaves += [each for each in options.values() if getattr(each, "requires_grad", False)]

        def run() -> Sequence[Tensor]:
            results = function(*operands, self.target, **options)
            results = [results] if isinstance(results, Tensor) else results
            upstream = self.upstream if results[0].ndim else None
            gradients = torch.autograd.grad(results[0], leaves, upstream) if leaves else []
            return [*(each.detach() for each in results), *gradients]

        return run

    def reference(
        self, formula: Callable[..., Any], products: int = 3, **options: Any
    ) -> Sequence[Tensor]:
        """What a step should return, from fp32 operands."""
        wide = copy.copy(self)
        wide.input, wide.weight = self.input.float(), self.weight.float()
        with tf32():
            return wide.step(formula, products, **options)()

    def products(self, count: int) -> Step:
        weight = self.weight[: len(self.weight) // 64 * 64]

        def run() -> Sequence[Tensor]:
            logits = self.input @ weight.T
            operands = [(logits, weight), (logits.T, self.input)][: count - 1]
            return [left @ right for left, right in operands]

        return run


def long_batches(step: Step) -> Callable[[], float]:
    """A card runs products faster for some tens of milliseconds, until its power limit bites."""
    step()
    return partial(device_time, step, max(round(BATCH_MICROSECONDS / device_time(step, 1)), 1))


def measure(
    race: Race,
    name: str,
    steps: Mapping[str, Step],
    reference: Sequence[Tensor],
    most: float | None,
) -> Row:
    """The steps are "fusedops", the floor and any peers."""
    row = race(name, steps, reference, long_batches)
    row.aim("floor", row.floor, most)
    row.aim_at_peers(1)
    row.weigh(steps)
    return row
