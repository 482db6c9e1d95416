"""The CPU back end in fp32, on as many threads as PyTorch has."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.peers import merge_formula
from harness.report import Row
from harness.timing import Call, host_time
from harness.workloads import Function
from torch.nn import functional

import fusedops

pytestmark = pytest.mark.cpu
Shape = tuple[int, ...]
LARGE = [((4, 2048, 4096), 0), ((256, 128256), 1), ((524288, 64), 1), ((8, 21, 512, 512), 1)]
SMALL = (4, 10, 32)


def measure(
    race: Callable[..., Row],
    name: str,
    ours: Function,
    theirs: Function,
    inputs: tuple[object, ...],
    both: bool,
    **more: Call,
) -> Row:
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), rtol=1e-3, atol=1e-6)
    calls = {"fusedops": partial(ours, *inputs), "PyTorch": partial(theirs, *inputs)}
    if both:
        leaf = inputs[0]
        assert isinstance(leaf, torch.Tensor)
        upstream = torch.randn_like(ours(leaf.requires_grad_(), *inputs[1:]))
        calls = {
            key: lambda call=call: torch.autograd.grad(call(), leaf, upstream)
            for key, call in calls.items()
        }
    name = f"CPU {name}{' both' if both else ''}"
    return race(name, {key: partial(host_time, call) for key, call in {**calls, **more}.items()})


def name_of(operator: str, shape: Shape, dim: int) -> str:
    return f"{operator} {'x'.join(map(str, shape))} dim {dim}"


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(("shape", "dim"), LARGE, ids=str)
def test_logsumexp(race: Callable[..., Row], shape: Shape, dim: int, both: bool) -> None:
    x, more = torch.randn(shape), {}
    if not both:
        special = pytest.importorskip("scipy.special")
        more = {"SciPy": partial(special.logsumexp, x.numpy(), dim), "sum": x.sum}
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
def test_no_slower(
    race: Callable[..., Row], operator: str, shape: Shape, dim: int, both: bool
) -> None:
    inputs: tuple[object, ...] = torch.randn(shape), dim
    if operator == "cross_entropy":
        shape, dim = (shape, dim) if dim else ((1, *shape), 1)
        inputs = torch.randn(shape), torch.randint(shape[1], shape[:1] + shape[2:])
    functions = getattr(fusedops, operator), getattr(functional, operator)
    row = measure(race, name_of(operator, shape, dim), *functions, inputs, both)
    row.aim("PyTorch", row.peers["PyTorch"], 1)


@pytest.mark.parametrize("shape", [(4, 2048, 32, 128), (16, 64, 32, 128)], ids=str)
def test_merge(race: Callable[..., Row], shape: Shape) -> None:
    inputs = torch.randn(shape), torch.randn(shape[:-1])
    row = measure(
        race,
        name_of("merge_attention", shape, 0),
        fusedops.merge_attention,
        merge_formula,
        inputs,
        False,
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 3)


@pytest.mark.parametrize(
    ("operator", "both"),
    [("logsumexp", False), ("logsumexp", True), ("softmax", False), ("cross_entropy", False)],
)
def test_small(race: Callable[..., Row], operator: str, both: bool) -> None:
    inputs = torch.randn(SMALL), torch.randint(10, (4, 32)) if operator == "cross_entropy" else 0
    functions = getattr(fusedops, operator), getattr(torch, operator, functional.cross_entropy)
    row = measure(
        race, name_of(operator, SMALL, int(operator == "cross_entropy")), *functions, inputs, both
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1)
