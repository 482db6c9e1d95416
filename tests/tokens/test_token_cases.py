"""Logits that break other libraries' losses, each with its right value."""

import math

import pytest
import torch
from inputs import random
from oracle import assert_within
from token_oracle import check_loss, check_stats, targets
from torch.nn import functional

import fusedops

INF, NAN = math.inf, math.nan


def loss_and_gradient(logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = fusedops.cross_entropy(logits, torch.as_tensor(target, device=logits.device), **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


@pytest.mark.parametrize("options", [{}, {"scale": 2.0}, {"softcap": 30.0}], ids=str)
def test_leading_tiles_of_minus_infinity(device, options):
    logits = torch.full((1, 100_000), -INF, device=device)
    logits[0, 50_000] = 10
    loss, gradient = loss_and_gradient(logits, [50_000], **options)
    assert loss == 0 and gradient.eq(0).all()
    logprobs, _, entropy = fusedops.token_logprobs(
        logits, torch.tensor([50_000], device=device), entropy=True, **options
    )
    assert logprobs == 0 and entropy == 0


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_minus_infinity_stays_under_any_scale(device, scale):
    logits = torch.tensor([[0.0, -INF, 0.0]], device=device)
    loss, gradient = loss_and_gradient(logits, [0], scale=scale)
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)
    assert gradient.tolist() == [[-scale / 2, 0, scale / 2]]


@pytest.mark.parametrize("offset", [1e8, -1e10, 3e38])
def test_large_logits_keep_their_normaliser(device, offset):
    logits = torch.full((1, 2), offset, device=device)
    loss, gradient = loss_and_gradient(logits, [1], label_smoothing=0.5)
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)
    assert gradient.tolist() == [[0.25, -0.25]]
    stats = fusedops.token_logprobs(
        logits, torch.tensor([1], device=device), entropy=True, scale=0.3
    )
    assert [stats.logprobs.item(), stats.entropy.item()] == pytest.approx(
        [-math.log(2), math.log(2)], rel=1e-6
    )


def test_a_mean_is_not_held_in_16_bits(real_device):
    logits = torch.zeros(8192, 4096, dtype=torch.float16, device=real_device)
    loss = fusedops.cross_entropy(logits, targets((8192,), 4096, real_device))
    assert loss == torch.tensor(math.log(4096), dtype=torch.float16)


def test_a_sum_over_classes_is_not_held_in_16_bits(device):
    logits = torch.zeros(1, 65_536, dtype=torch.float16, device=device)
    assert loss_and_gradient(logits, [3], label_smoothing=0.1)[0].item() == pytest.approx(
        11.09, rel=1e-3
    )


def test_confident_prediction(device):
    logits = torch.zeros(1, 32_000, dtype=torch.bfloat16, device=device)
    logits[0, 77] = 17.25
    loss, gradient = loss_and_gradient(logits, [77])
    assert [loss.item(), gradient[0, 77].item()] == pytest.approx([0.001031, -0.001031], rel=2**-8)


@pytest.mark.parametrize("classes", [3, 1001])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0}], ids=str
)
def test_an_ignored_row_may_hold_anything(device, classes, options):
    logits = random((4, classes), device=device)
    logits.detach()[1:] = torch.tensor([[-INF], [NAN], [INF]])
    check_loss(logits, torch.tensor([0, 2, 2, 2], device=device), ignore_index=2, **options)
    loss, gradient = loss_and_gradient(logits, [-100] * 4, **options)
    assert loss.isnan() and gradient.eq(0).all()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(
    "row",
    [[0, NAN, 1], [NAN, 0, 1], [0, INF, 1], [INF, 0, 1], [-INF] * 3, [-INF, 0, 1], [0, -INF, 1]],
    ids=str,
)
def test_special_values_are_pytorchs(device, row, smoothing):
    logits = torch.tensor([row], dtype=torch.float64, requires_grad=True)
    expected = functional.cross_entropy(logits, torch.tensor([0]), label_smoothing=smoothing)
    wanted = expected.detach(), torch.autograd.grad(expected, logits)[0]
    results = loss_and_gradient(logits.to(device, torch.float32), [0], label_smoothing=smoothing)
    for result, exactly in zip(results, wanted, strict=True):
        assert_within(result, exactly, 4e-7 * exactly.abs())
    stats = fusedops.token_logprobs(logits.to(device), torch.tensor([[0, 2]], device=device))
    assert_within(stats.logprobs, logits.detach().log_softmax(1)[:, ::2], 1e-15)
    assert_within(stats.lse, logits.detach().logsumexp(1), 1e-15)


def test_a_masked_token_of_minus_infinity_has_no_gradient(device):
    logits = torch.tensor([[0.0, 0.0], [-INF, -INF]], device=device, requires_grad=True)
    logprobs, lse, entropy = fusedops.token_logprobs(
        logits, torch.tensor([0, 0], device=device), entropy=True
    )
    (gradient,) = torch.autograd.grad(logprobs[0] + entropy[0] + lse.sum(), logits)
    assert lse[1] == -INF and gradient.tolist() == [[1, 0], [0, 0]]


def test_logits_that_their_producer_saved(device):
    source, target = random((4, 300), device=device), targets((4,), 300, device)
    gradients = [
        torch.autograd.grad(function(source.tanh(), target), source)[0]
        for function in (fusedops.cross_entropy, functional.cross_entropy)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=0)


@pytest.mark.parametrize("upstream", [[0, 1, 0.5, 2], 1.5], ids=["each", "stride 0"])
def test_each_token_has_its_own_upstream(device, upstream):
    logits, target = random((4, 300), device=device), targets((4,), 300, device)

    def upstream_like(_):
        return torch.tensor(upstream, device=device).expand(4)

    check_loss(logits, target, reduction="none", upstream_like=upstream_like)
    check_stats(logits, target, entropy=True, upstream_like=upstream_like)


def test_rows_more_than_2_to_the_32_apart(device, far_apart):
    logits, target = far_apart(device, 300).requires_grad_(), targets((2,), 300, device)
    check_loss(logits, target)
    check_stats(logits.T, targets((300,), 2, device))


def test_no_tokens_and_no_classes(device):
    none = torch.empty(0, dtype=torch.int64, device=device)
    assert loss_and_gradient(torch.empty(0, 5, device=device), none)[0].isnan()
    assert loss_and_gradient(torch.empty(0, 5, device=device), none, reduction="sum")[0] == 0
    assert loss_and_gradient(torch.empty(2, 0, device=device), [-100] * 2, reduction="sum")[0] == 0
    assert (
        fusedops.token_logprobs(torch.empty(2, 0, device=device), none.view(2, 0))
        .lse.eq(-INF)
        .all()
    )
