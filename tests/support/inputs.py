"""Awkward arrays, for every operator."""

import math

import torch
from hypothesis import strategies as st

# Below, at and above the sizes of packs, warps, tiles and thresholds.
SIZES = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    12,
    16,
    17,
    31,
    32,
    33,
    64,
    65,
    127,
    128,
    129,
    256,
    520,
    1025,
    4099,
]


def random(shape, dtype=torch.float32, device="cpu", grad=True):
    return (3 * torch.randn(shape, dtype=torch.float64)).to(device, dtype).requires_grad_(grad)


def relaid(values, order=None, steps=None, pads=None, offset=0):
    """The same values in a larger buffer, whose gaps would spoil any result that read them."""
    ndim = values.ndim
    strides, extent = [0] * ndim, 1
    for dim in reversed(order or range(ndim)):
        strides[dim] = extent * (steps[dim] if steps else 1)
        extent = strides[dim] * max(values.shape[dim], 1) + (pads[dim] if pads else 0)
    gap = math.nan if values.is_floating_point() else True
    buffer = values.detach().new_full((extent + offset,), gap)
    view = buffer.as_strided(values.shape, strides, offset)
    return view.copy_(values.detach()).requires_grad_(values.requires_grad)


@st.composite
def shapes(draw, max_dims=4, max_elements=20_000):
    shape = []
    for _ in range(draw(st.integers(0, max_dims))):
        room = max_elements // max(math.prod(shape), 1)
        shape.append(draw(st.sampled_from([size for size in SIZES if size <= room])))
    if shape and draw(st.integers(0, 19)) == 19:
        shape[0] = 0
    return tuple(draw(st.permutations(shape)))


@st.composite
def layouts(draw, ndim):
    """Arguments for `relaid`."""

    def each_dim(choices):
        return st.none() | st.lists(st.sampled_from(choices), min_size=ndim, max_size=ndim)

    return {
        "order": draw(st.none() | st.permutations(range(ndim))),
        "steps": draw(each_dim([1, 1, 1, 2])),
        "pads": draw(each_dim([0, 1, 8])),
        "offset": draw(st.sampled_from([0, 0, 0, 1, 3, 8])),
    }


@st.composite
def broadcasting_to(draw, shape):
    trailing = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(size if draw(st.booleans()) else 1 for size in trailing)
