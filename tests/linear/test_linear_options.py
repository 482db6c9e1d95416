"""ignore_index, details, token_weight and a learned scale, on the routes that store logits."""

import contextlib
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from inputs import random
from linear_oracle import head, room_for
from option_oracle import DETAILS, LOSS_DETAILS, check_options
from token_cases import LOSS_OPTIONS, loss_options
from token_oracle import targets

import fusedops
from fusedops import _C

# A hidden size that the fused head leaves to these routes.
TOKENS, HIDDEN, CLASSES = (3, 7), 12, 203


def operands(dtype, device, picks=()):
    """With NaN in the hidden states of ignored tokens."""
    input, weight, bias = head(TOKENS, HIDDEN, CLASSES, dtype, device)
    index = targets((*TOKENS, *picks), CLASSES, device, 0.2)
    is_ignored = index.view(*TOKENS, -1)[..., :1] == -100
    input = input.detach().masked_fill(is_ignored, math.nan).requires_grad_()
    return (input, weight, index), {
        "linear_bias": bias,
        "max_workspace_bytes": room_for(16, weight),
    }


@pytest.fixture
def products():
    """The shape of each product's left operand."""
    shapes = []
    _C.watch_products(shapes.append)
    yield shapes
    _C.watch_products(None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("picks", [(), (3,), (40,)])
def test_ignored_tokens_and_details_of_logprobs(device, dtype, picks):
    args, options = operands(dtype, device, picks)
    options |= {"ignore_index": -100, "details": DETAILS, "entropy": True, "scale": 0.8}
    check_options("linear_token_logprobs", *args, **options)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("loss", LOSS_OPTIONS)
def test_weights_details_and_scale_of_a_loss(device, loss, skip_ignored):
    args, options = operands(torch.float32, device)
    options |= loss_options(loss, CLASSES, device) | {"skip_ignored": skip_ignored}
    token_weight = random(TOKENS[::-1], torch.float32, device).T + 1
    scale = torch.tensor(loss.get("scale", 2.0), device=device, requires_grad=True)
    for more in [{"token_weight": token_weight}, {"details": LOSS_DETAILS}, {"scale": scale}]:
        check_options("linear_cross_entropy", *args, **options | more)


@pytest.mark.parametrize("name", ["scale", "token_weight"])
def test_training_nothing_else(device, products, name):
    (input, weight, target), _ = operands(torch.float32, device)
    value = (torch.rand(() if name == "scale" else TOKENS) + 1).to(device).requires_grad_()
    check_options(
        "linear_cross_entropy",
        input.detach(),
        weight[:200].detach(),
        target.clamp(max=199),
        **{name: value},
    )
    assert len(products) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_weighted_loss_with_a_learned_scale_takes_three_products(
    device, products, dtype, reduction
):
    input, weight, _ = head((9,), HIDDEN, 64, dtype, device)
    # Beyond fp16's range, if its gain knew nothing of them.
    options = {
        "token_weight": (30 * torch.rand(9) - 5).to(device).requires_grad_(),
        "reduction": reduction,
    }
    options["scale"] = torch.tensor([4.0], device=device, requires_grad=True)
    options |= {"dtype": torch.float32, "gradient_tolerance": 4e-3 if dtype.itemsize == 2 else None}
    check_options("linear_cross_entropy", input, weight, targets((9,), 64, device), **options)
    assert len(products) == 3


def test_every_token_ignored(device):
    (input, weight, target), _ = operands(torch.float32, device)
    token_weight, scale = random(TOKENS, torch.float32, device), random((), torch.float32, device)
    loss, details = fusedops.linear_cross_entropy(
        input,
        weight,
        target * 0 - 100,
        token_weight=token_weight,
        scale=scale,
        details=LOSS_DETAILS,
    )
    gradients = torch.autograd.grad(loss, [input, weight, token_weight, scale])
    assert loss.isnan() and not any(each.any() for each in [*gradients, *details.values()])


def test_logits_that_bf16_would_round_together(device):
    input = torch.tensor([[16, 1 / 16]], dtype=torch.bfloat16, device=device)
    weight, target = (
        input.new_tensor([[1, 1], [1, 0]]),
        torch.zeros(1, dtype=torch.int64, device=device),
    )
    call = partial(fusedops.linear_cross_entropy, input, weight, target)
    wanted = math.log1p(math.exp(-1 / 16))
    for route in (contextlib.nullcontext, torch.autograd.forward_ad.dual_level):
        with route():
            assert call(dtype=torch.float32).item() == pytest.approx(wanted, rel=1e-6)
            assert call(out=torch.empty((), device=device)).item() == pytest.approx(
                wanted, rel=1e-6
            )
            assert call(options=object()) == input.new_tensor(wanted)
            logprob = fusedops.linear_token_logprobs(input, weight, target).logprobs
            assert logprob.item() == pytest.approx(-wanted, rel=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_unrounded_logits_of_other_arrays(xp, dtype):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    input, weight = [
        xp.asarray(np.array(each, dtype)) for each in ([[16, 2**-7]], [[1, 1], [1, 0]])
    ]
    target, wanted = xp.zeros(1, "int64"), math.log1p(math.exp(-(2**-7)))
    loss = fusedops.linear_cross_entropy(input, weight, target, dtype="float32")
    logprob = fusedops.linear_token_logprobs(input, weight, target).logprobs
    assert [loss.item(), -logprob.item()] == pytest.approx([wanted] * 2, rel=1e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [5, 203, 1024])
def test_unrounded_logits_both_ways(device, dtype, classes):
    """With logits of about 30, which 16 bits would leave off by up to an eighth."""
    input, weight, bias = head((19,), HIDDEN, classes, dtype, device)
    bias.detach().add_(30)
    options = {"linear_bias": bias, "max_workspace_bytes": room_for(24, weight)}
    options["gradient_tolerance"] = 4 * torch.finfo(dtype).eps
    target, index = targets((19,), classes, device, 0.2), targets((19, 2), classes, device)
    check_options("linear_token_logprobs", input, weight, index, entropy=True, **options)
    for loss in [{}, {"details": LOSS_DETAILS, "softcap": 50.0}, {"reduction": "none"}]:
        check_options(
            "linear_cross_entropy", input, weight, target, dtype=torch.float32, **options, **loss
        )


@pytest.mark.parametrize("hidden", [HIDDEN, 64])
def test_only_routes_that_store_logits_wait_to_skip(kernel_device, hidden):
    input, weight, _ = head((9,), hidden, 64, torch.bfloat16, kernel_device)
    is_fused = hidden == 64 and (
        kernel_device == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    )
    wait = mock.Mock(wraps=torch.nonzero)
    with mock.patch.object(torch.Tensor, "nonzero", lambda flags: wait(flags)):
        fusedops.linear_cross_entropy(
            input, weight, targets((9,), 64, kernel_device, 0.5), skip_ignored=True
        )
    assert wait.called != is_fused
