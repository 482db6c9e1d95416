"""The linear forms in bf16, forward and backward, against their matrix products alone."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.heads import MOST_GIBIBYTES, Head, Shape, measure
from harness.peers import compiled, is_installed
from harness.report import Row
from harness.workloads import Function
from torch import Tensor
from torch.nn import functional

import fusedops

OVER_FLOOR = {
    (16384, 4096, 128256): 1.02,
    (8192, 2304, 256000): 1.03,
    (16384, 896, 151936): 1.03,
    (32768, 768, 50304): 1.03,
    (32768, 768, 50257): 1.05,
    (12000, 2560, 200019): 1.05,
}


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


@pytest.mark.parametrize("shape", [(16383, 4096, 128257), (16385, 904, 151937)], ids=str)
def test_odd_neighbour(race: Callable[..., Row], shape: Shape) -> None:
    head = Head(shape)
    steps = {"fusedops": head.step(fusedops.linear_cross_entropy), "floor": head.products(3)}
    measure(race, head.name("linear_cross_entropy"), steps, 1.05)


@pytest.mark.parametrize("shape", list(OVER_FLOOR)[2:4], ids=str)
def test_ten_times_the_tokens(race: Callable[..., Row], shape: Shape) -> None:
    """The floor here is ten times the products of a tenth of the tokens."""
    head, tenth = Head((10 * shape[0], *shape[1:])), Head(shape).products(3)
    steps = {
        "fusedops": head.step(fusedops.linear_cross_entropy),
        "floor": lambda: [tenth()[0] for _ in range(10)],
    }
    row = measure(race, head.name("linear_cross_entropy"), steps, OVER_FLOOR[shape])
    row.aim_at_memory(MOST_GIBIBYTES + 4 * (head.weight.numel() + 16 * len(head.target)) / 2**30)
