"""torch.compile, torch.export and the operators' registrations."""

import subprocess
import sys

import pytest
import torch
from inputs import random

import fusedops
import fusedops.library


class Model(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def forward(self, x, scale, bias):
        mask = bias > -4
        if self.fused:
            weights = fusedops.softmax(x, -1, scale=scale, bias=bias, mask=mask)
            return fusedops.logsumexp(weights * fusedops.log_softmax(x, 0, scale=0.5), 1)
        weights = torch.softmax(torch.where(mask, x * scale + bias, -torch.inf), -1)
        return torch.logsumexp(weights * torch.log_softmax(x * 0.5, 0), 1)


def operands(device, rows, length):
    return tuple(random(s, torch.float64, device) for s in [(rows, length), (rows, 1), (length,)])


def assert_trains_like_pytorch(model, inputs):
    ours, theirs = model(*inputs), Model(fused=False)(*inputs)
    upstream = torch.randn_like(theirs)
    got, expected = ([y, *torch.autograd.grad(y, inputs, upstream)] for y in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-13)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_size(real_device):
    model = torch.compile(Model(fused=True), fullgraph=True, dynamic=True)
    assert_trains_like_pytorch(model, operands(real_device, 3, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_pytorch(model, operands(real_device, 5, 300))


def test_out_and_transforms_compile(real_device):
    def function(x, out):
        fusedops.softmax(x, 1, out=out)
        return torch.func.grad(lambda v: fusedops.logsumexp(v, (0, 1)))(x)

    x = random((3, 7), torch.float64, real_device, grad=False)
    out = torch.empty_like(x)
    gradient = torch.compile(function, fullgraph=True, backend="aot_eager")(x, out)
    torch.testing.assert_close(out, x.softmax(1), rtol=1e-12, atol=0)
    torch.testing.assert_close(gradient.flatten(), x.flatten().softmax(0), rtol=1e-12, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(real_device, strict):
    rows, length = torch.export.Dim("rows"), torch.export.Dim("length")
    program = torch.export.export(
        Model(fused=True),
        tuple(each.detach() for each in operands(real_device, 3, 7)),
        dynamic_shapes=({0: rows, 1: length}, {0: rows}, {0: length}),
        strict=strict,
    )
    assert "fusedops.logsumexp" in str(program.graph)
    assert_trains_like_pytorch(program.module(), operands(real_device, 4, 200))


@pytest.mark.parametrize("keep_stats", [False, True])
def test_opcheck(real_device, keep_stats):
    x, scale, bias = operands(real_device, 3, 7)
    scores = (x, scale, 1.0, bias, bias > 0)
    factor = (scale.detach(), 1.0, x.dtype)
    ops = torch.ops.fusedops
    result = ops.softmax(*scores, [1], False, x.dtype).detach()
    torch.library.opcheck(ops.logsumexp, (*scores, [0, 1], False, x.dtype, keep_stats))
    torch.library.opcheck(ops.softmax, (*scores, [1], keep_stats, x.dtype))
    scores = (x.detach(), None, 2.0, bias.detach(), None)
    torch.library.opcheck(ops.logsumexp_backward, (*scores, [1], None, result[:, 0], *factor))
    torch.library.opcheck(ops.softmax_backward, (result, None, [1], False, x.detach(), *factor))


def test_the_very_first_call_may_be_compiled():
    program = """
import torch, fusedops
x = torch.randn(3, 4)
compiled = torch.compile(lambda v: fusedops.logsumexp(v, 0), fullgraph=True, backend="aot_eager")
print(torch.allclose(compiled(x), x.logsumexp(0), rtol=1e-5))
import colorsys, torch.distributed.tensor
with torch.compiler.set_stance("fail_on_recompile"):
    compiled(x)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@pytest.mark.gpu
def test_autocast_compiles():
    compiled = torch.compile(lambda x: fusedops.softmax(x, 1), fullgraph=True, backend="aot_eager")
    with torch.autocast("cuda", torch.bfloat16):
        assert compiled(random((3, 7), torch.bfloat16, "cuda")).dtype == torch.float32
