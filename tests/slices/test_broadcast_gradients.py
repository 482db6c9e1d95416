"""The gradient of a broadcast operand is summed as it is made."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import broadcasting_to, layouts, random, relaid, shapes
from meters import peak_bytes
from oracle import DTYPES, OPERATORS, check
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops import _C, _plans

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def operands_of(device, dtype=F32, **shapes_by_name):
    return {name: random(shape, dtype, device) for name, shape in shapes_by_name.items()}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("operand", ["input", "scale", "bias"])
def test_every_pattern(device, name, operand):
    shape = (2, 5, 16)
    for own, dim in zip(
        itertools.product(*[(1, size) for size in shape]), itertools.cycle([2, 1, 0])
    ):
        other = "bias" if operand == "input" else "input"
        check(name, dim=dim, **operands_of(device, **{operand: own, other: shape}))


@pytest.mark.parametrize("name", OPERATORS)
@settings(max_examples=25)
@given(data=st.data())
def test_drawn_calls(device, name, data):
    shape = data.draw(shapes(max_elements=4000).filter(len))
    dtypes = st.sampled_from(data.draw(st.sampled_from([[BF16], [F32], DTYPES[:3], DTYPES])))
    is_dense = data.draw(st.booleans())

    def laid(values):
        return values if is_dense else relaid(values, **data.draw(layouts(values.ndim)))

    def operand(own):
        return laid(random(own, data.draw(dtypes), device, data.draw(st.integers(0, 3)) < 3))

    whole = data.draw(st.sampled_from(["input", "input", "bias"]))
    options = {whole: operand(shape), "scale": data.draw(st.sampled_from([None, -0.5]))}
    for each in ["input", *data.draw(st.sampled_from([["bias"], ["scale"], ["bias", "scale"]]))]:
        if each != whole:
            options[each] = operand(data.draw(broadcasting_to(shape)))
    if data.draw(st.booleans()):
        options["mask"] = laid(torch.rand(data.draw(broadcasting_to(shape)), device=device) < 0.8)
    dims = st.integers(0, len(shape) - 1)
    if name == "logsumexp":
        dims |= st.lists(dims, min_size=1, unique=True).map(tuple)
    check(name, dim=data.draw(dims), **options)


# Each way to share out lanes, totals and rounds.
PLANS = [
    {"splits": 1},
    {"splits": 3, "groups": 1},
    {"splits": 4, "groups": 2, "threads": 64},
    {"access": "general", "lanes": 8, "splits": 2},
    {"access": "general", "lanes": 64},
]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("length", "dtype"), [(24, BF16), (301, torch.float16), (264, F32), (9, F64)]
)
@pytest.mark.sanitize
def test_every_plan(kernel_device, name, length, dtype):
    shape = (2, 2, 5, length)
    operands = operands_of(kernel_device, dtype, input=shape, bias=(2, 1, length), scale=(2, 1, 1))
    mask = torch.rand(2, 1, 1, length, device=kernel_device) < 0.8
    for plan in PLANS:
        with _plans.forced(**plan):
            check(name, dim=3, mask=mask, **operands)
            assert (_plans.last()["splits"] > 1) == (
                plan.get("splits") != 1
            ) or "splits" not in plan


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("shape", [(2, 2056), (2100, 3), (35, 2100)])
@pytest.mark.sanitize
def test_long_sums_and_slices(device, name, shape):
    for dtype in (BF16, F32):
        check(name, dim=1, **operands_of(device, dtype, input=shape, bias=shape[1:]))
    check(name, dim=1, **operands_of(device, BF16, input=shape, scale=()))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dim", [0, 1])
def test_special_values(device, name, dim):
    """A masked NaN and an entry of no weight reach no sum."""
    x = torch.randn(8, 16)
    x[1, 2], x[4, 3], x[6] = math.nan, -math.inf, math.inf
    mask = torch.ones(8, 16, dtype=torch.bool)
    mask[1, 2] = mask[6] = mask[:, 9] = False
    x[4, 3] = -1e30 if name == "log_softmax" else x[4, 3]
    scale = (torch.rand(8, 1) + 0.5).to(device).requires_grad_()
    bias = random((16,), device=device)
    check(name, x.to(device).requires_grad_(), dim, scale=scale, bias=bias, mask=mask.to(device))


@pytest.mark.parametrize("scale", [None, 0.3, "tensor"])
@pytest.mark.parametrize("shape", [(40, 24, 1), (40, 24, 40)])
def test_large_scores_meet_their_own_maximum(device, shape, scale):
    """Rounded otherwise than in forward, they would be off by far more than exp can take."""
    x = (1e9 * torch.randn(shape)).to(device)
    bias = (1e9 * torch.randn(24, 40)).to(device).requires_grad_()
    scale = torch.rand(24, 1, device=device) if scale == "tensor" else scale
    (gradient,) = torch.autograd.grad(fusedops.logsumexp(x, 1, scale=scale, bias=bias).sum(), bias)
    assert gradient.sum(0).tolist() == [40] * 40


def test_a_confident_loss_keeps_its_gradient(device):
    x = torch.zeros(4, 8, device=device)
    bias = torch.tensor([20.0] + [0] * 7, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(fusedops.log_softmax(x, 1, bias=bias)[:, 0].sum(), bias)
    assert gradient[0].item() == pytest.approx(4 * 7 * math.exp(-20), rel=1e-4)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_a_sum_of_nothing_is_zero(real_device, name, shape):
    check(name, dim=1, **operands_of(real_device, input=shape, bias=shape[1:], scale=(shape[0], 1)))


def crf(device, rows, depth, columns, dtype=F32, batch=()):
    return operands_of(
        device, dtype, input=(*batch, rows, depth, 1), bias=(*batch, 1, depth, columns)
    )


def check_product(operands, dim=-2, forward=True, **options):
    """Also that the product's kernels ran. They alone have neither a strategy nor lanes."""

    def upstream_like(result):
        assert not forward or _plans.last()["strategy"] is None
        return torch.randn_like(result)

    with _plans.forced(multiprocessors=1):
        check("logsumexp", dim=dim, upstream_like=upstream_like, **operands, **options)
        assert _plans.last()["lanes"] == 0


@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        ((100, 9, 9), ()),
        ((44, 45, 45), ()),
        ((33, 70, 131), ()),
        ((300, 2, 128), ()),
        ((7, 13, 150), ()),
        ((16, 16, 16), (2, 3)),
    ],
)
@pytest.mark.parametrize("plan", [{}, {"splits": 1, "groups": 1}, {"splits": 3, "groups": 2}])
@pytest.mark.sanitize
def test_products(kernel_device, sizes, batch, plan):
    with _plans.forced(**plan):
        check_product(crf(kernel_device, *sizes, batch=batch), forward=not plan and not batch)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (torch.float16, F32), (F32, BF16)], ids=str)
@pytest.mark.sanitize
def test_products_of_any_layout(kernel_device, dtypes):
    left, right = (
        random(shape, dtype, kernel_device)
        for shape, dtype in zip([(60, 1, 21), (30, 21)], dtypes, strict=True)
    )
    check_product({"input": left, "bias": right}, -1, scale=-0.5)
    check_product({"input": relaid(right, (1, 0)), "bias": relaid(left, (2, 1, 0), offset=1)}, -1)
    check_product({"input": left.detach(), "bias": right}, -1, dtype=F32)
    check_product(
        {"input": relaid(left, steps=(1, 1, 2)), "bias": right.detach()}, -1, keepdim=True
    )


def test_products_with_special_values(device):
    operands = crf(device, 32, 19, 30)
    with torch.no_grad():
        left, right = operands["input"], operands["bias"]
        left[1], left[2, 3], right[:, :, 4], right[:, 5:9, 6] = [-math.inf] * 4
    with _plans.forced(multiprocessors=1):
        check("logsumexp", dim=1, **operands)
        for value in (math.inf, math.nan):
            left.detach()[7, 2] = value
            lse = check("logsumexp", left.detach(), 1, bias=right.detach())
            (gradient,) = torch.autograd.grad(
                fusedops.logsumexp(left, 1, bias=right), left, torch.ones_like(lse)
            )
            assert gradient.isnan().any(1).flatten().nonzero().tolist() == [[7]]


def test_products_keep_small_terms(device):
    left = torch.full((32, 40, 1), -30.0).scatter_(1, torch.arange(32).view(32, 1, 1), 0)
    with _plans.forced(multiprocessors=1):
        lse = fusedops.logsumexp(left.to(device), 1, bias=torch.zeros(40, 64, device=device))
    torch.testing.assert_close(lse, torch.full_like(lse, 39 * math.exp(-30)), rtol=1e-5, atol=0)


def test_what_only_looks_like_a_product(device):
    """An expanded view's gradient is no sum, and a factor may be shared by a batch."""
    operands = crf(device, 12, 9, 10)
    expanded = operands["input"].detach().expand(12, 9, 10).requires_grad_()
    check("logsumexp", expanded, 1, bias=operands["bias"])
    check(
        "logsumexp",
        relaid(random((3, 12, 9, 1), device=device), pads=(1,) * 4),
        2,
        bias=operands["bias"],
    )
    check("logsumexp", dim=1, mask=torch.rand(9, 10, device=device) < 0.7, **operands)


def function_of(name, module):
    if module is fusedops:
        return lambda x, scale, bias: getattr(fusedops, name)(x, -1, scale=scale, bias=bias)
    return lambda x, scale, bias: getattr(torch, name)(x * scale + bias, -1)


@pytest.mark.parametrize("name", OPERATORS)
def test_transforms_and_second_derivatives(real_device, name):
    x, scale, bias = operands_of(real_device, F64, x=(3, 1, 4), s=(2, 1), b=(2, 4)).values()
    ours, theirs = function_of(name, fusedops), function_of(name, torch)
    assert torch.autograd.gradcheck(ours, (x, scale, bias), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, (x, scale, bias))

    def transformed(function):
        gradients = torch.func.grad(lambda *args: function(*args).sin().sum(), (0, 1, 2))
        each = torch.func.vmap(gradients, (None, None, 0))(x, scale, bias)
        return each, torch.func.jacrev(gradients, 1)(x, scale, bias)

    torch.testing.assert_close(transformed(ours), transformed(theirs), rtol=1e-9, atol=1e-12)


def test_opcheck(real_device):
    x, scale, bias = operands_of(real_device, x=(3, 7), s=(3, 1), b=(7,)).values()
    wanted = ([], [1], [0], F32, None, F32)
    ops, upstream = torch.ops.fusedops, torch.randn_like(x)
    torch.library.opcheck(
        ops.logsumexp_backward_sums, (x, scale, 1.0, bias, None, [1], None, upstream[:, 0], *wanted)
    )
    torch.library.opcheck(
        ops.softmax_backward_sums,
        (x.detach().softmax(1), False, None, scale, 1.0, None, [1], upstream, *wanted),
    )


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in [] if function.is_view else torch.utils._pytree.tree_leaves(result):
            self.elements = max(self.elements, each.numel() if torch.is_tensor(each) else 0)
        return result


@pytest.mark.parametrize("name", OPERATORS)
def test_backward_makes_nothing_of_the_broadcast_size(real_device, name):
    operands = crf(real_device, 20, 20, 20) | {"scale": random((), device=real_device)}
    result = getattr(fusedops, name)(dim=1, **operands)
    upstream = torch.randn_like(result)
    with LargestResult() as largest:
        torch.autograd.grad(result, list(operands.values()), upstream)
    assert largest.elements == 400


def test_the_bits_do_not_depend_on_the_threads():
    x, bias = operands_of("cpu", x=(600, 700), b=(700,)).values()
    result, found, before = fusedops.softmax(x, 1, bias=bias), [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found += torch.autograd.grad(result, bias, x.detach(), retain_graph=True)
    torch.set_num_threads(before)
    assert torch.equal(*found)


def test_the_binding_checks_what_it_writes():
    x, stats, row = torch.ones(2, 3), torch.ones(2, 2), torch.ones(2)
    arguments = (None, None, x, None, 1.0, None, None, [1], stats, row, None, None)
    with pytest.raises(
        RuntimeError, match=r"^bias's gradient has shape \[2, 2\]: expected \[2, 3\]"
    ):
        _C.logsumexp_backward_sums(*arguments, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match=r"^bias's gradient overlaps input"):
        _C.logsumexp_backward_sums(*arguments, x[:1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("logsumexp", F32, {"input": (1000, 256, 1), "bias": (256, 256)}),
        ("softmax", BF16, {"input": (32, 1024, 2048), "bias": (1024, 1), "scale": (32, 1, 1)}),
        ("log_softmax", BF16, {"input": (65536, 1001), "bias": (1001,)}),
    ],
)
def test_large_sums_repeat_their_bits_in_little_memory(name, dtype, sizes):
    operands = operands_of("cuda", dtype, **sizes)
    result = getattr(fusedops, name)(dim=1, **operands)
    upstream, found = torch.randn_like(result), []

    def backward():
        found.append(
            torch.autograd.grad(result, list(operands.values()), upstream, retain_graph=True)
        )

    assert peak_bytes(backward) < operands["input"].nbytes + (32 << 20)
    for _ in range(3):
        backward()
        assert all(map(torch.equal, found[0], found.pop()))
