"""fusedops.special on tensors: conversions, derivatives, and PyTorch's ways of running a call."""

import numpy as np
import pytest
import torch
from shortcut_cases import assert_identical, without_shortcuts
from torch.testing import assert_close

from fusedops import special


def drawn(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_()


def everything(a, b):
    logs, signs = special.logsumexp(a, (0, 2), b, return_sign=True)
    plain = special.logsumexp(a, 1, keepdims=True), special.logsumexp(a, (), b=2.0)
    return logs * signs, *plain, special.softmax(a), special.log_softmax(a, (0, 2))


def in_pytorch(a, b):
    total = (b * a.exp()).sum((0, 2))
    plain = a.logsumexp(1, keepdim=True), a + np.log(2)
    softmaxes = a.exp() / a.exp().sum(), a - a.logsumexp((0, 2), keepdim=True)
    return total.abs().log() * total.sign(), *plain, *softmaxes


def assert_agrees(function, a, b):
    ours, theirs = function(a, b), in_pytorch(a, b)
    upstream = [torch.randn_like(each) for each in theirs]
    assert_close(ours, theirs)
    assert_close(*[torch.autograd.grad(each, (a, b), upstream) for each in (ours, theirs)])


def test_results_and_gradients(real_device):
    assert_agrees(everything, drawn(real_device, 3, 4, 5), drawn(real_device, 4, 5))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_of_any_order_and_mode(real_device, dtype):
    a, b = drawn(real_device, 2, 3, dtype=dtype), drawn(real_device, 3, dtype=dtype)
    b.data[1] = 0

    def function(a, b):
        logs, signs = special.logsumexp(a, 1, b, return_sign=True)
        return logs * signs, special.logsumexp(a, 0, b + 5), special.log_softmax(a, 1)

    assert torch.autograd.gradcheck(
        function, (a, b), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, (a, b))


def test_vmap_and_grad(real_device):
    a, b = drawn(real_device, 6, 3, 4, 5), drawn(real_device, 6, 5)

    def gradients(function, dims):
        each = torch.func.grad(lambda a, b: function(a, b)[0].square().sum(), (0, 1))
        return torch.vmap(each, dims)(
            *[x if dim == 0 else x[0] for x, dim in zip((a, b), dims, strict=True)]
        )

    for dims in [(0, 0), (0, None), (None, 0)]:
        assert_close(gradients(everything, dims), gradients(in_pytorch, dims))


def test_compile_with_dynamic_shapes(real_device):
    backend = "inductor" if real_device == "cuda" else "aot_eager"
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    assert_agrees(compiled, drawn(real_device, 3, 4, 5), drawn(real_device, 4, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agrees(compiled, drawn(real_device, 2, 7, 6), drawn(real_device, 7, 6))


class Everything(torch.nn.Module):
    def forward(self, a, b):
        return everything(a, b)


def test_export_fx_and_meta():
    a, b = drawn("cpu", 3, 4, 5), drawn("cpu", 4, 5)
    assert_agrees(torch.export.export(Everything(), (a.detach(), b.detach())).module(), a, b)
    assert_agrees(torch.fx.symbolic_trace(Everything()), a, b)
    shapes = [each.shape for each in everything(a.to("meta"), b.to("meta"))]
    assert shapes == [each.shape for each in in_pytorch(a, b)]


def test_opcheck(real_device):
    a, b, ops = drawn(real_device, 3, 4), drawn(real_device, 4), torch.ops.fusedops
    special.logsumexp(a, b=b)
    torch.library.opcheck(ops.weighted_logsumexp, (a, b, [1], False, a.dtype, True, True))
    terms = a.detach(), b.detach(), [1], None, a.detach()[:, 0]
    torch.library.opcheck(ops.weighted_logsumexp_backward, (*terms, True, [0], a.dtype))


@pytest.mark.parametrize(
    ("dtype", "b", "expected"),
    [
        (torch.int64, [3, -1], torch.float32),
        (torch.float64, [0.3, -0.1], torch.float64),
        (torch.float32, np.array([0.3, -0.1]), torch.float64),
        (torch.float32, np.float64(0.3), torch.float32),
        (torch.bfloat16, 3, torch.bfloat16),
        (torch.float16, torch.tensor(0.25, dtype=torch.float64), torch.float16),
        (torch.float32, 1j, torch.complex64),
        (torch.float64, [1j, 0.1], torch.complex128),
    ],
    ids=str,
)
def test_weights_of_other_kinds(real_device, dtype, b, expected):
    logs = special.logsumexp(torch.tensor([2, 1], dtype=dtype, device=real_device), b=b)
    assert (logs.dtype, logs.device.type, logs.shape) == (expected, real_device, ())
    exactly = np.log((np.exp([2, 1]) * np.asarray(b)).sum())
    assert logs.item() == pytest.approx(exactly, rel=4 * torch.finfo(expected).eps)


def test_a_list_beside_trained_weights_and_integers(real_device):
    b = torch.ones(2, device=real_device, requires_grad=True)
    special.logsumexp([7, 7], b=b).backward()
    assert b.grad.tolist() == [0.5, 0.5]
    assert special.softmax(torch.tensor([7, 7], device=real_device)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", special.__all__)
def test_complex_tensors_agree_with_arrays(real_device, name):
    x, function = (
        4 * drawn(real_device, 3, 4, dtype=torch.complex128).detach(),
        getattr(special, name),
    )
    assert_close(function(x, 1).cpu(), torch.from_numpy(function(x.cpu().numpy(), 1)))


def test_a_complex_infinity_keeps_its_quadrant(real_device):
    x = torch.tensor([complex(np.inf, 2), 1], dtype=torch.complex128, device=real_device)
    log = special.logsumexp(x).item()
    assert (log.real, log.imag) == pytest.approx((np.inf, 0.75 * np.pi))


def test_the_shortcut_changes_nothing(real_device):
    a, b = [drawn(real_device, *shape).detach().float() for shape in [(3, 40), (40,)]]
    quick = special.logsumexp(a, 1, b, True, True)
    with without_shortcuts():
        assert_identical(quick, special.logsumexp(a, 1, b, True, True))


@pytest.mark.gpu
def test_autocast_and_a_graph():
    a, b = [drawn("cuda", *shape).detach().bfloat16() for shape in [(3, 400), (400,)]]
    with torch.autocast("cuda"):
        assert special.logsumexp(a, 1, b).dtype == torch.float32
    special.logsumexp(a, 1, -2, return_sign=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logs, signs = special.logsumexp(a, 1, -2, return_sign=True)
    a.zero_()
    graph.replay()
    assert logs.tolist() == pytest.approx([np.log(800)] * 3, rel=2**-8)
    assert signs.tolist() == [-1] * 3
