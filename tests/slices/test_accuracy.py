"""The accuracy that the docs promise, on ordinary input."""

import math

import pytest
import torch
from inputs import random
from oracle import OPERATORS, exact

import fusedops


@pytest.mark.parametrize(
    "shape",
    [(4, 10, 32), (1, 1, 1), (2, 7, 33), (8, 64, 128), (9, 3, 5), (64, 10, 32), (3001, 2, 9)],
)
def test_across_ranks_is_within_5e_7(device, shape):
    x = torch.randn(shape, device=device)
    expected = torch.logsumexp(exact(x), 0)
    error = (exact(fusedops.logsumexp(x, 0)) - expected).abs()
    # From 4 on, rounding to fp32 alone may cost half of that bound, so it is relative there.
    assert (error <= 5e-7 * (expected.abs() / 4).clamp(min=1)).all()


def result_and_gradient(function, x, dim, upstream):
    x = x.detach().requires_grad_()
    result = function(x, dim)
    return result, torch.autograd.grad(result, x, upstream.to(result))[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "dim"), [((4, 3000), 0), ((200, 64), 1), ((8, 9001), 1), ((999, 40), 0)]
)
@pytest.mark.parametrize("name", OPERATORS)
def test_error_is_within_twice_pytorchs_or_4_ulp(device, name, shape, dim, dtype):
    x = random(shape, dtype, device)
    reference = getattr(torch, name)
    upstream = torch.randn_like(reference(x, dim))
    expected = result_and_gradient(reference, exact(x), dim, upstream)
    ours = result_and_gradient(getattr(fusedops, name), x, dim, upstream)
    theirs = result_and_gradient(reference, x, dim, upstream)
    for truth, our, their in zip(expected, ours, theirs, strict=True):
        largest = truth.abs().amax(dim, keepdim=True) if truth.ndim == x.ndim else truth.abs()
        ulp = torch.finfo(dtype).eps * largest.log2().floor().exp2()
        allowed = (4 * ulp).clamp(min=2 * (exact(their) - truth).abs().max())
        assert ((exact(our) - truth).abs() <= allowed).all()


def test_float64_terms_are_within_2_ulp_down_to_subnormals(kernel_device):
    """Beside a 0, a term below the rounding of 1 is the whole result."""
    gaps = torch.cat([torch.linspace(-760, -40, 4001).double(), torch.tensor([-1e30, -torch.inf])])
    x = torch.stack([torch.zeros_like(gaps), gaps]).to(kernel_device)
    expected = torch.tensor([math.exp(gap) for gap in gaps.tolist()], dtype=torch.float64)
    torch.testing.assert_close(fusedops.logsumexp(x, 0).cpu(), expected, rtol=2**-51, atol=5e-324)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)[None]
    torch.testing.assert_close(fusedops.logsumexp(x, 0), x[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "step"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_one_rounding_from_float64(device, dtype, step):
    halves = [1 + step / 2, 1 + step / 2 + 2**-40, 1 + 3 * step / 2, 1 + 3 * step / 2 - 2**-40]
    x = torch.tensor([halves], dtype=torch.float64, device=device)
    assert fusedops.logsumexp(x, 0, dtype=dtype).tolist() == [1, 1 + step, 1 + 2 * step, 1 + step]
