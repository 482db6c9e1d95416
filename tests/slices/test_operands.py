"""Scalars and float8 beside tensors."""

import numpy as np
import pytest
import torch
from inputs import random
from oracle import DTYPES, OPERATORS

import fusedops

SCALARS = [0.1, 3, True, np.float64(0.1), np.float32(0.1), np.int16(3), np.True_, np.array(0.1)]


def assert_rounded(result, expected, dtype):
    assert result.dtype == dtype
    tolerance = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 1)
    smallest = torch.finfo(dtype).tiny * tolerance
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=smallest)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_scalars_keep_the_dtype(real_device, name, dtype):
    x = torch.rand(3, 5, device=real_device).to(dtype)
    ours, theirs = getattr(fusedops, name), getattr(torch, name)
    for scalar in SCALARS:
        expected = theirs(x.double() * float(scalar) + float(scalar), 1)
        assert_rounded(ours(x, 1, scale=scalar, bias=scalar), expected, dtype)
    assert ours(x[0, 0], 0, bias=0.1).dtype == dtype
    assert_rounded(
        ours(x, 1, dtype=torch.float64, bias=0.1), theirs(x.double() + 0.1, 1), torch.float64
    )
    assert_rounded(ours(x.long(), 1, bias=0.5), theirs(x.long().double() + 0.5, 1), torch.float32)


def test_a_scalar_bias_with_gradients_and_beyond_float32(real_device):
    x = random((3, 5), torch.float64, real_device)
    upstream = torch.randn_like(x[:, 0])
    (gradient,) = torch.autograd.grad(fusedops.logsumexp(x, 1, bias=0.1), x, upstream)
    torch.testing.assert_close(gradient, x.softmax(1) * upstream[:, None], rtol=1e-12, atol=0)
    for bias in (1e300, torch.inf):
        assert fusedops.logsumexp(x.float(), 1, bias=bias).isposinf().all()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_scalars_compile(real_device, kind, dynamic):
    def function(x, index, scalar):
        lse = fusedops.logsumexp(x, 1, scale=scalar, bias=scalar)
        return lse, fusedops.token_logprobs(x, index, scale=scalar).lse

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    x = torch.rand(3, 5, dtype=torch.float64, device=real_device)
    for scalar in (kind(0.1), kind(0.7)):
        with_bias, without = compiled(x, x[:, 0].long(), scalar)
        expected = torch.logsumexp(x * float(scalar), 1)
        assert_rounded(with_bias, expected + float(scalar), torch.float64)
        assert_rounded(without, expected, torch.float64)


def test_a_dynamic_size_as_bias_stays_dynamic():
    class Model(torch.nn.Module):
        def forward(self, x):
            return fusedops.logsumexp(x, 1, bias=x.shape[0])

    rows = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Model(), (torch.rand(3, 4),), dynamic_shapes=rows, strict=False)
    x = torch.rand(5, 4)
    assert_rounded(program.module()(x), x.double().logsumexp(1) + 5, torch.float32)


@pytest.mark.gpu
def test_a_graph_captures_scalars_and_narrow_targets():
    x, target = torch.rand(3, 5, device="cuda"), torch.ones(3, dtype=torch.int16, device="cuda")

    def calls():
        lse = fusedops.logsumexp(x, 1, scale=np.float32(0.5), bias=0.1)
        return lse, fusedops.cross_entropy(x, target)

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lse, loss = calls()
    x.uniform_()
    graph.replay()
    assert_rounded(lse, torch.logsumexp(x.double() * 0.5 + 0.1, 1), torch.float32)
    assert_rounded(loss, -x.double().log_softmax(1)[:, 1].mean(), torch.float32)


E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (E4, E4, E4),
        (E4, E5, torch.float32),
        (E5, torch.float32, torch.float32),
        (torch.bfloat16, E4, torch.bfloat16),
    ],
    ids=str,
)
def test_float8_gives_way(real_device, first, second, dtype):
    x, y = ((torch.rand(3, 5, device=real_device) + 1).to(each) for each in (first, second))
    a, b = x.double(), y.double()
    for name in OPERATORS:
        ours, theirs = getattr(fusedops, name), getattr(torch, name)
        assert_rounded(ours(x, 1, scale=y), theirs(a * b, 1), dtype)
        assert_rounded(ours(x, 1, scale=0.5, bias=y), theirs(a / 2 + b, 1), dtype)
    output, lse = fusedops.merge_attention([x, y], [y[:, 0], x[:, 0]])
    share = (b - a)[:, :1].sigmoid()
    assert_rounded(output, share * a + (1 - share) * b, dtype)
    assert_rounded(lse, torch.logaddexp(a, b)[:, 0], torch.float32)


def test_packed_dtypes_are_refused_by_name():
    x = torch.ones(3, 4)
    packed = x.byte().view(torch.float4_e2m1fn_x2)
    for name in ("input", "scale", "bias", "out"):
        with pytest.raises(NotImplementedError, match=f"^{name} has dtype torch.float4"):
            fusedops.softmax(**{"input": x, "dim": 1, name: packed})
    with pytest.raises(NotImplementedError, match=r"^dtype is torch\.float4"):
        fusedops.logsumexp(x, 1, dtype=packed.dtype)


def test_an_fp64_bias_makes_a_broadcast_gradient_sum_in_fp64(device):
    input = torch.zeros(1, device=device, requires_grad=True)
    for length in range(500, 540):
        bias = torch.randn(length, dtype=torch.float64).to(device)
        result = fusedops.logsumexp(input, 0, bias=bias, dtype=torch.bfloat16)
        assert torch.autograd.grad(result, input, torch.full_like(result, 1.3125))[0] == 1.3125
