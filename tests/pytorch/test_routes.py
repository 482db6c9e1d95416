"""The composed forms keep the kernels' special values, and small terms beside a dominant one."""

import math

import pytest
import torch
from inputs import random
from oracle import OPERATORS, Reference
from torch.autograd import forward_ad

import fusedops

INF, NAN = math.inf, math.nan
ALL = (0, 1, 2)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-14, equal_nan=True)


def special_case(name, device):
    """Rows: an input of -inf, a bias of -inf, a masked NaN and -inf, and nothing left."""
    x, bias = (random((4, 4), torch.float64, device, grad=False) for _ in range(2))
    scale = torch.rand(4, 1, dtype=torch.float64, device=device) + 0.5
    mask = torch.ones(4, 4, dtype=torch.bool, device=device)
    x[0, 1] = bias[1, 2] = x[2, 0] = x[3, 0] = -INF
    x[2, 3] = NAN
    mask[2, 0] = mask[2, 3] = mask[3] = False

    def function(x, scale, bias):
        return getattr(fusedops, name)(x, 1, scale=scale, bias=bias, mask=mask)

    return function, (x, scale, bias), mask


def pulled_back(function, operands, upstream, **options):
    operands = [each.clone().requires_grad_() for each in operands]
    result = function(*operands)
    return result, *torch.autograd.grad(result, operands, upstream, **options)


def by_vjp(function, operands, upstream):
    result, pull_back = torch.func.vjp(function, *operands)
    return result, *pull_back(upstream)


def in_forward_mode(*call):
    with forward_ad.dual_level():
        return pulled_back(*call)


def by_jacfwd(function, operands, upstream):
    def weighted(*operands):
        return (torch.where(upstream == 0, 0, function(*operands)) * upstream).sum()

    return function(*operands), *torch.func.jacfwd(weighted, ALL)(*operands)


ROUTES = {
    "forward mode": in_forward_mode,
    "vjp": by_vjp,
    "jacfwd": by_jacfwd,
    "create_graph": lambda *call: pulled_back(*call, create_graph=True),
    "compiled vjp": torch.compile(by_vjp, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", OPERATORS)
def test_every_route_has_the_kernels_gradient(real_device, name, route):
    torch.compiler.reset()
    function, operands, mask = special_case(name, real_device)
    result = function(*operands)
    anywhere = torch.randn_like(result)
    for upstream in (anywhere, torch.where(result.isfinite(), anywhere, 0)):
        expected = pulled_back(function, operands, upstream)
        assert_same(ROUTES[route](function, operands, upstream), expected)
        reference = Reference(name, operands[0], 1, *operands[1:], mask)
        of_scores = reference.score_gradient(upstream.cpu(), torch.finfo(torch.float64), 0)[0]
        assert_same(expected[3].cpu(), of_scores)
    assert expected[2].isfinite().all()


@pytest.mark.parametrize("name", OPERATORS)
def test_undefined_slices_are_the_kernels_too(real_device, name):
    rows = [[-INF, -INF, -INF], [INF, 1000, -INF], [NAN, 1, -INF], [1, 2, 3]]
    x = torch.tensor(rows, dtype=torch.float64, device=real_device)
    operands = x, torch.ones_like(x[:, :1]), torch.zeros_like(x)

    def function(x, scale, bias):
        return getattr(fusedops, name)(x, 1, scale=scale, bias=bias)

    call = function, operands, torch.randn_like(function(*operands))
    assert_same(in_forward_mode(*call), pulled_back(*call))


@pytest.mark.parametrize("name", OPERATORS)
def test_second_derivatives_are_those_without_the_absent_entries(real_device, name):
    function, operands, mask = special_case(name, real_device)
    present = mask & operands[0].isfinite() & operands[2].isfinite()

    def plain(x, scale, bias):
        scores = torch.where(present, x, 0) * scale + torch.where(present, bias, -1e4)
        return getattr(torch, name)(scores, 1)

    counted = function(*operands).isfinite()
    counted[3] = False

    def loss_of(function):
        return lambda *operands: torch.where(counted, function(*operands), 0).sin().sum()

    ours, jacfwd = loss_of(function), torch.func.jacfwd
    expected = torch.func.hessian(loss_of(plain), ALL)(*operands)
    assert_same(torch.autograd.functional.hessian(ours, operands), expected)
    assert_same(torch.func.hessian(ours, ALL)(*operands), expected)
    assert_same(jacfwd(jacfwd(ours, ALL), ALL)(*operands), expected)
    assert_same(torch.func.jacrev(jacfwd(ours, ALL), ALL)(*operands), expected)


SOFTPLUS = {
    "logsumexp": lambda t: fusedops.logsumexp(torch.stack([t * 0, t]), 0),
    "log_softmax": lambda t: -fusedops.log_softmax(torch.stack([t * 0, t]), 0)[0],
    "log_softmax by its leader": lambda t: -fusedops.log_softmax(torch.stack([-t, t * 0]), 0)[0],
    "merge": lambda t: fusedops.merge_attention(t.new_ones(2, 1), torch.stack([t * 0, t]))[1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("at", [-40, -12, -0.5, 0, 3])
@pytest.mark.parametrize("form", SOFTPLUS)
def test_small_terms_and_their_derivatives(real_device, form, at, dtype):
    p, q = 1 / (1 + math.exp(-at)), 1 / (1 + math.exp(at))
    function, t = SOFTPLUS[form], torch.tensor(at, dtype=dtype, device=real_device)
    close = {"rel": 32 * torch.finfo(dtype).eps, "abs": 0 if at else torch.finfo(dtype).eps}
    value = torch.func.jvp(function, (t,), (torch.ones_like(t),))[0]
    assert value.item() == pytest.approx(math.log1p(math.exp(at)), **close)
    for expected in (p, p * q, p * q * (q - p)):
        function = torch.func.jacfwd(function)
        assert function(t).item() == pytest.approx(expected, **close)


def test_small_terms_of_integers(real_device):
    x = torch.tensor([0, -40], device=real_device)
    results = [
        fusedops.logsumexp(x, 0),
        -fusedops.log_softmax(x + 40, 0, torch.float32)[0],
        fusedops.merge_attention(torch.ones(2, 1, device=real_device), x)[1],
    ]
    assert [each.item() for each in results] == pytest.approx([4.248354e-18] * 3, rel=1e-6, abs=0)
