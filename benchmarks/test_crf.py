"""One step of a CRF, both ways: each operand is broadcast, and each gets a gradient."""

from functools import partial

import pytest
import torch
from harness.checks import MOST_FP32_ERROR, step_of, widened
from harness.peers import peers_of
from harness.report import Race
from harness.timing import batches_of, device_time
from torch import Tensor

import fusedops

MEMORY_SHARE = 1 / 16  # of one broadcast temporary


def fused_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return fusedops.logsumexp(forward[:, :, None], 1, bias=transitions)


def plain_step(forward: Tensor, transitions: Tensor) -> Tensor:
    return torch.logsumexp(forward[:, :, None] + transitions, 1)


@pytest.mark.parametrize(("batch", "tags"), [(4096, 256), (512, 1024)])
def test_step(race: Race, batch: int, tags: int, peers: list[str]) -> None:
    leaves = [torch.randn(rows, tags, device="cuda") for rows in (batch, tags)]
    step = partial(step_of, upstream=torch.randn(batch, tags, device="cuda"))
    functions = {"fusedops": fused_step, **peers_of(peers, plain_step)}
    steps = {name: step(each, leaves) for name, each in functions.items()}
    reference = step(plain_step, widened(leaves, torch.float64))()
    name = f"CRF step {batch}x{tags} by {tags}x{tags} fp32 both"
    row = race(name, steps, reference, batches_of(device_time, 5), MOST_FP32_ERROR)
    row.aim("compile", row.peers.get("compile"), 0.5)
    row.weigh(steps)
    row.aim_at_memory(MEMORY_SHARE * 4 * batch * tags * tags / 2**30)
