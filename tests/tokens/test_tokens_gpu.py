"""What only a real GPU shows of the operators on logits and on a linear head."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from inputs import random
from linear_oracle import check_linear_loss, check_linear_stats, distance, head
from meters import peak_bytes
from token_oracle import check_loss, check_stats, confident, targets

import fusedops

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def steps(classes=3001):
    """Each operator as a function of one leaf."""
    input, weight, bias = head((64,), 32, classes, torch.bfloat16, "cuda")
    target, class_weight = targets((64,), classes, "cuda"), torch.rand(classes, device="cuda")
    logits = random((64, classes), device="cuda")
    linear = partial(
        fusedops.linear_cross_entropy, input, target=target, max_workspace_bytes=MIB // 8
    )
    return {
        "loss": (logits, partial(fusedops.cross_entropy, target=target, weight=class_weight)),
        "stats": (logits, lambda x: sum(fusedops.token_logprobs(x, target, entropy=True))),
        "linear": (weight, partial(linear, linear_bias=bias, weight=class_weight)),
        "linear stats": (
            weight,
            lambda w: fusedops.linear_token_logprobs(input, w, target).logprobs,
        ),
    }


every_step = pytest.mark.parametrize("name", ["loss", "stats", "linear", "linear stats"])


def both_passes(leaf, function):
    result = function(leaf)
    return result.detach(), torch.autograd.grad(result, leaf, result.detach())[0]


@every_step
def test_graph_capture(name):
    leaf, function = steps()[name]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both_passes(leaf, function)
    leaf.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, both_passes(leaf, function)))


@every_step
def test_side_stream_and_no_wait(name):
    leaf, function = steps()[name]
    fresh = torch.randn_like(leaf)
    expected = both_passes(fresh.clone().requires_grad_(), function)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        both_passes(leaf, function)
        torch.cuda._sleep(4_000_000_000)
        leaf.detach().copy_(fresh)
        results = both_passes(leaf, function)
        assert not side.query()
    side.synchronize()
    assert all(map(torch.equal, results, expected))


def run(program, **environment):
    environment = {**os.environ, **environment}
    return subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)


FIRST_CALL = """
import torch, fusedops
x, w = torch.randn(8, 16, device="cuda"), torch.randn(50, 16, device="cuda")
target = torch.arange(8, device="cuda")
"""


def test_the_first_product_may_be_captured():
    program = """
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = fusedops.linear_cross_entropy(x, w, target, skip_ignored=True)
graph.replay()
print(torch.allclose(loss, torch.nn.functional.cross_entropy(x @ w.T, target), rtol=1e-5))
print(len({line.split()[-1] for line in open("/proc/self/maps") if "libcublasLt" in line}))
"""
    assert run(FIRST_CALL + program).split() == ["True", "1"]


def test_a_missing_cublas_spares_the_other_operators():
    program = """
try:
    fusedops.linear_cross_entropy(x, w, target)
except RuntimeError as error:
    print(error)
print(fusedops.cross_entropy(x, target).isfinite().item())
"""
    printed = run(FIRST_CALL + program, FUSEDOPS_CUBLASLT="/nowhere/libcublasLt.so")
    assert "need cuBLAS" in printed and printed.endswith("True\n")


def test_fp32_follows_the_tf32_setting(monkeypatch):
    input, weight, _ = head((256,), 512, 1024, device="cuda")
    index = targets((256,), 1024, "cuda")
    exact = fusedops.linear_token_logprobs(input.double(), weight.double(), index).logprobs

    def error():
        logprobs = fusedops.linear_token_logprobs(input, weight, index).logprobs
        return distance(logprobs, exact) / exact.norm()

    assert error() < 1e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < error() < 1e-3


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((40, 128_256), torch.bfloat16),
        ((140, 50_257), torch.float16),
        ((3, 2_000_003), torch.float32),
        ((1_000_001, 10), torch.float32),
        ((40_000, 300), torch.bfloat16),
    ],
)
@pytest.mark.parametrize("margin", [None, 15])
def test_large(shape, dtype, margin):
    logits, target = random(shape, dtype, "cuda"), targets(shape[:1], shape[1], "cuda")
    logits = logits if margin is None else confident(logits, target, margin)
    check_loss(logits, target)
    check_stats(logits, target, entropy=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("hidden", "classes"), [(768, 50_257), (257, 256_000)])
def test_large_head(dtype, hidden, classes):
    operands = head((300,), hidden, classes, dtype, "cuda")
    target, limit = targets((300,), classes, "cuda"), classes * dtype.itemsize * 100
    check_linear_loss(
        *operands, target, max_workspace_bytes=limit, reduction="sum", dtype=torch.float32
    )
    check_linear_stats(*operands, target, max_workspace_bytes=limit, entropy=True)


def test_more_than_2_to_the_32_logits():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.empty(85_632, 50_259, dtype=torch.bfloat16, device="cuda").normal_().requires_grad_()
    target = targets(x.shape[:1], x.shape[1], "cuda")
    last = x.detach()[-1:].clone().requires_grad_()
    results = []
    for logits in (x, last):
        losses = fusedops.cross_entropy(logits, target[-len(logits) :], reduction="none")
        results.append([losses[-1], torch.autograd.grad(losses.sum(), logits)[0][-1].clone()])
    torch.testing.assert_close(*results, rtol=2**-7, atol=0)


def test_logits_are_not_copied():
    logits = random((8, 257, 8001), torch.bfloat16, "cuda", grad=False)[:, :-1].requires_grad_()
    index = targets((8, 256), 8001, "cuda")
    for function in (
        lambda x: fusedops.token_logprobs(x, index, entropy=True).entropy,
        lambda x: fusedops.cross_entropy(x.transpose(1, 2), index),
    ):
        assert peak_bytes(partial(function, logits)) < MIB
        assert peak_bytes(partial(both_passes, logits, function)) < 2 * logits.numel() + 3 * MIB


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_workspace_is_kept_to(reduction, skip_ignored):
    input, weight, _ = head((8, 2049), 256, 8001, torch.bfloat16, "cuda")
    input, target = input.detach()[:, :-1].requires_grad_(), targets((8, 2048), 8001, "cuda", 0.1)
    loss = partial(
        fusedops.linear_cross_entropy,
        input,
        weight,
        target,
        reduction=reduction,
        skip_ignored=skip_ignored,
        max_workspace_bytes=16 * MIB,
    )
    allowed = 16 * MIB + 100 * target.numel() + 2 * MIB
    with torch.no_grad():
        assert peak_bytes(loss) < allowed
    allowed += 2 * input.numel() + (2 + 4) * weight.numel()
    assert peak_bytes(lambda: torch.autograd.grad(loss().sum(), (input, weight))) < allowed


def test_the_call_after_running_out_of_memory_works():
    input, weight, bias = head((8,), 8, 1_000_000, device="cuda")
    target = targets((8,), 1_000_000, "cuda")
    with pytest.raises(torch.OutOfMemoryError):
        many = input[:1].expand(1_000_000, 8), weight, target[:1].expand(1_000_000)
        fusedops.linear_cross_entropy(*many, max_workspace_bytes=1 << 50)
    check_linear_loss(input, weight, bias, target)


def test_operands_on_another_device():
    input, weight, _ = head((3,), 8, 5, device="cuda")
    target = targets((3,), 5, "cuda")
    with pytest.raises(RuntimeError, match="target is on cpu: expected cuda:0"):
        fusedops.cross_entropy(input, target.cpu())
    with pytest.raises(RuntimeError, match="linear_weight is on cpu: expected cuda:0"):
        fusedops.linear_cross_entropy(input, weight.cpu(), target)
