"""A language model's head in bf16, and how a call on it is checked, and timed against its floor."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedops

from .report import Row
from .timing import device_time, extra_gibibytes

Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary
Step = Callable[[], Sequence[Tensor]]
MOST_GIBIBYTES = 1.1
BATCH_MICROSECONDS = 150_000
MOST_ERROR = 0.01
# Some peers sum gradients in bf16 or drop small terms. They are timed, and their error is shown.
MOST_PEER_ERROR = 0.1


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
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")  # TF32 holds bf16 operands exactly
        try:
            return wide.step(formula, products, **options)()
        finally:
            torch.set_float32_matmul_precision(precision)

    def products(self, count: int) -> Step:
        weight = self.weight[: len(self.weight) // 64 * 64]

        def run() -> Sequence[Tensor]:
            logits = self.input @ weight.T
            operands = [(logits, weight), (logits.T, self.input)][: count - 1]
            return [left @ right for left, right in operands]

        return run


def error_of(step: Step, reference: Sequence[Tensor]) -> float:
    """The largest relative error in norm, or for integers the share that differ. NaN stays NaN."""
    errors = [
        torch.dist(found.float(), wanted.float()) / wanted.float().norm()
        if wanted.is_floating_point()
        else (found != wanted).float().mean()
        for found, wanted in zip(step(), reference, strict=True)
    ]
    return torch.stack(errors).max().item()


def checked(
    steps: Mapping[str, Step], reference: Sequence[Tensor]
) -> tuple[dict[str, float], dict[str, str]]:
    """The errors of the candidates that work, and why the other peers fail."""
    errors, failures = {"fusedops": error_of(steps["fusedops"], reference)}, {}
    assert errors["fusedops"] < MOST_ERROR
    for name in (each for each in steps if each not in ("fusedops", "floor")):
        try:
            error = error_of(steps[name], reference)
        except Exception as failure:
            failures[name] = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
            continue
        if error < MOST_PEER_ERROR:
            errors[name] = error
        else:
            failures[name] = f"off by {error:.2g}"
    return errors, failures


def measure(
    race: Callable[..., Row],
    name: str,
    steps: Mapping[str, Step],
    reference: Sequence[Tensor] | None,
    most: float,
) -> Row:
    """The steps are "fusedops", "floor" and any peers, which need a reference."""
    errors, failures = ({}, {}) if reference is None else checked(steps, reference)
    steps = {key: step for key, step in steps.items() if key not in failures}
    for step in steps.values():
        step()
    # A card runs products faster for some tens of milliseconds, until its power limit bites.
    calls = {key: round(BATCH_MICROSECONDS / device_time(step, 1)) for key, step in steps.items()}
    clocks = {key: partial(device_time, step, max(calls[key], 1)) for key, step in steps.items()}
    row = race(name, clocks)
    row.floor, row.errors, row.failures = row.peers.pop("floor"), errors, failures
    row.aim("floor", row.floor, most)
    row.aim("fastest peer", min(row.peers.values(), default=None), 1)
    row.memory = {key: extra_gibibytes(step) for key, step in steps.items() if key != "floor"}
    return row
