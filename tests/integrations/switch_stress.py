"""Run by test_switch.py: threads call PyTorch while two others turn the switch on and off."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

import fusedops

DEVICE = sys.argv[1]
TARGET = torch.tensor([0, 4, 2], device=DEVICE)
CALLS = [
    lambda x: torch.softmax(x, 1),
    lambda x: torch.ops.aten.log_softmax(x, 1),
    lambda x: torch.ops.aten.logsumexp.default(x, [1]) + x.logsumexp(1),
    lambda x: functional.cross_entropy(x, TARGET),
]


def both_passes(call, x):
    with torch.inference_mode():
        plain = call(x.detach())
    result = call(x)
    return plain, result, *torch.autograd.grad(result.sin().sum(), x)


def keep_calling(call, x, expected, until):
    while time.monotonic() < until:
        for got, wanted in zip(both_passes(call, x), expected, strict=True):
            assert torch.allclose(got, wanted, rtol=1e-9, atol=0)


def keep_switching(until):
    while time.monotonic() < until:
        with fusedops.enabled():
            time.sleep(0)
        time.sleep(0)


def registrations():
    names = "logsumexp", "softmax.int", "log_softmax.int", "cross_entropy_loss"
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]


torch.manual_seed(0)
x = torch.randn(3, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
expected, before = [both_passes(call, x) for call in CALLS], registrations()
with fusedops.enabled():
    assert registrations() != before
    both_passes(CALLS[0], x)
assert registrations() == before

sys.setswitchinterval(1e-5)
for _ in range(int(sys.argv[2])):
    until = time.monotonic() + 0.1
    with ThreadPoolExecutor(len(CALLS) + 2) as pool:
        pairs = zip(CALLS, expected, strict=True)
        jobs = [pool.submit(keep_calling, call, x, wanted, until) for call, wanted in pairs]
        jobs += [pool.submit(keep_switching, until) for _ in range(2)]
        for job in jobs:
            job.result()
    # With the other threads gone, the next call gives the entries back to PyTorch.
    assert torch.softmax(x, 1).equal(expected[0][1]) and registrations() == before
print("ok")
