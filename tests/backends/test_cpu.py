"""The CPU back end's threads, and the layouts that its vectors and pieces cut differently."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from inputs import random
from merge_oracle import check_merge
from oracle import OPERATORS, check
from token_oracle import check_loss, check_stats, confident, targets

import fusedops


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "dim"), [((140_001,), 0), ((33_001, 5), 0), ((260, 530), 0)], ids=str
)
def test_slices_that_are_cut_into_pieces(cpu, name, dtype, shape, dim):
    check(name, random(shape, dtype), dim)


def test_segments_that_are_cut_into_pieces(cpu):
    check("logsumexp", random((700, 3, 200))[:, :, 1:], (0, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_log_and_tanh_over_their_range(cpu, dtype):
    eps, lowest = torch.finfo(dtype).eps, -87 if dtype == torch.float32 else -708
    x = torch.linspace(lowest, -37, 20_001, dtype=dtype)
    ours = fusedops.softmax(torch.stack([x, x * 0]), 0)[0]
    torch.testing.assert_close(ours.double(), x.double().exp(), rtol=2 * eps, atol=0)
    counts = torch.arange(2, 600)
    ours = fusedops.logsumexp(
        torch.zeros(1, dtype=dtype), 1, mask=torch.arange(600) < counts[:, None]
    )
    torch.testing.assert_close(ours.double(), counts.double().log(), rtol=2 * eps, atol=0)
    x = torch.logspace(-30, 2, 5001, dtype=dtype) * (-1) ** torch.arange(5001)
    ours = fusedops.token_logprobs(x[:, None], torch.zeros(5001, 0, dtype=torch.int64), softcap=1.0)
    torch.testing.assert_close(ours.lse.double(), x.double().tanh(), rtol=3 * eps, atol=0)


@pytest.mark.parametrize(
    "row",
    [
        [0, 30, 0],
        [0, 0, -torch.inf],
        [-torch.inf] * 3,
        [0, torch.inf, 1],
        [torch.inf, 0, 1],
        [0, torch.nan, 1],
    ],
    ids=str,
)
def test_a_lane_a_token_gives_what_a_token_alone_gives(cpu, row):
    logits = torch.tensor([row] * 20, dtype=torch.float32, requires_grad=True)
    target = torch.arange(20) % 4
    options = {"ignore_index": 3, "reduction": "none", "weight": torch.rand(3), "scale": 0.5}
    together = fusedops.cross_entropy(logits, target, **options)
    alone = torch.stack(
        [fusedops.cross_entropy(*each, **options) for each in zip(logits, target, strict=True)]
    )
    results = [
        [each, *torch.autograd.grad(each, logits, torch.arange(20.0))] for each in (together, alone)
    ]
    torch.testing.assert_close(*results, rtol=2e-6, atol=0, equal_nan=True)


def test_many_tokens_and_many_parts(cpu):
    target = targets((9000,), 5)
    logits = confident(random((9000, 5)), target)
    check_loss(logits, target)
    check_stats(logits, target, entropy=True)
    check_merge(random((40, 37, 70)), random((40, 37)))


def everything(x):
    x = x.detach().requires_grad_()
    target = torch.arange(len(x)) % x.shape[1]
    results = [
        getattr(fusedops, name)(y, dim)
        for name in OPERATORS
        for y, dim in [(x, 0), (x, 1), (x.flatten(), 0)]
    ]
    results += [
        fusedops.cross_entropy(x, target),
        fusedops.cross_entropy(x[None], x[None, 0].long() * 0),
    ]
    results += fusedops.merge_attention(x.view(4, -1, 25), x.view(4, -1, 25)[..., 0])
    return [*results, *[torch.autograd.grad(each, x, each.detach(), True)[0] for each in results]]


def test_any_number_of_threads_gives_the_same_bits(threads):
    x = random((1000, 701))
    threads(1)
    expected = everything(x)
    for count in (2, 3, 7):
        threads(count)
        assert all(map(torch.equal, everything(x), expected))


def test_it_follows_set_num_threads(threads):
    x = torch.zeros(1, 4096).expand(20_000, 4096)

    def share_of_this_thread(count):
        threads(count)
        start = time.thread_time()
        fusedops.logsumexp(x, 1)
        return time.thread_time() - start

    assert min(share_of_this_thread(4) for _ in range(3)) < 0.7 * share_of_this_thread(1)


def test_the_gil_is_released(threads):
    threads(1)
    x, ticks = torch.zeros(1, 4096).expand(100_000, 4096), 0
    worker = threading.Thread(target=fusedops.logsumexp, args=(x, 1))
    worker.start()
    while worker.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 5


POOL_AND_FORK = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
import numpy, fusedops
x = numpy.sin(numpy.arange(3e6, dtype="float32")).reshape(1000, 3000)
def work(_=None):
    return fusedops.softmax(x, 0).tobytes() + fusedops.logsumexp(x, (0, 1)).tobytes()
before = len(os.listdir("/proc/self/task"))
expected = work()
print(len(os.listdir("/proc/self/task")) - before)
with ThreadPoolExecutor(3) as pool:
    assert set(pool.map(work, range(9))) == {expected}
if (child := os.fork()) == 0:
    os._exit(0 if work() == expected and len(os.listdir("/proc/self/task")) == 3 else 1)
assert os.waitpid(child, 0)[1] == 0 and work() == expected
"""


@pytest.mark.parametrize(
    "first", ["", "import torch; torch.set_num_threads(3); torch.ones(10**7).exp()"]
)
def test_the_pool_serves_several_callers_and_survives_a_fork(first):
    environment = {**os.environ, "OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", first + POOL_AND_FORK]
    started = subprocess.check_output(command, env=environment, text=True, timeout=120)
    # With PyTorch's threads there, it starts none of its own.
    assert int(started) == (0 if first else 2)
