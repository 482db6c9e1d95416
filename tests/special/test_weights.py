"""Signed weights on every back end, against float64."""

import math

import pytest
import torch
from oracle import DTYPES, assert_within, exact

from fusedops import _plans, special

INF, NAN = math.inf, math.nan


def check(a, b, axis):
    """Forward, and backward for the operands that require grad."""
    logs, signs = special.logsumexp(a, axis, b, keepdims=True, return_sign=True)
    eps = torch.finfo(torch.promote_types(logs.dtype, torch.float32)).eps
    entries, weights = torch.broadcast_tensors(exact(a), exact(b))
    top = entries.masked_fill(weights == 0, -INF).amax(axis, keepdim=True).nan_to_num(neginf=0)
    exponentials = (entries - top).exp()
    total = (weights * exponentials).sum(axis, keepdim=True)
    roundings = 8 + (entries - top).abs()
    # Cancellation magnifies each term's roundings.
    relative = eps * ((weights * exponentials).abs() * roundings).sum(axis, True) / total.abs()
    assert_within(logs, top + total.abs().log(), 2 * relative + 2 * eps * total.abs().log().abs())
    assert signs.dtype == logs.dtype and not signs.requires_grad
    assert ((exact(signs) == total.sign()) | (relative > 0.5)).all()
    plain = special.logsumexp(a, axis, b, keepdims=True)
    torch.testing.assert_close(plain, logs.where(signs >= 0, NAN), rtol=0, atol=0, equal_nan=True)

    upstream = torch.randn_like(logs)
    to_weights = torch.where(total == 0, 0, exact(upstream) * exponentials / total)
    for name, operand, terms in [("a", a, to_weights * weights), ("b", b, to_weights)]:
        if operand.requires_grad:
            (gradient,) = torch.autograd.grad(logs, operand, upstream, retain_graph=True)
            slack = (terms.abs() * 2 * (relative + eps * roundings)).nan_to_num(0)
            shape = operand.shape
            assert_within(gradient, terms.sum_to_size(shape), slack.sum_to_size(shape), name)


def drawn(device, shape, weights_shape=None, dtype=torch.float32, trained=True):
    a, b = 3 * torch.randn(shape), torch.randn(shape if weights_shape is None else weights_shape)
    b = b.where(torch.rand_like(b) > 0.1, 0) if b.numel() > 1 else b
    return [each.to(device, dtype).requires_grad_(trained) for each in (a, b)]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5, 1027), 1),
        ((70, 16), 1),
        ((67, 3), 1),
        ((3, 300), 0),
        ((75, 37), 0),
        ((5, 6, 35), (0, 2)),
    ],
    ids=str,
)
def test_walks(device, dtype, shape, axis):
    check(*drawn(device, shape, dtype=dtype), axis)


@pytest.mark.parametrize("axis", [0, 1, (0, 1)], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(9, 40), (40,)], [(9, 40), (9, 1)], [(9, 40), ()], [(40,), (9, 40)], [(9, 1), (40,)]],
)
def test_broadcast(device, shapes, axis):
    check(*drawn(device, *shapes), axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_strides_and_mixed_dtypes(device, axis):
    a, b = drawn(device, (41, 67))
    check(a[1:, 1:], b[:-1, :-1], axis)
    check(a[:, ::2], b.T.contiguous().T[:, ::2], axis)
    check(a.bfloat16(), b, axis)
    check(a, b.double(), axis)


@pytest.mark.parametrize(("shape", "axis"), [((1, 150_001), 1), ((9001, 20), 0)], ids=str)
def test_few_long_slices(device, shape, axis):
    a, b = drawn(device, shape, trained=False)
    check(a, b, axis)
    check(torch.zeros_like(a), b + 1, axis)  # every entry leads


@pytest.mark.sanitize
@pytest.mark.parametrize("join", ["cluster", "grid"])
@pytest.mark.parametrize(
    ("strategy", "access"),
    [("rows", "vector"), *[(s, a) for s in ("rows", "columns") for a in ("general", "wide")]],
)
def test_every_kernel_across_blocks(kernel_device, strategy, access, join):
    if kernel_device == "cuda" and join == "cluster" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs clusters")
    a, b = drawn(kernel_device, (2, 3001), trained=False)
    with _plans.forced(strategy=strategy, access=access, join=join, splits=2):
        check(a, b, 1)
        plan = _plans.last()
    assert (plan["strategy"], plan["access"], plan["join"]) == (strategy, access, join)


@pytest.mark.parametrize(
    "request_", [{"strategy": "staged"}, {"strategy": "registers"}, {"access": "scaled"}], ids=str
)
def test_plans_with_no_kernel_are_ignored(kernel_device, request_):
    with _plans.forced(**request_):
        for axis in (0, 1):
            check(*drawn(kernel_device, (4, 64), trained=False), axis)


def spread(device, dtype, entries, weights):
    """The slice along memory, across it, and far apart among entries of no weight."""
    for length, axis in [(len(entries), 1), (len(entries), 0), (1500, 1), (150, 0)]:
        places = torch.linspace(0, length - 1, len(entries)).long()
        a = torch.full((20, length), NAN, dtype=dtype)
        b = torch.zeros_like(a)
        a[:, places], b[:, places] = [
            torch.tensor(each, dtype=dtype) for each in (entries, weights)
        ]
        a, b = [each.movedim(1, axis).contiguous().to(device) for each in (a, b)]
        yield special.logsumexp(a, axis, b, return_sign=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("entries", "weights", "log", "sign"),
    [
        ([2, INF, NAN], [-1, 0, 0], 2, -1),
        ([INF, NAN], [0, 0], -INF, 0),
        ([-INF, -INF], [1, -1], -INF, 0),
        ([3, 3], [0.3, -0.3], -INF, 0),
        ([1, INF], [5, -1], INF, -1),
        ([INF, INF], [2, -1], NAN, NAN),
        ([1, NAN], [1, 1], NAN, NAN),
        ([1, 2], [NAN, 1], NAN, NAN),
        ([1, 2], [1, -INF], INF, -1),
        ([-3e38, 3e38], [1, -1], 3e38, -1),
        ([0, 0], [2.0**-140, 2.0**-140], -139 * math.log(2), 1),
        # Small terms beside a dominant one, and beside two that cancel.
        ([-40, 0], [3, 1], 3 * math.exp(-40), 1),
        ([0, -40], [-1, 3], -3 * math.exp(-40), -1),
        ([0, -10, 0], [0.5, 1, 0.5], math.log1p(math.exp(-10)), 1),
        ([0, -40, 0], [1, -1, -1], -40, -1),
    ],
    ids=str,
)
def test_special_values_and_small_terms(device, dtype, entries, weights, log, sign):
    for logs, signs in spread(device, dtype, entries, weights):
        close = {"rtol": 40 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(logs, torch.full_like(logs, log), **close)
        torch.testing.assert_close(signs, torch.full_like(signs, sign), **close)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_gradients_at_weights_of_zero(device, rows, create_graph):
    a = torch.tensor([[0, 2, 1000, INF, NAN]] * rows, device=device, requires_grad=True)
    b = torch.tensor([2.0, 0, 0, 0, 0], device=device, requires_grad=True)
    for weights, to_a, to_b in [(b, 1, [0.5, math.exp(2) / 2]), (b * 0, 0, [0, 0])]:
        total = special.logsumexp(a, 1, weights).sum()
        found = torch.autograd.grad(total, (a, weights), create_graph=create_graph)
        assert found[0].tolist() == [[to_a, 0, 0, 0, 0]] * rows
        assert (found[1] / rows).tolist() == pytest.approx([*to_b, 0, 0, 0], rel=1e-6, abs=0)


def test_no_entries(device):
    a, b = drawn(device, (3, 0), (3, 1))
    logs = special.logsumexp(a, 1, b)
    assert logs.tolist() == [-INF] * 3 and special.logsumexp(a, 0, b).shape == (0,)
    assert torch.autograd.grad(logs.sum(), b)[0].tolist() == [[0]] * 3


def test_rows_far_apart(device, far_apart):
    a = far_apart(device, 24)
    for axis in (0, 1):
        check(a, a, axis)
