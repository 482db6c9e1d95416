"""Each CUDA kernel, forced, on inputs that end inside a pack, a tile and a block."""

import itertools
import math

import pytest
import torch
from inputs import random, relaid
from oracle import OPERATORS, check
from slice_cases import CASES, JOINS

import fusedops
from fusedops import _plans

pytestmark = pytest.mark.sanitize

PLAIN_DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def skip_without_clusters(device, plan):
    if plan.get("join") == "cluster" and device == "cuda":
        with _plans.forced(strategy="rows", splits=2, join="cluster"):
            fusedops.logsumexp(torch.zeros(4096, device=device), 0)
            if _plans.last()["join"] != "cluster":
                pytest.skip("needs thread-block clusters")


@pytest.mark.parametrize(("shape", "dim", "plan"), CASES)
def test_strategy(kernel_device, shape, dim, plan):
    skip_without_clusters(kernel_device, plan)
    general = plan.get("access") in ("general", "wide")
    for dtype in [torch.float64] if plan.get("access") == "wide" else PLAIN_DTYPES:
        input = random(shape, dtype, kernel_device)
        options = {}
        if general:
            options["scale"] = random((shape[0], 1), dtype, kernel_device) / 4
            options["bias"] = random(shape[1:], torch.float32, kernel_device)
            options["mask"] = torch.rand(shape).to(kernel_device) < 0.8
        with _plans.forced(**plan):
            for name in OPERATORS:
                getattr(fusedops, name)(input, dim, **options)
                ran = _plans.last()
                assert all(ran[key] == plan[key] for key in plan if key != "resident_tiles"), ran
                check(name, input, dim, **options)


@pytest.mark.parametrize(("shape", "dim", "plan"), CASES)
def test_special_values(kernel_device, shape, dim, plan):
    """One kind in each slice, at its first, middle or last element, so that it meets each merge."""
    for kind, dtype in enumerate([torch.bfloat16, torch.float32, torch.float16]):
        input = random(shape, dtype, grad=False)
        slices = input.movedim(dim, -1)
        place = [0, shape[dim] // 2, -1][kind]
        first, last = (0,) * (slices.ndim - 1), (-1,) * (slices.ndim - 1)
        slices[first] = -math.inf
        if kind == 1:
            slices[(*first, place)] = 10
        slices[(*last, place)] = [math.inf, math.nan, math.inf][kind]
        with _plans.forced(**plan):
            for name in OPERATORS:
                check(name, input.to(kernel_device), dim)


@pytest.mark.parametrize("length", [9, 12, 13, 16])
def test_long_register_axis(kernel_device, length):
    for dtype, width in itertools.product(PLAIN_DTYPES, (1096, 1031)):
        with _plans.forced(strategy="registers"):
            input = random((length, width), dtype, kernel_device)
            fusedops.logsumexp(input, 0)
            assert _plans.last()["strategy"] == "registers"
            for name in OPERATORS:
                check(name, input, 0)


@pytest.mark.parametrize("plan", [{"strategy": "short_rows"}, *JOINS])
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize(
    ("width", "masked"), [(40, True), (9000, True), (9001, False), (9001, True)]
)
def test_scaled_rows(kernel_device, width, masked, heads, plan):
    for dtype in PLAIN_DTYPES:
        input = random((2, heads, width), dtype, kernel_device, grad=False)
        mask = None
        if masked:
            # Any byte but 0 is true.
            bytes = torch.tensor([0, 1, 2, 128], dtype=torch.uint8)[torch.randint(4, (2, 1, width))]
            bytes[1] = 0
            mask = bytes.to(kernel_device).view(torch.bool)
            input = torch.where(bytes.to(kernel_device) != 0, input, math.nan)
        with _plans.forced(**{"strategy": "rows", "lanes": 32, **plan}):
            for name in OPERATORS:
                check(name, input.requires_grad_(), 2, scale=0.3, mask=mask)
                assert _plans.last()["access"] == "scaled"


@pytest.mark.parametrize("offset", range(8))
def test_rows_at_each_alignment(kernel_device, offset):
    for length in (3, 9, 100, 1021):
        input = relaid(random((3, length), torch.bfloat16, kernel_device), offset=offset)
        out = relaid(torch.empty_like(input), offset=offset)
        with _plans.forced(strategy="rows", lanes=8 if length < 1000 else 128):
            check("logsumexp", input, 1)
            check("softmax", input.detach(), 1, out=out)
            assert _plans.last()["access"] == "vector"


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(("length", "offset"), [(5, 0), (101, 0), (104, 3), (1021, 1)])
def test_bias_in_step_with_peeled_rows(kernel_device, length, offset, has_mask, dtype):
    input, bias = (relaid(random((5, length), dtype, kernel_device), offset=offset) for _ in "ab")
    mask = (torch.rand(length) < 0.8).to(kernel_device) if has_mask else None
    with _plans.forced(strategy="rows"):
        for name in OPERATORS:
            check(name, input, 1, bias=bias.detach(), mask=mask)
        fusedops.logsumexp(input, 1, bias=bias, mask=mask)
        assert _plans.last()["access"] == "biased"


@pytest.mark.parametrize("plan", [{}, *JOINS])
@pytest.mark.parametrize(
    ("shape", "dims"), [((37, 3, 131), (0, 2)), ((300, 5, 2), (0, 2)), ((9, 4, 7, 40), (0, 2))]
)
def test_several_dims(kernel_device, shape, dims, plan):
    with _plans.forced(**plan):
        check("logsumexp", random(shape, torch.float32, kernel_device), dims)


def test_more_dims_than_a_launch_usually_holds(device):
    input = random((2,) * 14, torch.float32, device)
    check("logsumexp", input, tuple(range(0, 14, 2)), scale=0.3)
    check("softmax", relaid(input, order=[*range(0, 14, 2), *range(1, 14, 2)]), 5)
