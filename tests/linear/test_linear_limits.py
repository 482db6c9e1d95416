"""The operators on logits at their limits: workspace, dims and the range of numbers. And flops."""

import itertools
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from inputs import random
from linear_oracle import check_linear_loss, distance, head
from meters import counting_products
from oracle import DTYPES
from token_oracle import loss_of, stats_of, targets
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fusedops

KIB = 1 << 10


def peak_bytes(function, device):
    """The most that PyTorch's allocator held beyond what it did before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # oneDNN packs bf16 operands into buffers of its own, on the processors that it serves.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        function()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("call", ["mean", "skipping", "none", "picks"])
@pytest.mark.parametrize("trained", ["input", "bias", "all"])
def test_the_workspace_bounds_what_is_held(real_device, dtype, call, trained):
    # On CUDA, a chunk is tall enough for PyTorch to split a sum over its rows between blocks.
    tokens, hidden, classes = (200, 128, 2048) if real_device == "cpu" else (6000, 256, 8192)
    limit = tokens // 2 * classes * dtype.itemsize
    if call == "picks" and dtype.itemsize == 2:
        limit += limit // 2  # for as many chunks, with logits in fp32
    operands = head((tokens,), hidden, classes, dtype, real_device)
    for name, each in zip(("input", "weight", "bias"), operands, strict=True):
        each.requires_grad_(trained in (name, "all"))
    leaves = [each for each in operands if each.requires_grad]
    options = {"linear_bias": operands[2], "max_workspace_bytes": limit}
    index = targets((tokens, 2), classes, real_device)
    target = targets((tokens,), classes, real_device, ignored=0.1)

    def both_ways():
        if call == "picks":
            result = fusedops.linear_token_logprobs(*operands[:2], index, **options).logprobs
        else:
            result = fusedops.linear_cross_entropy(
                *operands[:2],
                target,
                reduction="none" if call == "none" else "mean",
                skip_ignored=call == "skipping",
                **options,
            )
        torch.autograd.grad(result.sum() * 3, leaves)

    gradients = sum(each.numel() for each in leaves)
    allowed = limit + gradients * dtype.itemsize + 64 * tokens + 16 * classes
    if dtype == torch.float16:
        allowed += 4 * (
            gradients if call in ("mean", "skipping") else operands[1].numel() * (trained == "all")
        )
    assert limit // 2 < peak_bytes(both_ways, real_device) <= allowed


def test_fp16_gradients_are_handed_over_without_a_third_copy(real_device):
    input, weight, _ = head((4,), 256, 1024, torch.float16, real_device)
    loss = fusedops.linear_cross_entropy(input.detach(), weight, targets((4,), 1024, real_device))
    assert peak_bytes(loss.backward, real_device) <= weight.nbytes + 4 * KIB


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_and_products_in_pieces(real_device, dtype):
    """More rows than are summed at once, and more of each dim than is widened at once."""
    operands, target = (
        head((1100,), 70, 150, dtype, real_device),
        targets((1100,), 150, real_device),
    )
    for limit in (None, 200 * KIB):
        check_linear_loss(*operands, target, reduction="sum", max_workspace_bytes=limit)


@pytest.mark.parametrize("transposed", [False, True])
def test_64_dims(real_device, transposed):
    tokens = (2, *[1] * 61, 3)
    input, weight, _ = head((2, 3), 8, 30, device=real_device)
    index, scale = targets((2, 3, 2), 30, real_device), random((2, 3), device=real_device)
    target = index[..., 0].masked_fill(index[..., 0] % 3 == 0, -100)
    class_weight, leaves = torch.rand(30, device=real_device), (input, weight, scale)

    def deep(values):
        values = values.transpose(0, 1).contiguous().transpose(0, 1) if transposed else values
        return values.view(*tokens, *values.shape[2:])

    logits, exact = deep(input @ weight.T), input.double() @ weight.double().T
    pairs = []
    for reduction, skips in itertools.product(("mean", "none"), (False, True)):
        options = {"target": deep(target), "weight": class_weight, "reduction": reduction}
        wanted = loss_of(exact, target, class_weight.double(), reduction=reduction)
        of_head = fusedops.linear_cross_entropy(deep(input), weight, skip_ignored=skips, **options)
        pairs += [
            (of_head, wanted),
            (fusedops.cross_entropy(logits.movedim(-1, 1), **options), wanted),
        ]
    for picks in (index, index[..., 0]):
        options = {"index": deep(picks), "scale": deep(scale), "entropy": True}
        wanted = stats_of(exact, picks, scale.double(), entropy=True)
        pairs += zip(fusedops.token_logprobs(logits, **options), wanted, strict=True)
        pairs += zip(
            fusedops.linear_token_logprobs(deep(input), weight, **options), wanted, strict=True
        )
    for got, wanted in pairs:
        assert got.shape == (deep(wanted).shape if wanted.ndim else ())
        upstream = torch.randn_like(wanted)
        ours, theirs = (
            [
                each,
                *torch.autograd.grad(each, leaves, upstream.to(each), True, materialize_grads=True),
            ]
            for each in (got.reshape(wanted.shape), wanted)
        )
        assert all(distance(a, b) <= 2e-6 * b.norm() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("needs", list(itertools.product((False, True), repeat=2)), ids=str)
def test_flops_are_those_that_run(needs, skip_ignored, reduction):
    input, weight, bias = head((2, 3), 8, 30)
    target = torch.tensor([[3, -100, 7], [0, 29, -100]])
    operands = input.requires_grad_(needs[0]), weight.requires_grad_(needs[1]), target
    options = {"linear_bias": bias, "reduction": reduction, "skip_ignored": skip_ignored}
    with FlopCounterMode(display=False) as counter, counting_products() as products:
        loss = fusedops.linear_cross_entropy(*operands, **options).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert len(products) >= 2
    assert counter.get_total_flops() == len(products) * 2 * (4 if skip_ignored else 6) * 8 * 30


@pytest.mark.parametrize("before", ["pass", "call()"])
def test_flops_are_counted_whichever_comes_first(before):
    program = f"""
import fusedops, torch
call = lambda: fusedops.linear_token_logprobs(torch.ones(2, 3), torch.ones(5, 3), torch.arange(2))
{before}
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    call()
assert counter.get_total_flops() == 60
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


def routes(logits, target):
    """Each takes the options, and gives the mean loss."""
    eye, soft = torch.eye(3).to(logits), torch.eye(3).to(logits)[target]

    def in_forward_mode(**options):
        loss = partial(fusedops.cross_entropy, target=target, **options)
        return torch.func.jvp(loss, (logits,), (logits,))[0]

    return [
        partial(fusedops.cross_entropy, logits, target),
        partial(fusedops.cross_entropy, logits, soft),
        partial(fusedops.linear_cross_entropy, logits, eye, target),
        partial(fusedops.linear_cross_entropy, logits, eye, soft),
        in_forward_mode,
    ]


OUT_OF_RANGE = [("softcap", 1e39), ("softcap", 1e-46), ("scale", -1e39)]
OUT_OF_RANGE += [("z_loss", 1e39)]


@pytest.mark.parametrize(("name", "value"), OUT_OF_RANGE)
def test_numbers_that_the_arithmetic_cannot_hold(real_device, name, value):
    logits, target = random((2, 3), device=real_device), targets((2,), 3, real_device)
    options = {name: value}
    for route in [*routes(logits, target), *routes(logits.to("meta"), target.to("meta"))[:4]]:
        with pytest.raises(ValueError, match=f"^{name} is [^\n]*: expected [^\n]*$"):
            route(**options)
    with FakeTensorMode(), pytest.raises(ValueError, match=name):
        fusedops.cross_entropy(torch.ones(2, 3), torch.arange(2), **options)
    wanted = pytest.approx(loss_of(logits.double(), target, **options).item(), rel=1e-12)
    for route in routes(logits.double(), target):
        assert route(**options).item() == wanted
    assert fusedops.cross_entropy(logits, target, dtype=torch.float64, **options).item() == wanted


@pytest.mark.parametrize(
    "options", [{"softcap": 1e35}, {"softcap": 1e-35}, {"scale": 1e-46}], ids=str
)
def test_extreme_numbers_that_it_can_hold(real_device, options):
    logits, target = random((2, 3), device=real_device), targets((2,), 3, real_device)
    wanted = pytest.approx(loss_of(logits.double(), target, **options).item(), rel=1e-5)
    for route in routes(logits, target):
        assert route(**options).item() == wanted


def test_a_softcap_with_no_inverse():
    for route in routes(torch.zeros(2, 3).double(), torch.arange(2)):
        with pytest.raises(ValueError, match="softcap is"):
            route(softcap=1e-310)
        assert route(softcap=1e-307).item() == pytest.approx(math.log(3), rel=1e-15)


def test_a_probability_of_zero_adds_nothing(real_device):
    logits = torch.tensor([[0, 0, -math.inf]], device=real_device, requires_grad=True)
    target = torch.tensor([[0.25, 0.75, 0]], device=real_device, requires_grad=True)
    loss = fusedops.cross_entropy(logits, target)
    of_logits, of_target = torch.autograd.grad(loss, (logits, target))
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)
    assert of_logits[0].tolist() == pytest.approx([0.25, -0.25, 0], rel=1e-6)
    assert of_target[0].tolist() == pytest.approx([math.log(2), math.log(2), 0], rel=1e-6)


def test_a_composed_loss_keeps_a_confident_prediction():
    logits, target = torch.tensor([[40.0, 0, 0]]), torch.tensor([0])
    for route in routes(logits, target):
        assert route().item() == pytest.approx(2 * math.exp(-40), rel=1e-5, abs=0)
