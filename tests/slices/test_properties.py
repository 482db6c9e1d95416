"""Random shapes, dims, strides, dtypes, options and plans against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import broadcasting_to, layouts, random, relaid, shapes
from oracle import DTYPES, OPERATORS, check

from fusedops import _plans

dtypes = st.sampled_from(DTYPES)
plans = st.fixed_dictionaries(
    {},
    optional={
        "strategy": st.sampled_from(
            ["registers", "packed", "short_rows", "rows", "columns", "panels", "staged"]
        ),
        "access": st.sampled_from(["vector", "scaled", "scalar", "single", "general", "wide"]),
        "join": st.sampled_from(["cluster", "grid"]),
        "threads": st.sampled_from([32, 64, 256]),
        "lanes": st.sampled_from([1, 2, 8, 32, 64, 256]),
        "splits": st.sampled_from([1, 2, 3]),
        "resident_tiles": st.sampled_from([1, 2]),
        "max_cluster": st.just(1),
    },
)


def draw_dim(draw, name, ndim):
    count = max(ndim, 1)
    if name == "logsumexp" and draw(st.booleans()):
        return tuple(draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True)))
    return draw(st.integers(-count, count - 1))


def draw_like(draw, values):
    """Any strides, 0 included."""
    if draw(st.integers(0, 5)) == 5 and values.numel():
        kept = [slice(None) if draw(st.booleans()) else slice(1) for _ in values.shape]
        return values[tuple(kept)].expand(values.shape)
    return relaid(values, **draw(layouts(values.ndim)))


def check_drawn(draw, name, input, ndim, **options):
    if name == "logsumexp":
        options["keepdim"] = draw(st.booleans())
    dim = draw_dim(draw, name, ndim)
    check(name, input, dim, upstream_like=lambda y: draw_like(draw, torch.randn_like(y)), **options)


def check_plain(draw, name, device, max_elements):
    shape = draw(shapes(max_elements=max_elements))
    input = draw_like(draw, random(shape, draw(dtypes), device))
    check_drawn(draw, name, input, len(shape), dtype=draw(st.none() | st.none() | dtypes))


def check_fused(draw, name, device, max_elements):
    shape = draw(shapes(max_elements=max_elements))
    usual_dtype = draw(dtypes)

    def operand(own_shape):
        dtype = draw(st.just(usual_dtype) | dtypes)
        return draw_like(draw, random(own_shape, dtype, device, grad=draw(st.booleans())))

    input = operand(draw(st.just(shape) | broadcasting_to(shape)))
    options = {}
    if draw(st.booleans()):
        number = draw(st.sampled_from([None, None, 0.125, -1.7]))
        options["scale"] = number or operand(draw(broadcasting_to(shape)))
    if draw(st.booleans()):
        options["bias"] = operand(draw(broadcasting_to(shape)))
    if draw(st.booleans()):
        options["mask"] = draw_like(draw, torch.rand(draw(broadcasting_to(shape))).to(device) < 0.7)
    ndim = max(each.ndim for each in [input, *options.values()] if torch.is_tensor(each))
    check_drawn(draw, name, input, ndim, dtype=draw(st.none() | dtypes), **options)


@pytest.mark.parametrize("case", [check_plain, check_fused])
@pytest.mark.parametrize("name", OPERATORS)
@settings(max_examples=150)
@given(data=st.data())
def test_any_layout(device, name, case, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    case(data.draw, name, device, 20_000)


@pytest.mark.parametrize("case", [check_plain, check_fused])
@pytest.mark.parametrize("name", OPERATORS)
@settings(max_examples=150)
@given(data=st.data(), plan=plans)
def test_any_plan(kernel_device, name, case, data, plan):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    with _plans.forced(**plan):
        case(data.draw, name, kernel_device, 2_000 if plan.get("lanes", 0) > 8 else 10_000)
