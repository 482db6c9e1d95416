"""Signed weights on every back end, against float64."""

import math

import pytest
import torch
from oracle import DTYPES
from weighted_oracle import check_weighted, draw_terms

from fusedops import _plans, special

INF, NAN = math.inf, math.nan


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
    check_weighted(*draw_terms(device, shape, dtype=dtype), axis)


@pytest.mark.parametrize("axis", [0, 1, (0, 1)], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(9, 40), (40,)], [(9, 40), (9, 1)], [(9, 40), ()], [(40,), (9, 40)], [(9, 1), (40,)]],
)
def test_broadcast(device, shapes, axis):
    check_weighted(*draw_terms(device, *shapes), axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_strides_and_mixed_dtypes(device, axis):
    a, b = draw_terms(device, (41, 67))
    check_weighted(a[1:, 1:], b[:-1, :-1], axis)
    check_weighted(a[:, ::2], b.T.contiguous().T[:, ::2], axis)
    check_weighted(a.bfloat16(), b, axis)
    check_weighted(a, b.double(), axis)


@pytest.mark.parametrize(("shape", "axis"), [((1, 150_001), 1), ((9001, 20), 0)], ids=str)
def test_few_long_slices(device, shape, axis):
    a, b = draw_terms(device, shape, trained=False)
    check_weighted(a, b, axis)
    check_weighted(torch.zeros_like(a), b + 1, axis)  # every entry leads


@pytest.mark.sanitize
@pytest.mark.parametrize("join", ["cluster", "grid"])
@pytest.mark.parametrize(
    ("strategy", "access"),
    [("rows", "biased"), *[(s, a) for s in ("rows", "columns") for a in ("general", "wide")]],
)
def test_every_kernel_across_blocks(kernel_device, strategy, access, join):
    if kernel_device == "cuda" and join == "cluster" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs clusters")
    a, b = draw_terms(kernel_device, (2, 3001), trained=False)
    with _plans.forced(strategy=strategy, access=access, join=join, splits=2):
        check_weighted(a, b, 1)
        plan = _plans.last()
    assert (plan["strategy"], plan["access"], plan["join"]) == (strategy, access, join)


@pytest.mark.parametrize("access", ["single", "scaled", "scalar"])
def test_plans_with_no_kernel_are_ignored(kernel_device, access):
    with _plans.forced(access=access):
        for axis, weights_shape in [(0, None), (1, None), (0, (4, 1)), (1, (64,))]:
            check_weighted(*draw_terms(kernel_device, (4, 64), weights_shape, trained=False), axis)


def spread(device, dtype, entries, weights):
    """The slice far apart among entries of no weight, with a layout for each strategy."""
    for length, axis, strategy in [
        (len(entries), 1, "packed"),
        (len(entries), 0, "registers"),
        (32, 1, "short_rows"),
        (41, 1, "staged"),
        (1501, 1, "rows"),
        (150, 0, "columns"),
        (150, 0, "panels"),
    ]:
        places = torch.linspace(0, length - 1, len(entries)).long()
        a = torch.full((20, length), NAN, dtype=dtype)
        b = torch.zeros_like(a)
        a[:, places], b[:, places] = [
            torch.tensor(each, dtype=dtype) for each in (entries, weights)
        ]
        a, *forms = [each.movedim(1, axis).contiguous().to(device) for each in (a, b, b[:1])]
        with _plans.forced(strategy=strategy):
            found = [special.logsumexp(a, axis, each, return_sign=True) for each in forms]
        yield from found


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
    a, b = draw_terms(device, (3, 0), (3, 1))
    logs = special.logsumexp(a, 1, b)
    assert logs.tolist() == [-INF] * 3 and special.logsumexp(a, 0, b).shape == (0,)
    assert torch.autograd.grad(logs.sum(), b)[0].tolist() == [[0]] * 3


def test_rows_far_apart(device, far_apart):
    a = far_apart(device, 24)
    for axis in (0, 1):
        check_weighted(a, a, axis)
