"""Calls that the host bounds: through the public function, with a fresh result each time."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.report import Row
from harness.timing import Call, graph_clock, wall_time

import fusedops

RANKS = (4, 10, 32)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
def test_call(race: Callable[..., Row], name: str) -> None:
    x = torch.randn(RANKS, device="cuda")
    ours, theirs = getattr(fusedops, name), getattr(torch, name)
    torch.testing.assert_close(ours(x, 0), theirs(x, 0))
    calls = {
        "fusedops": lambda: ours(x, 0),
        "PyTorch": lambda: theirs(x, 0),
        "torch.neg": lambda: torch.neg(x),
    }
    row = race(f"{name} 4x10x32 dim 0 fp32", {k: partial(wall_time, v) for k, v in calls.items()})
    row.aim("torch.neg", row.peers["torch.neg"], 1.15)


def test_in_a_graph(race: Callable[..., Row]) -> None:
    x = torch.randn(RANKS, device="cuda")
    clocks = {
        "fusedops": graph_clock(lambda: fusedops.logsumexp(x, 0)),
        "PyTorch": graph_clock(lambda: torch.logsumexp(x, 0)),
    }
    row = race("logsumexp 4x10x32 dim 0 fp32 in a graph", clocks)
    row.aim("PyTorch", row.peers["PyTorch"], 0.1)


def test_forward_and_backward(race: Callable[..., Row]) -> None:
    x = torch.randn(RANKS, device="cuda", requires_grad=True)
    upstream = torch.randn(RANKS[1:], device="cuda")
    calls: dict[str, Call] = {
        "fusedops": lambda: torch.autograd.grad(fusedops.logsumexp(x, 0), x, upstream),
        "PyTorch": lambda: torch.autograd.grad(torch.logsumexp(x, 0), x, upstream),
    }
    torch.testing.assert_close(calls["fusedops"](), calls["PyTorch"]())
    clocks = {name: partial(wall_time, call, 1000) for name, call in calls.items()}
    row = race("logsumexp 4x10x32 dim 0 fp32 both", clocks)
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 1.5)
