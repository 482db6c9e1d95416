"""What only a real GPU shows: streams, graphs, memory and large inputs."""

import pytest
import torch
from inputs import random
from meters import peak_bytes
from oracle import OPERATORS, check
from torch.profiler import ProfilerActivity, profile

import fusedops
from fusedops import _plans

pytestmark = pytest.mark.gpu
every_name = pytest.mark.parametrize("name", OPERATORS)
# One of each strategy and join.
SHAPES = [((4, 320), 0), ((50_000, 5), 1), ((8, 128_256), 1), ((2, 4_000_001), 1), ((9000, 600), 0)]


@every_name
@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_graph_capture(name, shape, dim):
    x = random(shape, device="cuda")
    function = getattr(fusedops, name)

    def step():
        result = function(x, dim)
        return result.detach(), torch.autograd.grad(result, x, result.detach())[0]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@every_name
def test_side_stream_and_no_wait(name):
    function = getattr(fusedops, name)
    x, fresh = torch.zeros(64, 500, device="cuda"), torch.randn(64, 500, device="cuda")
    expected = function(fresh, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        function(x, 1)
        torch.cuda._sleep(1_000_000_000)
        result = function(x.copy_(fresh), 1)
        assert not side.query()
    side.synchronize()
    assert torch.equal(result, expected)


def test_each_launch_waits_for_the_one_before():
    """A launch may start early on Hopper. It must still see all of its predecessor's writes."""
    x = torch.randn(2048, 2048, device="cuda")

    def chain():
        y = x
        for step in range(40):
            y = fusedops.log_softmax(y, step % 2, scale=None if step % 3 else 1.5)
        return fusedops.logsumexp(y, 0)

    with _plans.forced(no_early_launch=True):
        expected = chain()
    assert all(torch.equal(chain(), expected) for _ in range(5))


@pytest.mark.parametrize(
    ("shape", "launches"),
    [((4, 10, 32), 1), ((3, 1001, 77), 1), ((500, 9, 9), 1), ((300_000, 2, 16), 2)],
)
def test_across_ranks_is_one_kernel_unless_a_grid_shares_a_slice(shape, launches):
    x = torch.randn(shape, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        fusedops.logsumexp(x, 0)
        torch.cuda.synchronize()
    kernels = [each.name for each in profiler.events() if each.device_type.name == "CUDA"]
    assert len(kernels) == launches and all("fo::" in each for each in kernels), kernels


@every_name
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        *[(shape, dim, torch.float32) for shape, dim in SHAPES],
        ((40, 262_144), 1, torch.float32),
        ((150, 50_257), 1, torch.bfloat16),
        ((8, 300_001), 0, torch.bfloat16),
        ((1025, 25_600), 0, torch.bfloat16),
        ((4, 21, 40_000), 1, torch.float16),
        ((1_000_001, 4), 0, torch.float32),
        ((3, 700_001), 1, torch.float64),
    ],
)
def test_large(name, shape, dim, dtype):
    check(name, random(shape, dtype, "cuda"), dim)


def test_more_than_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.empty(85_632, 50_259, dtype=torch.bfloat16, device="cuda").normal_().requires_grad_()
    last = x.detach()[-1:].clone().requires_grad_()
    for name in OPERATORS:
        result = getattr(fusedops, name)(x, 1)
        alone = check(name, last, 1)
        torch.testing.assert_close(result[-1:], alone, rtol=2**-7, atol=0)
        del result
    (gradient,) = torch.autograd.grad(fusedops.logsumexp(x, 1).sum(), x)
    torch.testing.assert_close(gradient[-1:], fusedops.softmax(last, 1), rtol=2**-7, atol=0)
    del gradient
    x = x.detach()
    rows = fusedops.logsumexp(x, 1, dtype=torch.float32)
    for partial in (fusedops.logsumexp(x, dim, dtype=torch.float32) for dim in (0, (0, 1))):
        total = partial.double().flatten().logsumexp(0)
        torch.testing.assert_close(total, rows.double().logsumexp(0), rtol=3e-7, atol=0)


def test_no_temporary_and_no_copy():
    x, bias = random((512, 256, 1), device="cuda"), random((256, 256), device="cuda")
    broadcast_bytes, spare = 4 * 512 * 256 * 256, 4 << 20
    assert peak_bytes(lambda: fusedops.logsumexp(x, 1, bias=bias)) < spare
    assert (
        peak_bytes(lambda: fusedops.logsumexp(x, 1, bias=bias).sum().backward())
        < broadcast_bytes * 1.25
    )
    logits = torch.randn(8, 513, 4001, device="cuda", dtype=torch.bfloat16)[:, :-1]
    assert peak_bytes(lambda: fusedops.logsumexp(logits.transpose(0, 2), 0)) < spare
    assert (
        peak_bytes(lambda: fusedops.softmax(logits, 2, torch.float32)) < 4 * logits.numel() + spare
    )


def test_devices():
    x = random((3, 5), device="cuda")
    with pytest.raises(RuntimeError, match="bias is on cpu: expected cuda:0"):
        fusedops.softmax(x, 1, bias=torch.ones(5))
    for grad in (False, True):
        check("logsumexp", x, 1, scale=torch.tensor(0.5, requires_grad=grad))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_current():
    check("softmax", random((3, 5000), device="cuda:1"), 1)
    assert torch.cuda.current_device() == 0
