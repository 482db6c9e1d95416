"""Inputs that other libraries get wrong, each with its right value."""

import math

import pytest
import torch
from inputs import random
from oracle import DTYPES, OPERATORS, assert_within, check

import fusedops

INF, NAN = math.inf, math.nan


def tensor(values, device, dtype=torch.float32):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def assert_is(actual, values):
    expected = torch.as_tensor(values, dtype=torch.float64)
    assert_within(actual, expected, 3e-7 * expected.abs())


def test_empty_slice_in_backward(device):
    x = tensor([[0, 0], [-INF, -INF]], device)
    result = fusedops.logsumexp(x, 1)
    result.backward(torch.tensor([1, NAN], device=device))
    assert_is(result, [math.log(2), -INF])
    assert_is(x.grad, [[0.5, 0.5], [0, 0]])


@pytest.mark.parametrize("count", [2, 1000])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e8, torch.float32),
        (-1e10, torch.float32),
        (3.4e38, torch.float32),
        (torch.finfo(torch.float32).min, torch.float32),
        (300, torch.bfloat16),
        (-65504, torch.float16),
        (1e300, torch.float64),
    ],
)
def test_large_equal_values_keep_their_normaliser(device, value, dtype, count):
    x = tensor([value] * count, device, dtype)
    fusedops.logsumexp(x, 0).backward()
    assert_is(x.grad, [1 / count] * count)
    assert_is(fusedops.log_softmax(x, 0), [-math.log(count)] * count)
    assert_is(fusedops.softmax(x, 0), [1 / count] * count)


def test_sum_is_not_held_in_16_bits(device):
    x = torch.zeros(65_536, dtype=torch.float16, device=device)
    assert_is(fusedops.logsumexp(x, 0), math.log(65_536))
    assert_is(fusedops.log_softmax(x, 0)[-1], -math.log(65_536))


@pytest.mark.parametrize("hidden", [100, INF, NAN])
def test_masked_entry_has_no_effect(device, hidden):
    mask = torch.tensor([True, True, False], device=device)
    x, scale, bias = (tensor([value, value, hidden], device) for value in (1, 1, 0))
    result = fusedops.logsumexp(x, 0, scale=scale, bias=bias, mask=mask)
    assert_is(result, 1 + math.log(2))
    for gradient in torch.autograd.grad(result, [x, scale, bias]):
        assert_is(gradient, [0.5, 0.5, 0])

    upstream = torch.tensor([1, 0, hidden], device=device)
    for operator, values, slope in [
        (fusedops.softmax, [0.5, 0.5, 0], 0.25),
        (fusedops.log_softmax, [-math.log(2), -math.log(2), -INF], 0.5),
    ]:
        result = operator(x, 0, scale=scale, bias=bias, mask=mask)
        assert_is(result, values)
        for gradient in torch.autograd.grad(result, [x, scale, bias], upstream):
            assert_is(gradient, [slope, -slope, 0])


@pytest.mark.parametrize(("name", "value"), list(zip(OPERATORS, [-INF, 0, -INF], strict=True)))
def test_slice_that_the_mask_empties(device, name, value):
    x = random((2, 300), device=device)
    result = getattr(fusedops, name)(x, 1, mask=torch.tensor([[True], [False]], device=device))
    result.backward(torch.randn_like(result))
    assert (result[1] == value).all() and result[0].isfinite().all()
    assert (x.grad[1] == 0).all() and x.grad[0].isfinite().all()


def test_infinite_logit_leaves_the_temperature_a_gradient(device):
    x, scale = tensor([0, 1, -INF], device), tensor(1, device)
    fusedops.logsumexp(x, 0, scale=scale).backward()
    assert_is(scale.grad, math.e / (1 + math.e))


def test_leading_tiles_all_minus_infinity(device):
    x = torch.full((100_000,), -INF, device=device)
    x[50_000] = 10
    x.requires_grad_()
    assert fusedops.logsumexp(x, 0).item() == 10
    loss = -fusedops.log_softmax(x, 0)[50_000]
    loss.backward()
    assert loss.item() == 0 and (x.grad == 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_special_values_are_pytorchs(device, name, dtype):
    rows = [[1, NAN], [INF, 1], [INF, INF], [INF, -INF], [-INF, -INF], [-INF, 1], [NAN, INF]]
    x = torch.tensor(rows, dtype=dtype, device=device)
    expected = getattr(torch, name)(x.cpu().double(), 1)
    assert_within(getattr(fusedops, name)(x, 1), expected, 0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1, 1)])
@pytest.mark.parametrize("name", OPERATORS)
def test_empty_and_0d(device, name, shape):
    x = random(shape, device=device)
    assert_within(check(name, x, -1), getattr(torch, name)(x.detach().cpu().double(), -1), 0)


@pytest.mark.parametrize("name", OPERATORS)
def test_out_is_a_view(device, name):
    x = random((6, 40), device=device, grad=False)
    expected = getattr(fusedops, name)(x, 1)
    buffer = torch.full((*expected.shape, 2), 7.0, device=device)
    view = buffer[..., 0]
    assert check(name, x, 1, out=view) is view
    assert (buffer[..., 1] == 7).all()


@pytest.mark.parametrize("name", OPERATORS)
def test_upstream_of_stride_0(device, name):
    x = random((5, 200), device=device)
    check(name, x, 1, upstream_like=lambda y: y.new_full((), 1.5).expand(y.shape))


@pytest.mark.parametrize("name", OPERATORS)
def test_input_that_its_producer_saved(device, name):
    x = random((4, 9), torch.float64, device)
    upstream = torch.randn_like(getattr(torch, name)(x, 1))
    ours, theirs = (
        torch.autograd.grad(getattr(module, name)(x.tanh(), 1), x, upstream)[0]
        for module in (fusedops, torch)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=0)


@pytest.mark.parametrize("name", OPERATORS)
def test_second_backward(device, name):
    x = random((4, 300), device=device)
    result = getattr(fusedops, name)(x, 1)
    upstream = torch.randn_like(result)
    (first,) = torch.autograd.grad(result, x, 2 * upstream, retain_graph=True)
    kept = first.clone()
    (second,) = torch.autograd.grad(result, x, 4 * upstream)
    assert torch.equal(first, kept) and torch.equal(second, 2 * first)


@pytest.mark.parametrize("wanted", range(1, 8))
@pytest.mark.parametrize("name", OPERATORS)
def test_frozen_inputs(device, name, wanted):
    shapes = [(5, 12), (5, 1), (12,)]
    x, scale, bias = (
        random(s, device=device, grad=bool(wanted >> i & 1)) for i, s in enumerate(shapes)
    )
    check(name, x, 1, scale=scale, bias=bias)
    with torch.no_grad():
        assert not getattr(fusedops, name)(x, 1, scale=scale, bias=bias).requires_grad


@pytest.mark.parametrize("name", OPERATORS)
def test_offsets_past_32_bits(device, name, far_apart):
    x = far_apart(device, 1001)
    for dim in (0, 1):
        check(name, x, dim)
        check(name, x, dim, scale=0.5)
