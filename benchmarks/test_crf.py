"""One step of a CRF, both ways: each operand is broadcast, and each gets a gradient."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.peers import compiled
from harness.report import Row
from harness.timing import device_time, extra_gibibytes
from harness.workloads import Function
from torch import Tensor

import fusedops

MEMORY_SHARE = 1 / 16  # of one broadcast temporary


def fused_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return fusedops.logsumexp(forward[:, :, None], 1, bias=transitions)


def plain_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return torch.logsumexp(forward[:, :, None] + transitions, 1)


@pytest.mark.parametrize(("batch", "tags"), [(4096, 256), (512, 1024)])
def test_step(race: Callable[..., Row], batch: int, tags: int, pytestconfig: pytest.Config) -> None:
    leaves = [torch.randn(rows, tags, device="cuda", requires_grad=True) for rows in (batch, tags)]
    upstream = torch.randn(batch, tags, device="cuda")

    def both_ways(step: Function) -> tuple[Tensor, ...]:
        return torch.autograd.grad(step(*leaves), leaves, upstream)

    for ours, theirs in zip(both_ways(fused_step), both_ways(plain_step), strict=True):
        assert torch.dist(ours, theirs) < 1e-4 * theirs.norm()
    steps = {"fusedops": fused_step}
    if not pytestconfig.getoption("--no-peers"):
        steps |= {"PyTorch": plain_step, "compile": compiled(plain_step)}
    calls = {name: partial(both_ways, step) for name, step in steps.items()}
    row = race(
        f"CRF step {batch}x{tags} by {tags}x{tags} fp32 both",
        {name: partial(device_time, call, 5) for name, call in calls.items()},
    )
    row.aim("compile", row.peers.get("compile"), 0.5)
    row.memory = {name: extra_gibibytes(call) for name, call in calls.items()}
    row.aim_at_memory(MEMORY_SHARE * 4 * batch * tags * tags / 2**30)
