"""Bad arguments to the operators on logits, other spellings, and arrays of other kinds."""

import math

import numpy as np
import pytest
import torch
from other_arrays import Foreign
from token_oracle import loss_of, stats_of
from torch.nn import functional

import fusedops

X, T = torch.arange(12.0).view(3, 4).sin(), torch.tensor([0, 3, 1])
W = torch.arange(20.0).view(5, 4).cos()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": T[:2]}, r"target has shape \[2\]: expected \[3\]"),
        ({"target": T[:, None]}, "target has shape"),
        ({"target": T[0]}, "target has shape"),
        ({"input": X[0], "target": T[:2]}, "target has shape"),
        ({"input": X[:, :, None], "target": T}, "target has shape"),
        ({"input": X[:, :, None], "target": T[:2, None]}, "target has shape"),
        ({"input": X[:, :, None], "target": T.expand(3, 3)}, "target has shape"),
        ({"target": T.float()}, "target has dtype torch.float32: expected integers"),
        ({"target": T.bool()}, "target has dtype"),
        ({"target": X.long()}, "target has shape"),
        ({"target": T.tolist()}, "target is of type list"),
        ({"target": T + 1}, r"target\[1\] is 4, which is out of bounds: expected 0 to 3"),
        ({"target": -T}, r"target\[1\] is -3"),
        ({"target": X, "ignore_index": 1}, "ignore_index is 1"),
        ({"input": X.long()}, "dtype torch.int64"),
        ({"input": X.cfloat()}, "dtype torch.complex64"),
        ({"weight": torch.ones(3)}, r"weight has shape \[3\]: expected \[4\]"),
        ({"weight": torch.ones(4, requires_grad=True)}, "weight requires grad"),
        ({"reduction": "average"}, "reduction is 'average'"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"ignore_index": 1.0}, "ignore_index is of type float"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_pytorchs_type(arguments, message):
    arguments = {"input": X, "target": T, **arguments}
    with pytest.raises(Exception) as theirs:
        functional.cross_entropy(**arguments)
    with pytest.raises(Exception, match=message) as ours:
        fusedops.cross_entropy(**arguments)
    assert "\n" not in str(ours.value)
    # NotImplementedError is a RuntimeError, and PyTorch moves between them.
    assert ours.type is theirs.type or {ours.type, theirs.type} == {
        RuntimeError,
        NotImplementedError,
    }


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("ignored", [-100, 0, 9])
@pytest.mark.parametrize("stray", [-1, 4])
def test_a_stray_target_is_found_among_ignored_ones(dtype, ignored, stray):
    target = torch.tensor([ignored, 1, ignored, stray, ignored, 2], dtype=dtype)
    with pytest.raises(IndexError, match=rf"target\[3\] is {stray},"):
        fusedops.cross_entropy(X.repeat(2, 1), target, ignore_index=ignored)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("cross_entropy", (X, T), {"softcap": 0}, ValueError, "softcap is 0.0"),
        ("cross_entropy", (X, T), {"z_loss": math.nan}, ValueError, "z_loss is nan"),
        ("cross_entropy", (X, T), {"scale": X}, RuntimeError, "scale has shape .*one element"),
        ("cross_entropy", (X, T), {"scale": "1"}, TypeError, "scale is of type str"),
        ("cross_entropy", (X, T), {"label_smoothing": -0.1}, RuntimeError, "expected 0 to 1"),
        ("cross_entropy", (X, T), {"ignore_index": 2**70}, ValueError, "64 bits"),
        ("cross_entropy", (X, T), {"dtype": torch.int32}, NotImplementedError, "dtype is"),
        ("cross_entropy", (X, T), {"out": torch.ones(2)}, RuntimeError, "out has shape"),
        ("cross_entropy", ([1.0], T), {}, TypeError, "input is of type list"),
        ("token_logprobs", (X, T[:2]), {}, RuntimeError, "index has shape"),
        ("token_logprobs", (X, T.expand(3, 3, 3)), {}, RuntimeError, "index has shape"),
        ("token_logprobs", (X, X), {}, RuntimeError, "index has dtype"),
        ("token_logprobs", (X, T.expand(3, 3) + 1), {}, IndexError, r"index\[0, 1\] is 4"),
        ("token_logprobs", (X, T * 0 - 100), {}, IndexError, "is -100"),
        ("token_logprobs", (X, T), {"scale": X}, RuntimeError, "scale has shape"),
        ("token_logprobs", (X, T), {"scale": "2"}, TypeError, "scale is of type str"),
        ("token_logprobs", (X, T), {"entropy": 1}, TypeError, "entropy is of type int"),
        ("token_logprobs", (X, T), {"out": X}, TypeError, "expected a tuple of 2"),
        ("linear_cross_entropy", (X, W.T, T), {}, RuntimeError, r"expected \[classes, 4\]"),
        ("linear_cross_entropy", (X[0, 0], W, T), {}, RuntimeError, "input has no dims"),
        ("linear_cross_entropy", (X, W.double(), T), {}, RuntimeError, "linear_weight has dtype"),
        ("linear_cross_entropy", (X, W.numpy(), T), {}, TypeError, "linear_weight is of type"),
        ("linear_cross_entropy", (X, W, T[:2]), {}, ValueError, "target has shape"),
        ("linear_cross_entropy", (X, W, T + 2), {}, IndexError, r"target\[1\] is 5"),
        ("linear_cross_entropy", (X, W, T), {"linear_bias": X[0]}, RuntimeError, "linear_bias"),
        ("linear_cross_entropy", (X, W, T), {"max_workspace_bytes": 99}, ValueError, "least 256"),
        ("linear_token_logprobs", (X, W, T), {"max_workspace_bytes": 1e9}, TypeError, "an int"),
        ("linear_token_logprobs", (X.numpy(), W.numpy().T, T.numpy()), {}, RuntimeError, "shape"),
        ("cross_entropy", (X.numpy(), T.numpy() / 1), {}, RuntimeError, "target has dtype float64"),
        ("cross_entropy", (X.numpy(), T.numpy() + 1), {}, IndexError, "out of bounds"),
        ("linear_cross_entropy", (Foreign(X), W, T), {}, TypeError, "as out="),
    ],
)
def test_errors(name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(fusedops, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("input", "target", "released"),
    [
        (X[0, 0], T[0], RuntimeError),
        (X[0, 0], T, RuntimeError),
        (X[0, 0], X[0, 0], RuntimeError),
        (X[0], T.new_zeros(4), ValueError),
        (X[0], X[0, :3], ValueError),
    ],
)
def test_errors_that_are_of_two_types(input, target, released):
    with pytest.raises(Exception) as theirs:
        functional.cross_entropy(input, target)
    with pytest.raises(theirs.type, match=r"input has no dims|target has shape") as ours:
        fusedops.cross_entropy(input, target)
    assert isinstance(ours.value, released)


INTEGERS = [torch.int8, torch.int16, torch.int32, torch.uint8, torch.uint16, torch.uint32]


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.uint64], ids=str)
def test_indices_of_any_integer_dtype(real_device, dtype):
    x, w, t = (each.to(real_device) for each in (X.double(), W.double(), T))
    logits, given = X.double() @ W.double().T, T.to(dtype).to(real_device)
    # Each of the last three is 3 once it has wrapped to some dtype.
    for ignored in (3, 3 - 2**8, 3 + 2**16, 3 + 2**32):
        options = {"ignore_index": ignored}

        def loss(v, options=options):
            return fusedops.cross_entropy(v, given, **options)

        losses = [
            loss(x @ w.T),
            torch.func.jvp(loss, (x @ w.T,), (x @ w.T,))[0],
            fusedops.linear_cross_entropy(x, w, given, skip_ignored=True, **options),
        ]
        expected = functional.cross_entropy(logits, T, **options).to(real_device)
        torch.testing.assert_close(losses, [expected] * 3, rtol=1e-12, atol=0)
    expected = (x @ w.T).log_softmax(1).gather(1, t[:, None])[:, 0]
    picked = fusedops.token_logprobs(x @ w.T, given), fusedops.linear_token_logprobs(x, w, given)
    torch.testing.assert_close([each[0] for each in picked], [expected] * 2, rtol=1e-12, atol=0)


def test_a_large_unsigned_target_is_not_the_ignored_one():
    for dtype, signed in [(torch.uint8, torch.int8), (torch.uint64, torch.int64)]:
        with pytest.raises(IndexError, match=r"target\[0\] is \d+"):
            fusedops.cross_entropy(X, torch.full((3,), -100, dtype=signed).view(dtype))


def test_check_targets_names_the_position_and_value(device):
    target = torch.tensor([[0, -100], [77, 1]], device=device)
    logits = torch.ones(2, 5, 2, device=device)
    with pytest.raises(IndexError, match=r"target\[1, 0\] is 77"):
        fusedops.cross_entropy(logits, target, check_targets=True)
    with pytest.raises(IndexError, match=r"target\[1, 0\] is 77"):
        fusedops.linear_cross_entropy(
            logits.mT, logits[0, :, :1].expand(5, 5), target, check_targets=True
        )
    loss = fusedops.cross_entropy(logits, target.clamp(max=4), check_targets=True)
    assert loss.item() == pytest.approx(math.log(5), rel=1e-6)


def test_pytorchs_other_spellings():
    def same(*arguments):
        ours, theirs = fusedops.cross_entropy(*arguments), functional.cross_entropy(*arguments)
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)

    same(X, T.to(torch.uint8))
    same(X[0], T[:1])
    for size_average, reduce in [(False, None), (None, False), (True, True)]:
        with pytest.warns(UserWarning, match="deprecated"):
            same(X, T, None, size_average, -100, reduce)


def test_out_and_a_scale_that_ends_in_one():
    out = torch.zeros(3, 6)[:, ::2].unbind(1)
    stats = fusedops.token_logprobs(X, T, scale=X[:, :1], entropy=True, out=out)
    assert all(a is b for a, b in zip(stats, out, strict=True))
    torch.testing.assert_close(list(out), stats_of(X, T, X[:, 0], entropy=True), rtol=1e-6, atol=0)


def assert_like(xp, arrays, expected):
    for array, wanted in zip(arrays, expected, strict=True):
        assert isinstance(array, xp.ndarray) and array.shape == wanted.shape
        np.testing.assert_allclose(array.tolist(), wanted.numpy(), rtol=2e-6)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_other_arrays(xp, reduction):
    input, weight, bias = torch.randn(2, 5, 4), torch.randn(67, 4) / 2, torch.randn(67)
    index = torch.randint(5, (2, 5))
    target, logits = index.masked_fill(index == 2, -100), functional.linear(input, weight, bias)
    x, w, b, i, t, z = (
        xp.asarray(each.numpy()) for each in (input, weight, bias, index, target, logits)
    )
    options = {"reduction": reduction, "label_smoothing": 0.1}
    expected = loss_of(logits.double(), target, bias.abs().double(), **options)
    options |= {"weight": abs(b), "check_targets": True}
    linear = {"linear_bias": b, "max_workspace_bytes": 1500}
    losses = [fusedops.cross_entropy(z.swapaxes(1, 2), t.astype("int16"), **options)]
    losses += [
        fusedops.linear_cross_entropy(x, w, t, skip_ignored=skip, **options, **linear)
        for skip in (False, True)
    ]
    assert_like(xp, losses, [expected] * 3)
    expected = stats_of(logits.double(), index, input[:, :1, 0].double(), entropy=True)
    options = {"scale": x[:, :1, 0], "entropy": True}
    assert_like(xp, fusedops.token_logprobs(z, i, **options), expected)
    assert_like(xp, fusedops.linear_token_logprobs(x, w, i, **options, **linear), expected)


def test_any_producer_with_out():
    x, w, t = map(Foreign, (X, W, T))
    loss, stats = np.zeros((), "float32"), np.zeros((2, 3), "float32")
    fusedops.cross_entropy(x, t, out=Foreign(loss))
    fusedops.token_logprobs(x, t, out=list(map(Foreign, stats)))
    assert_like(np, [loss, *stats], [loss_of(X, T), *stats_of(X, T)])
    assert fusedops.linear_cross_entropy(x, w, t, out=loss) is loss
    assert_like(np, [loss], [loss_of(X @ W.T, T)])
