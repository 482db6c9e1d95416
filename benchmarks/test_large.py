"""Calls that memory bandwidth bounds. A missed target shows in the table, and fails nothing."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.peers import peers_of
from harness.report import Row
from harness.timing import copy_bandwidth, device_time
from harness.workloads import HEADLINE, NEIGHBOURS, Workload


def measure(race: Callable[..., Row], workload: Workload, with_peers: bool) -> None:
    inputs = workload.inputs()
    result = workload.ours()(*inputs).detach()
    expected = workload.pytorch()(
        *[each.detach().float() if each.is_floating_point() else each for each in inputs]
    )
    assert torch.dist(result, expected) < 0.01 * expected.norm()
    upstream = torch.randn_like(result)
    moved = workload.floor_bytes(inputs, result)
    del result, expected

    functions = {"fusedops": workload.ours(), **(peers_of(workload) if with_peers else {})}
    row = race(
        str(workload),
        {
            name: partial(device_time, workload.call(f, inputs, upstream))
            for name, f in functions.items()
        },
    )
    if workload.over_floor:
        row.aim_at_floor(moved, copy_bandwidth(), workload.over_floor)
    row.aim("fastest peer", min(row.peers.values(), default=None), workload.over_peer)
    row.aim("PyTorch", row.peers.get("PyTorch"), workload.over_pytorch)


@pytest.mark.parametrize("workload", HEADLINE, ids=str)
def test_headline(
    race: Callable[..., Row], workload: Workload, pytestconfig: pytest.Config
) -> None:
    measure(race, workload, with_peers=not pytestconfig.getoption("--no-peers"))


@pytest.mark.parametrize("workload", NEIGHBOURS, ids=str)
def test_odd_neighbour(race: Callable[..., Row], workload: Workload) -> None:
    measure(race, workload, with_peers=False)
