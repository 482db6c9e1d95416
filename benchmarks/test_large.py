"""Calls that memory bandwidth bounds. A missed target shows in the table, and fails nothing."""

import pytest
import torch
from harness.checks import most_error, widened
from harness.peers import Function, named, peers_of
from harness.report import Race
from harness.timing import copy_bandwidth
from harness.workloads import HEADLINE, NEIGHBOURS, Workload

# Liger-Kernel holds a row in one block, and refuses longer ones.
LIGER_LONGEST_ROW = 65536


def row_kernels(workload: Workload) -> dict[str, Function]:
    if workload.operator != "softmax" or workload.mask or workload.dim != -1:
        return {}
    kernels = {"QuACK": named("quack.softmax")}
    if workload.shape[-1] <= LIGER_LONGEST_ROW:
        kernels["Liger"] = named("liger_kernel.transformers.functional.liger_softmax")
    return kernels


def measure(race: Race, workload: Workload, peers: list[str]) -> None:
    inputs = workload.inputs()
    upstream = torch.randn_like(workload.ours()(*inputs))
    functions = peers_of(peers, workload.pytorch(), row_kernels(workload))
    functions["fusedops"] = workload.ours()
    steps = {name: workload.step(each, inputs, upstream) for name, each in functions.items()}
    reference = workload.step(workload.pytorch(), widened(inputs), upstream.float())()
    row = race(str(workload), steps, reference, most_error=most_error(workload.dtype))
    if workload.over_floor:
        moved = workload.floor_bytes(inputs, upstream)
        row.aim_at_floor(moved, copy_bandwidth(), workload.over_floor)
    row.aim_at_peers(workload.over_peer)
    row.aim("PyTorch", row.peers.get("PyTorch"), workload.over_pytorch)


@pytest.mark.parametrize("workload", HEADLINE, ids=str)
def test_headline(race: Race, workload: Workload, peers: list[str]) -> None:
    measure(race, workload, peers)


@pytest.mark.parametrize("workload", NEIGHBOURS, ids=str)
def test_odd_neighbour(race: Race, workload: Workload) -> None:
    measure(race, workload, [])
