"""Signatures, result types, out=, and what bad input is told."""

import itertools

import pytest
import torch
from inputs import random
from oracle import OPERATORS, check

import fusedops

every_operator = pytest.mark.parametrize(
    "operator", [getattr(fusedops, name) for name in OPERATORS]
)


def test_spellings(real_device):
    x = random((3, 4, 5), device=real_device, grad=False)
    expected = check("logsumexp", x, (0, 2), keepdim=True)
    assert torch.equal(fusedops.logsumexp(x, axis=[2, 0], keepdims=True), expected)
    assert torch.equal(fusedops.logsumexp(input=x, dim=(-1, 0), keepdim=True), expected)
    assert torch.equal(fusedops.logsumexp(x, ()), check("logsumexp", x, (0, 1, 2)))
    assert torch.equal(fusedops.softmax(x, axis=torch.tensor(1)), check("softmax", x, 1))
    assert fusedops.log_softmax(x, 1, torch.float64).dtype == torch.float64


@every_operator
def test_results_are_fresh_and_contiguous(real_device, operator):
    x = random((3, 4, 5), device=real_device, grad=False).permute(2, 0, 1)
    first, second = operator(x, 1), operator(x, 1, scale=1.0)
    assert first.is_contiguous() and second.is_contiguous()
    assert first.data_ptr() != operator(x, 1).data_ptr()
    assert first.resize_(1000).numel() == 1000


@every_operator
def test_dtype_follows_promotion(real_device, operator):
    x = random((3, 4), torch.bfloat16, real_device)
    for other in (torch.ones(4), torch.ones(()), torch.ones(4).half(), torch.ones(4).long()):
        other = other.to(real_device)
        assert operator(x, 1, bias=other).dtype == (x + other).dtype
        assert operator(x, 1, scale=other).dtype == (x * other).dtype


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64])
def test_logsumexp_without_a_kernel(real_device, dtype):
    x = (torch.randn(3, 4, dtype=torch.complex64) if dtype.is_complex else 3 * torch.rand(3, 4)).to(
        real_device, dtype
    )
    torch.testing.assert_close(fusedops.logsumexp(x, 1), torch.logsumexp(x, 1), rtol=1e-5, atol=0)


def test_softmax_of_integers_needs_a_dtype(real_device):
    x = torch.arange(4, device=real_device)
    expected = torch.softmax(x, 0, torch.float32)
    torch.testing.assert_close(fusedops.softmax(x, 0, torch.float32), expected, rtol=1e-6, atol=0)
    with pytest.raises(NotImplementedError, match=r"input has dtype torch\.int64"):
        fusedops.softmax(x, 0)


X = torch.ones(3, 4)
BAD_CALLS = [
    (TypeError, "input is of type list", {"input": [1.0]}),
    (TypeError, "dim is of type float", {"dim": 1.0}),
    (TypeError, "dim is of type bool", {"dim": True}),
    (TypeError, "dim is of type NoneType", {"dim": None}),
    (TypeError, "dim and axis", {"axis": 0}),
    (IndexError, "dim is 2, .* expected -2 to 1", {"dim": 2}),
    (IndexError, "dim is -3", {"dim": -3}),
    (IndexError, "dim is 1" + "0" * 30, {"dim": 10**30}),
    (TypeError, "scale is of type str", {"scale": "2"}),
    (TypeError, "bias is of type str", {"bias": "1"}),
    (TypeError, "bias is of type complex", {"bias": 1j}),
    (TypeError, "dtype is of type str", {"dtype": "float32"}),
    (RuntimeError, r"dtype is torch\.int32", {"dtype": torch.int32}),
    (RuntimeError, r"bias has shape \[3\]: .* \[3, 4\]", {"bias": torch.ones(3)}),
    (RuntimeError, r"scale has shape \[2, 1\]", {"scale": torch.ones(2, 1)}),
    (RuntimeError, r"mask has shape \[5\]", {"mask": torch.ones(5).bool()}),
    (RuntimeError, r"mask has dtype torch\.float32", {"mask": X}),
    (RuntimeError, "bias is on meta: expected cpu", {"bias": X.to("meta")}),
    (RuntimeError, r"input has layout torch\.sparse_coo", {"input": X.to_sparse()}),
    (RuntimeError, "input has 65 dims", {"input": torch.ones((1,) * 65)}),
    (RuntimeError, r"out has shape \[7\]", {"out": torch.ones(7)}),
    (RuntimeError, r"out has dtype torch\.int64", {"out": X.long()}),
    (RuntimeError, r"out has dtype torch\.float32", {"out": X.clone(), "dtype": torch.float16}),
    (RuntimeError, "requires grad", {"input": X.clone().requires_grad_(), "out": X.clone()}),
    (TypeError, "out is of type list", {"out": []}),
]


@every_operator
@pytest.mark.parametrize(("kind", "message", "arguments"), BAD_CALLS)
def test_bad_input(operator, kind, message, arguments):
    operator(X, 1)  # so that the shortcut in C is bound, and must decline
    with pytest.raises(kind, match=message) as raised:
        operator(**{"input": X, "dim": 1, **arguments})
    assert "\n" not in str(raised.value) and "expected" in str(raised.value)


def test_bad_dims():
    with pytest.raises(RuntimeError, match="dim names 0 more than once"):
        fusedops.logsumexp(X, (0, -2))
    with pytest.raises(TypeError, match="keepdim is of type int"):
        fusedops.logsumexp(X, 0, 1)
    with pytest.raises(TypeError, match="dim is missing"):
        fusedops.logsumexp(X)
    with pytest.raises(TypeError, match="dim is of type tuple"):
        fusedops.softmax(X, (0,))


def test_registered_operators_check_their_own_arguments():
    fusedops.softmax(X, 1)
    with pytest.raises(RuntimeError, match=r"upstream has shape \[2\]: expected \[3\]"):
        torch.ops.fusedops.logsumexp_backward(
            X, None, 1.0, None, None, [1], None, X[0, :2], None, 1.0, X.dtype
        )
    with pytest.raises(RuntimeError, match="mask has an unsupported dtype"):
        torch.ops.fusedops.softmax(X, None, 1.0, None, X, [1], False, X.dtype)


@pytest.mark.parametrize("shape", [(5, 7), (3, 5000)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_out_may_be_the_input(device, name, shape):
    for dim in (0, 1):
        x = random(shape, device=device, grad=False)
        expected = check(name, x, dim)
        assert torch.equal(getattr(fusedops, name)(x, dim, out=x), expected)


def test_overlap_is_refused_exactly_when_memory_is_shared(real_device):
    buffer = torch.randn(64, device=real_device)
    addresses = torch.arange(64)
    views = [
        ((2, 3), s, o)
        for s in [(3, 1), (1, 2), (6, 2), (9, 3), (2, 3), (2, 1), (0, 1)]
        for o in (0, 1, 5, 20)
    ]
    for read, written in itertools.product(views, views):
        reads, writes = (addresses.as_strided(*view).flatten().tolist() for view in (read, written))
        clashes = len(set(writes)) < 6 or (reads != writes and set(reads) & set(writes))
        before = buffer.normal_().clone()
        if clashes:
            with pytest.raises(RuntimeError, match=r"out (overlaps input|has elements that share)"):
                fusedops.softmax(buffer.as_strided(*read), 1, out=buffer.as_strided(*written))
            assert torch.equal(buffer, before)
        else:
            result = fusedops.softmax(buffer.as_strided(*read), 1, out=buffer.as_strided(*written))
            expected = torch.softmax(before.as_strided(*read), 1)
            torch.testing.assert_close(result, expected, rtol=1e-6, atol=0)


def test_logsumexp_refuses_to_write_into_its_operands(real_device):
    x, bias = torch.ones(3, 3, device=real_device), torch.ones(3, device=real_device)
    with pytest.raises(RuntimeError, match="out overlaps input"):
        fusedops.logsumexp(x, 0, out=x[0])
    with pytest.raises(RuntimeError, match="out overlaps bias"):
        fusedops.logsumexp(x, 0, bias=bias, out=bias)


@every_operator
def test_empty_out_is_resized(real_device, operator):
    x = random((3, 4), device=real_device, grad=False)
    assert torch.equal(operator(x, 1, out=x.new_empty(0)), operator(x, 1))


def test_writing_out_is_seen_by_autograd(real_device):
    weight, saved = random(4, device=real_device), torch.ones(4, device=real_device)
    loss = (weight * saved).sum()
    fusedops.logsumexp(torch.ones(3, 4, device=real_device), 0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
