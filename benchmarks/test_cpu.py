"""The CPU back end in fp32, on as many threads as PyTorch has."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pytest
import torch
from harness.checks import MOST_FP32_ERROR, step_of, widened
from harness.drawn import formulas
from harness.peers import Function
from harness.report import Race, Row
from harness.timing import Call, batches_of, host_time
from torch.nn import functional

import fusedops

pytestmark = pytest.mark.cpu
Shape = tuple[int, ...]
LARGE = [((4, 2048, 4096), 0), ((256, 128256), 1), ((524288, 64), 1), ((8, 21, 512, 512), 1)]
SMALL = (4, 10, 32)


def measure(
    race: Race,
    name: str,
    ours: Function,
    theirs: Function,
    inputs: tuple[object, ...],
    both: bool,
    **more: Call,
) -> Row:
    upstream = torch.randn_like(ours(*inputs)) if both else None

    def step(function: Function, operands: Sequence[Any]) -> Call:
        if not both:
            return partial(function, *operands)
        return step_of(function, operands[:1], *operands[1:], upstream=upstream)

    steps = {"fusedops": step(ours, inputs), "PyTorch": step(theirs, inputs), **more}
    reference = step(theirs, widened(inputs, torch.float64))()
    name = f"CPU {name}{' both' if both else ''}"
    return race(name, steps, reference, batches_of(host_time), MOST_FP32_ERROR)


def name_of(operator: str, shape: Shape, dim: int) -> str:
    return f"{operator} {'x'.join(map(str, shape))} dim {dim}"


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(("shape", "dim"), LARGE, ids=str)
def test_logsumexp(race: Race, shape: Shape, dim: int, both: bool) -> None:
    x, more = torch.randn(shape), {}
    if not both:
        special = pytest.importorskip("scipy.special")
        more = {"SciPy": partial(special.logsumexp, x.numpy(), dim), "floor": x.sum}
    row = measure(
        race,
        name_of("logsumexp", shape, dim),
        fusedops.logsumexp,
        torch.logsumexp,
        (x, dim),
        both,
        **more,
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1 if both else 1 / 4)
    row.aim("SciPy", row.peers.get("SciPy"), 1 / 10)


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("operator", ["softmax", "log_softmax", "cross_entropy"])
@pytest.mark.parametrize(("shape", "dim"), LARGE, ids=str)
def test_no_slower(race: Race, operator: str, shape: Shape, dim: int, both: bool) -> None:
    inputs: tuple[object, ...] = torch.randn(shape), dim
    if operator == "cross_entropy":
        shape, dim = (shape, dim) if dim else ((1, *shape), 1)
        inputs = torch.randn(shape), torch.randint(shape[1], shape[:1] + shape[2:])
    functions = getattr(fusedops, operator), getattr(functional, operator)
    row = measure(race, name_of(operator, shape, dim), *functions, inputs, both)
    row.aim("PyTorch", row.peers["PyTorch"], 1)


@pytest.mark.parametrize("shape", [(4, 2048, 32, 128), (16, 64, 32, 128)], ids=str)
def test_merge(race: Race, shape: Shape) -> None:
    inputs = torch.randn(shape), torch.randn(shape[:-1])
    row = measure(
        race,
        name_of("merge_attention", shape, 0),
        fusedops.merge_attention,
        formulas.merge,
        inputs,
        False,
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 3)


@pytest.mark.parametrize(
    ("operator", "both"),
    [("logsumexp", False), ("logsumexp", True), ("softmax", False), ("cross_entropy", False)],
)
def test_small(race: Race, operator: str, both: bool) -> None:
    inputs = torch.randn(SMALL), torch.randint(10, (4, 32)) if operator == "cross_entropy" else 0
    functions = getattr(fusedops, operator), getattr(torch, operator, functional.cross_entropy)
    row = measure(
        race, name_of(operator, SMALL, int(operator == "cross_entropy")), *functions, inputs, both
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1)
