"""Threads, repeatability and leaks."""

import contextlib
import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from inputs import random
from oracle import OPERATORS

import fusedops


@pytest.mark.parametrize("name", OPERATORS)
def test_threads_get_the_same_bits(real_device, name):
    inputs = [
        random(s, device=real_device, grad=False) for s in [(4, 320), (2, 300_001), (3000, 70)]
    ]

    def run(_):
        results = [getattr(fusedops, name)(x, dim) for x in inputs for dim in (0, 1)]
        x = inputs[2]
        target = torch.arange(len(x), device=real_device) % 70
        results += [
            fusedops.cross_entropy(x, target),
            fusedops.linear_cross_entropy(x, x[:99], target),
        ]
        return [*results, *fusedops.merge_attention(x.view(3, -1, 70), x[:, 0].view(3, -1))]

    expected = run(None)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run, range(8)):
            assert all(map(torch.equal, results, expected))


def allocated_bytes():
    """By malloc, or by AddressSanitizer in its place."""
    process = ctypes.CDLL(None)
    if hasattr(process, "__sanitizer_get_current_allocated_bytes"):
        process.__sanitizer_get_current_allocated_bytes.restype = ctypes.c_size_t
        return process.__sanitizer_get_current_allocated_bytes()

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    process.mallinfo2.restype = Info
    counts = process.mallinfo2().counts
    return counts[4] + counts[7]  # mapped apart, and in the heaps


def test_calls_and_failures_leak_nothing():
    tensor, array = torch.ones(3, 4), np.ones((3, 4))
    leaf, target = torch.ones(3, 4, requires_grad=True), torch.arange(3)
    long_row, many_parts = np.ones((140_000, 3), "float32"), np.ones((40, 2, 4))

    def work():
        for x, index in ((tensor, target), (array, target.numpy())):
            fusedops.logsumexp(x, 1)
            fusedops.softmax(x, 1, bias=x)
            fusedops.merge_attention([x, x], [x[:, 0]] * 2)
            fusedops.token_logprobs(x, index, entropy=True)
            with contextlib.suppress(RuntimeError):
                fusedops.logsumexp(x, 0, out=x[0])
            with contextlib.suppress(IndexError):
                fusedops.cross_entropy(x, index + 9)
            with contextlib.suppress(IndexError):
                fusedops.linear_cross_entropy(x, x, index + 9)
        fusedops.logsumexp(long_row, 0)
        fusedops.merge_attention(many_parts, many_parts[..., 0])
        losses = (
            fusedops.cross_entropy(leaf, target),
            fusedops.linear_cross_entropy(leaf, leaf, target),
        )
        torch.autograd.grad(sum(losses) + fusedops.softmax(leaf, 0).sum(), leaf)

    def in_use():
        gc.collect()
        sys._clear_type_cache()
        references = [
            sys.getrefcount(each) for each in (tensor, array, leaf, target, torch.float32)
        ]
        return references, sys.getallocatedblocks(), allocated_bytes()

    calls = 300
    for _ in range(calls):
        work()
    before = in_use()
    for _ in range(calls):
        work()
    after = in_use()
    assert after[0] == before[0]
    assert after[1] - before[1] < calls / 2 and after[2] - before[2] < calls * 32
    result = fusedops.logsumexp(tensor, 1)
    fresh = torch.ones(3)
    assert sys.getrefcount(result) == sys.getrefcount(fresh)
