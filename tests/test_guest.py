"""Threads, repeatability and leaks."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from arrays import random
from oracle import OPERATORS

import fusedops


@pytest.mark.parametrize("name", OPERATORS)
def test_threads_get_the_same_bits(real_device, name):
    inputs = [
        random(s, device=real_device, grad=False) for s in [(4, 320), (2, 300_001), (3000, 70)]
    ]

    def run(_):
        return [getattr(fusedops, name)(x, dim) for x in inputs for dim in (0, 1)]

    expected = run(None)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run, range(8)):
            assert all(map(torch.equal, results, expected))


def test_calls_and_failures_leak_no_references():
    tensor, array = torch.ones(3, 4), np.ones((3, 4))

    def work():
        for x in (tensor, array):
            fusedops.logsumexp(x, 1)
            fusedops.softmax(x, 1, bias=x)
            with pytest.raises(RuntimeError):
                fusedops.logsumexp(x, 0, out=x[0])

    def counts():
        gc.collect()
        return [sys.getrefcount(each) for each in (tensor, array, torch.float32)]

    work()
    before = counts()
    for _ in range(200):
        work()
    assert counts() == before
    result = fusedops.logsumexp(tensor, 1)
    fresh = torch.ones(3)
    assert sys.getrefcount(result) == sys.getrefcount(fresh)
