"""Small terms beside a dominant one keep their relative accuracy, on every strategy."""

import math

import pytest
import torch
from oracle import DTYPES, assert_within, exact
from slice_cases import CASES, JOINS

import fusedops
from fusedops import _plans

TINY = 4.248354255291589e-18  # log1p(exp(-40))


def assert_relative(actual, expected):
    """An exponent of 40 takes about as many roundings to its term."""
    eps = torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32).eps
    assert_within(actual, expected, 64 * eps * expected.abs())


def dominated(shape, dim, dtype, device):
    """Each slice has one 0, anywhere, over terms that add up to anything from 1e-17 to about 1."""
    depth = torch.rand(shape, dtype=torch.float64).narrow(dim, 0, 1) * 35
    values = -depth - torch.rand(shape, dtype=torch.float64) * 3 - math.log(shape[dim])
    values.scatter_(dim, torch.randint(shape[dim], depth.shape), 0)
    return values.to(device, dtype).requires_grad_()


def check_small_terms(x, dim, **options):
    scores = exact(x) * options.get("scale", 1)
    is_top = scores == 0
    rest = torch.where(is_top, 0, scores.exp()).sum(dim, keepdim=True)
    assert_relative(fusedops.logsumexp(x, dim, True, **options), rest.log1p())
    if isinstance(dim, tuple):
        return
    result = fusedops.log_softmax(x, dim, **options)
    assert_relative(result, scores - rest.log1p())
    # The gradient of the dominant class's log-probability, from the result as it was rounded.
    upstream = torch.where(is_top.to(x.device), torch.randn_like(x), 0)
    (gradient,) = torch.autograd.grad(result, x, upstream)
    pull = exact(upstream).sum(dim, keepdim=True) * options.get("scale", 1)
    assert_relative(
        gradient, -pull * torch.where(is_top, exact(result).expm1(), exact(result).exp())
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_two_terms(device, dtype):
    def tensor(*values):
        return torch.tensor(values, dtype=dtype, device=device)

    tiny = torch.tensor(TINY, dtype=torch.float64)
    assert_relative(fusedops.logsumexp(tensor(0, -40), 0), tiny)
    assert_relative(fusedops.log_softmax(tensor(40, 0), 0)[0], -tiny)
    assert_relative(fusedops.log_softmax(tensor(12, 0), 0)[0], -tiny.new_tensor(-12).exp().log1p())
    assert_relative(fusedops.merge_attention(tensor([1], [2]), tensor(0, -40))[1], tiny)


@pytest.mark.parametrize(("shape", "dim", "plan"), CASES)
def test_each_strategy(kernel_device, shape, dim, plan):
    for dtype in DTYPES[3:] if plan.get("access") == "wide" else DTYPES[:3]:
        with _plans.forced(**plan):
            check_small_terms(dominated(shape, dim, dtype, kernel_device), dim)


@pytest.mark.parametrize("plan", [{"strategy": "short_rows"}, *JOINS])
@pytest.mark.parametrize("width", [40, 9001])
def test_scaled_rows(kernel_device, width, plan):
    with _plans.forced(**{"strategy": "rows", "lanes": 32, **plan}):
        check_small_terms(dominated((9, width), 1, torch.bfloat16, kernel_device), 1, scale=0.5)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 70), 0),
        ((50, 37), 0),
        ((40, 61), 1),
        ((9, 700), 1),
        ((1, 140_000), 1),
        ((40_000, 4), 0),
    ],
)
def test_each_way_through_memory(cpu, shape, dim, dtype):
    check_small_terms(dominated(shape, dim, dtype, cpu), dim)


def test_several_dims(device):
    x = dominated((6, 7 * 33), 1, torch.float32, device).detach().view(6, 7, 33)
    check_small_terms(x.transpose(0, 1).contiguous(), (0, 2))


@pytest.mark.parametrize(("shape", "dim", "plan"), CASES)
def test_ties_each_count(kernel_device, shape, dim, plan):
    x = torch.where(torch.rand(shape) < 0.5, 0, -60).to(kernel_device, torch.bfloat16)
    with _plans.forced(**plan):
        result = fusedops.logsumexp(x.float(), dim)
    expected = exact(x).logsumexp(dim)
    assert_within(result, expected, 4e-7 * expected.abs() + 1e-15)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("base", [math.e, 2])
@pytest.mark.parametrize("parts", [2, 7, 41])
def test_merged_lse(device, parts, base, lanes):
    for dtype in DTYPES[1:]:
        lses = dominated((parts, 19), 0, torch.promote_types(dtype, torch.float32), device).detach()
        with _plans.forced(lanes=lanes):
            lse = fusedops.merge_attention(
                torch.ones(parts, 19, 16, dtype=dtype, device=device), lses, base=base
            )[1]
        rest = torch.where(exact(lses) == 0, 0, base ** exact(lses)).sum(0)
        assert_relative(lse, rest.log1p() / math.log(base))
