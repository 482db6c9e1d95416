"""Autograd, torch.func, subclasses and modes keep working."""

import math

import pytest
import torch
from inputs import random
from oracle import OPERATORS, check
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedops

pytestmark = pytest.mark.parametrize("name", OPERATORS)


def operands(device, length=5):
    return tuple(random(s, torch.float64, device) for s in [(3, length), (3, 1), (length,)])


def ours_and_theirs(name):
    def ours(x, scale, bias):
        return getattr(fusedops, name)(x, -1, scale=scale, bias=bias)

    return ours, lambda x, scale, bias: getattr(torch, name)(x * scale + bias, -1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-13)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def test_first_and_second_derivatives(real_device, name):
    mask = torch.tensor([True, True, False, True, True], device=real_device)

    def function(x, scale, bias):
        result = getattr(fusedops, name)(x, 1, scale=scale / 3, bias=bias, mask=mask)
        return result[:, mask] if name == "log_softmax" else result

    inputs = operands(real_device)
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda *a: f(*a).sin().sum(), argnums=(0, 1, 2)),
    "jacrev": lambda f: torch.func.jacrev(f, argnums=(0, 1, 2)),
    "jacfwd": lambda f: torch.func.jacfwd(f, argnums=(0, 1, 2)),
    "hessian": lambda f: torch.func.hessian(lambda *a: f(*a).sin().sum()),
    "jacfwd twice": lambda f: torch.func.jacfwd(torch.func.jacfwd(lambda *a: f(*a).sum(), 1), 1),
    "jacrev twice": lambda f: torch.func.jacrev(torch.func.jacrev(lambda *a: f(*a).sin().sum(), 1)),
    "vmap": lambda f: torch.vmap(f, (0, 0, None)),
    "vmap of bias": lambda f: torch.vmap(f, (None, None, 0)),
    "vmap of grad": lambda f: torch.vmap(
        torch.func.grad(lambda *a: f(*a).sin().sum(), (0, 2)), (0, 0, None)
    ),
    "grad of vmap": lambda f: torch.func.grad(
        lambda *a: torch.vmap(f, (0, 0, None))(*a).sin().sum()
    ),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("length", [5, 130])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(real_device, name, transform, length):
    inputs = [each.detach() / 3 for each in operands(real_device, length)]
    ours, theirs = (TRANSFORMS[transform](f)(*inputs) for f in ours_and_theirs(name))
    assert_same(ours, theirs)


def test_vmap_over_0d_then_backward(real_device, name):
    x = random(4, torch.float64, real_device)
    ours, theirs = (torch.vmap(lambda v, m=m: getattr(m, name)(v, 0))(x) for m in (fusedops, torch))
    assert_same(ours, theirs)
    assert_same(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


def test_forward_mode_keeps_special_values(real_device, name):
    x = torch.tensor([[1, 2, math.nan], [1, 2, 3]], dtype=torch.float64, device=real_device)
    mask = torch.tensor([[True, True, False], [False] * 3], device=real_device)
    with forward_ad.dual_level():
        dual = getattr(fusedops, name)(forward_ad.make_dual(x, torch.randn_like(x)), 1, mask=mask)
        result, tangent = forward_ad.unpack_dual(dual)
    assert_same(result, check(name, x, 1, mask=mask))
    assert tangent.isfinite().all() and (tangent[1] == 0).all()


def test_modes_see_kernels_and_no_composition(real_device, name):
    x = random((3, 200), device=real_device)
    kernel = "fusedops::" + name.removeprefix("log_")
    function = getattr(fusedops, name)
    for run in (
        lambda: function(x, 1).sum().backward(),
        lambda: torch.func.grad(lambda v: function(v, 1).sum())(x),
    ):
        with Recorder() as recorder:
            run()
        assert kernel in recorder.names and kernel + "_backward" in recorder.names
        assert not any(
            "exp" in each.partition("aten::")[2].replace("expand", "") for each in recorder.names
        )


def test_inference_mode(real_device, name):
    with torch.inference_mode():
        assert check(name, random((3, 5), device=real_device, grad=False), 1).is_inference()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(real_device, name, reentrant):
    ours, theirs = ours_and_theirs(name)
    inputs = operands(real_device, 130)
    checkpoint(ours, *inputs, use_reentrant=reentrant).sin().sum().backward()
    expected = torch.autograd.grad(theirs(*inputs).sin().sum(), inputs)
    assert_same([each.grad for each in inputs], list(expected))


def test_tensors_whose_memory_is_not_their_value(real_device, name):
    x = random((3, 5), torch.float64, real_device, grad=False)
    for lazy in (
        torch._neg_view(x),
        torch._efficientzerotensor((3, 5), dtype=x.dtype, device=real_device),
    ):
        assert_same(getattr(fusedops, name)(lazy, 1), getattr(torch, name)(lazy.clone(), 1))


def test_subclasses(real_device, name):
    class Tagged(torch.Tensor):
        pass

    x = random((3, 5), torch.float64, real_device, grad=False)
    function, expected = getattr(fusedops, name), getattr(torch, name)(x, 1)
    tagged, pair = function(x.as_subclass(Tagged), 1), function(TwoTensor(x, x.clone()), 1)
    assert type(tagged) is Tagged
    for result in (tagged.as_subclass(torch.Tensor), pair.b, function(torch.nn.Parameter(x), 1)):
        assert_same(result, expected)


def test_meta_and_fake(name):
    ours, theirs = ours_and_theirs(name)
    inputs = operands("meta")
    assert ours(*inputs).shape == theirs(*inputs).shape
    assert torch.autograd.grad(ours(*inputs).sum(), inputs)[1].shape == (3, 1)
    with torch._subclasses.FakeTensorMode():
        inputs = operands("cpu")
        assert ours(*inputs).shape == theirs(*inputs).shape


def test_autocast_gives_pytorchs_dtype(real_device, name):
    x = random((3, 5), torch.bfloat16, real_device)
    with torch.autocast(real_device, torch.bfloat16):
        expected = getattr(torch, name)(x, 1).dtype
        assert check(name, x, 1).dtype == getattr(fusedops, name)(x.detach(), 1).dtype == expected
    assert real_device == "cpu" or expected == torch.float32
