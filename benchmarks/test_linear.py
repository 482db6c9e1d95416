"""The linear forms in bf16, forward and backward, against their matrix products alone."""

from collections.abc import Callable, Sequence
from functools import partial

import pytest
import torch
from harness.peers import compiled, is_installed
from harness.report import Row
from harness.timing import device_time, extra_gibibytes
from harness.workloads import Function
from torch import Tensor
from torch.nn import functional

import fusedops

Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary
OVER_FLOOR = {
    (16384, 4096, 128256): 1.10,
    (8192, 2304, 256000): 1.10,
    (16384, 896, 151936): 1.25,
    (32768, 768, 50257): 1.25,
}
MOST_GIBIBYTES = 1.1
BATCH_MICROSECONDS = 150_000
Step = Callable[[], Sequence[Tensor]]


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
            for _ in range(count - 2):
                logits = self.input @ weight.T
            return logits @ weight, logits.T @ self.input

        return run


def formula(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(input, weight).float(), target)


def peers() -> dict[str, Function]:
    found = {"PyTorch": formula, "compile": compiled(formula)}
    if is_installed("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["Liger"] = partial(liger_fused_linear_cross_entropy, accum_dtype=torch.float32)
    if is_installed("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        found["CCE"] = linear_cross_entropy
    return found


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


@pytest.mark.parametrize("shape", OVER_FLOOR, ids=str)
def test_mean(race: Callable[..., Row], shape: Shape, pytestconfig: pytest.Config) -> None:
    head = Head(shape)
    steps = {"fusedops": head.step(fusedops.linear_cross_entropy), "floor": head.products(3)}
    for ours, theirs in zip(steps["fusedops"](), head.step(formula)(), strict=True):
        assert torch.dist(ours.float(), theirs.float()) < 0.01 * theirs.float().norm()
    if not pytestconfig.getoption("--no-peers"):
        steps |= {name: head.step(peer) for name, peer in peers().items()}
    row = measure(race, head.name("linear_cross_entropy"), steps, OVER_FLOOR[shape])
    row.aim_at_memory(MOST_GIBIBYTES)


@pytest.mark.parametrize("operator", ["linear_cross_entropy", "linear_token_logprobs"])
@pytest.mark.parametrize("shape", OVER_FLOOR, ids=str)
def test_each_token(race: Callable[..., Row], shape: Shape, operator: str) -> None:
    options = {"reduction": "none"} if operator == "linear_cross_entropy" else {"entropy": True}
    head = Head(shape)
    steps = {
        "fusedops": head.step(partial(getattr(fusedops, operator), **options)),
        "floor": head.products(4),
    }
    row = measure(race, head.name(operator, "per token"), steps, OVER_FLOOR[shape])
    row.aim_at_memory(MOST_GIBIBYTES)


@pytest.mark.parametrize("shape", [(16383, 4096, 128257), (16385, 904, 151937)], ids=str)
def test_odd_neighbour(race: Callable[..., Row], shape: Shape) -> None:
    head = Head(shape)
    steps = {"fusedops": head.step(fusedops.linear_cross_entropy), "floor": head.products(3)}
    measure(race, head.name("linear_cross_entropy"), steps, 1.10 if shape[1] > 1024 else 1.25)


@pytest.mark.parametrize("shape", OVER_FLOOR, ids=str)
def test_half_skipped(race: Callable[..., Row], shape: Shape) -> None:
    """The floor here is the same call without skip_ignored."""
    head = Head(shape)
    head.target[torch.randperm(len(head.target))[::2]] = -100
    skipping = partial(fusedops.linear_cross_entropy, skip_ignored=True)
    steps = {"fusedops": head.step(skipping), "floor": head.step(fusedops.linear_cross_entropy)}
    measure(race, head.name("linear_cross_entropy", "half skipped"), steps, 0.6)


@pytest.mark.parametrize("shape", list(OVER_FLOOR)[2:], ids=str)
def test_ten_times_the_tokens(race: Callable[..., Row], shape: Shape) -> None:
    """The floor here is ten times the products of a tenth of the tokens."""
    head, tenth = Head((10 * shape[0], *shape[1:])), Head(shape).products(3)
    steps = {
        "fusedops": head.step(fusedops.linear_cross_entropy),
        "floor": lambda: [tenth()[0] for _ in range(10)],
    }
    row = measure(race, head.name("linear_cross_entropy"), steps, OVER_FLOOR[shape])
    row.aim_at_memory(MOST_GIBIBYTES + 4 * (head.weight.numel() + 16 * len(head.target)) / 2**30)
