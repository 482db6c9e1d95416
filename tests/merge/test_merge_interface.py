"""merge_attention with bad input, PyTorch's transforms and other arrays."""

import math

import pytest
import torch
from inputs import random
from merge_oracle import check_merge
from torch.testing._internal.two_tensor import TwoTensor

import fusedops

O, L = torch.randn(2, 3, 4), torch.randn(2, 3)  # noqa: E741
BUFFER = torch.zeros(4, 4)
BAD_CALLS = [
    (RuntimeError, r"lses has shape \[3, 2\]: expected \[2, 3\]", (O, L.T), {}),
    (RuntimeError, r"outputs\[1\] has shape \[3, 2\]", ([O[0], O[1, :, :2]], list(L)), {}),
    (RuntimeError, r"lses\[0\] has shape \[3, 1\]", (list(O), list(L[..., None])), {}),
    (RuntimeError, "outputs has 2 parts and lses 1", (list(O), [L[0]]), {}),
    (RuntimeError, "outputs has 0 parts", ([], []), {}),
    (RuntimeError, r"outputs has shape \[3\]", (L[0], L[0, 0]), {}),
    (RuntimeError, "lses is on meta", (O, L.to("meta")), {}),
    (TypeError, "expected two stacked arrays or two lists", (list(O), L), {}),
    (TypeError, r"lses\[1\] is of type float", (list(O), [L[0], 1.0]), {}),
    (TypeError, "outputs is of type NoneType", (None, L), {}),
    (IndexError, "dim is 2: expected 0 to 1", (O, L), {"dim": 2}),
    (IndexError, "dim is -1", (O, L), {"dim": -1}),
    (IndexError, "dim is 1, but the parts are in lists", (list(O), list(L)), {"dim": 1}),
    (ValueError, "base is 1", (O, L), {"base": 1}),
    (ValueError, "base is nan", (O, L), {"base": math.nan}),
    (TypeError, "base is of type str", (O, L), {"base": "e"}),
    (TypeError, "out is of type Tensor", (O, L), {"out": O[0]}),
    (RuntimeError, r"out\[0\] has shape \[4, 4\]", (O, L), {"out": (BUFFER, L[0])}),
    (RuntimeError, r"out\[0\] has dtype torch.int64", (O, L), {"out": (O[0].long(), L[0])}),
    (RuntimeError, r"out\[1\] has dtype torch.float16", (O, L), {"out": (O[0], L[0].half())}),
    (RuntimeError, r"out\[0\] overlaps outputs", (O, L), {"out": (O.view(6, 4)[1:4], L[0])}),
    (RuntimeError, r"out\[1\] overlaps lses", (list(O), list(L)), {"out": (O[0], L.view(6)[1:4])}),
    (RuntimeError, r"out\[1\] overlaps outputs", (O, L), {"out": (O[0], O[1, :, 0])}),
    (RuntimeError, r"out\[0\] overlaps out\[1\]", (O, L), {"out": (BUFFER[:3], BUFFER[0, :3])}),
    (RuntimeError, "requires grad", (O.clone().requires_grad_(), L), {"out": (O[0], L[0])}),
]


@pytest.mark.parametrize(("kind", "message", "args", "options"), BAD_CALLS)
def test_bad_input(kind, message, args, options):
    fusedops.merge_attention(O, L)  # so that the shortcut in C is bound, and must decline
    before = [each.clone() for each in (O, L, BUFFER)]
    with pytest.raises(kind, match=message) as raised:
        fusedops.merge_attention(*args, **options)
    assert "\n" not in str(raised.value) and "expected" in str(raised.value)
    assert all(map(torch.equal, before, (O, L, BUFFER)))


def test_writing_out_is_seen_by_autograd():
    outputs, lses = O.clone(), L.clone()
    loss = (random(3) * lses[0]).sum()
    fusedops.merge_attention(outputs, lses, out=(outputs[0], lses[0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def formula(outputs, lses):
    lse = lses.logsumexp(0)
    return ((lses - lse).exp()[..., None] * outputs).sum(0), lse


def as_lists(outputs, lses):
    return fusedops.merge_attention(outputs.unbind(), list(lses.unbind()))


def on_dim_1(outputs, lses):
    return fusedops.merge_attention(outputs.transpose(0, 1), lses.T, dim=1)


def as_loss(merge):
    return lambda *parts: sum(each.sin().sum() for each in merge(*parts))


def operands(device, *batch):
    return tuple(random((*batch, *shape), torch.float64, device) for shape in [(3, 2, 4), (3, 2)])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-13)


each_form = pytest.mark.parametrize("merge", [as_lists, on_dim_1])


@each_form
def test_first_and_second_derivatives(real_device, merge):
    inputs = operands(real_device)
    assert torch.autograd.gradcheck(merge, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(merge, inputs, check_fwd_over_rev=True)


@each_form
def test_torch_func(real_device, merge):
    single, batch = ([x.detach() for x in operands(real_device, *size)] for size in ([], [5]))
    for transform, inputs in [
        (lambda f: torch.func.jacrev(f, (0, 1)), single),
        (lambda f: torch.func.hessian(as_loss(f), (0, 1)), single),
        (lambda f: torch.func.jacrev(torch.func.grad(as_loss(f), 1)), single),
        (lambda f: torch.vmap(f, (None, 0)), [single[0], batch[1]]),
        (lambda f: torch.vmap(torch.func.grad(as_loss(f), (0, 1))), batch),
    ]:
        assert_same(transform(merge)(*inputs), transform(formula)(*inputs))


@each_form
def test_compile_and_export(real_device, merge):
    class Model(torch.nn.Module):
        def forward(self, outputs, lses):
            return merge(outputs, lses)

    torch.compiler.reset()
    inputs = operands(real_device)
    expected = torch.autograd.grad(as_loss(formula)(*inputs), inputs)
    exported = torch.export.export(Model(), inputs).module()
    for model in (torch.compile(Model(), fullgraph=True, dynamic=True), exported):
        assert_same(torch.autograd.grad(as_loss(model)(*inputs), inputs), expected)


def test_accumulating_in_place_compiles(real_device):
    def accumulate(state, lse, outputs, lses):
        fusedops.merge_attention([state, outputs], [lse, lses], out=(state, lse))

    outputs, lses = (each.detach()[:2] for each in operands(real_device))
    state = outputs[0].clone(), lses[0].clone()
    torch.compile(accumulate, fullgraph=True, backend="aot_eager")(*state, outputs[1], lses[1])
    assert_same(state, formula(outputs, lses))


def test_opcheck(real_device):
    parts = list(operands(real_device))
    upstream = [each.detach() for each in as_lists(*parts)]
    torch.library.opcheck(torch.ops.fusedops.merge_attention, (0, 2.0, torch.float64, parts))
    arguments = (0, 2.0, True, True, *upstream, [each.detach() for each in parts])
    torch.library.opcheck(torch.ops.fusedops.merge_attention_backward, arguments)


def test_meta_and_subclasses(real_device):
    assert [each.shape for each in as_lists(*operands("meta"))] == [(2, 4), (2,)]
    inputs = [each.detach() for each in operands(real_device)]
    results = fusedops.merge_attention(*[TwoTensor(each, each.clone()) for each in inputs])
    assert_same([each.b for each in results], list(formula(*inputs)))


def test_other_arrays(xp):
    expected = [each.numpy() for each in check_merge(O, L)]
    outputs, lses = (xp.array(each.numpy()) for each in (O, L))
    for results in (
        fusedops.merge_attention(outputs, lses),
        fusedops.merge_attention(list(outputs), list(lses), out=(outputs[0], lses[0])),
    ):
        for result, truth in zip(results, expected, strict=True):
            assert type(result) is xp.ndarray and result.dtype == "float32"
            assert xp.linalg.norm(result - xp.asarray(truth)) < 1e-6 * xp.linalg.norm(result)
