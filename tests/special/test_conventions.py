"""fusedops.special beside the installed SciPy, on NumPy, CuPy and array-likes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fusedops import special

NAMES = ["logsumexp", "softmax", "log_softmax"]
INF, NAN = np.inf, np.nan
X = np.random.default_rng(0).normal(size=(3, 4, 5))


@pytest.fixture(scope="module")
def scipy():
    return pytest.importorskip("scipy.special")


def listed(results):
    return results if isinstance(results, tuple) else (results,)


def compare(scipy, name, *arguments, roundings=16, **options):
    """The same types, shapes, dtypes and values."""
    with np.errstate(all="ignore"):
        expected = listed(getattr(scipy, name)(*arguments, **options))
    found = listed(getattr(special, name)(*arguments, **options))
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        tolerance = roundings * np.finfo(theirs.dtype).eps
        atol = 0 if name == "softmax" else tolerance
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=atol, strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [None, 0, -1, np.int64(1), (), (1,), (2, 1), (0, -1)], ids=repr)
def test_axes(scipy, name, axis):
    for x in (X, np.asfortranarray(X), X[::-1, :, ::2], X + 3j * X[::-1]):
        compare(scipy, name, x, axis, roundings=64)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [*"bhilefdgFD", ">f4"])
def test_dtypes(scipy, name, dtype):
    compare(scipy, name, (X * 1.2).astype(dtype), 1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "x",
    [3, 2.5, 1j, np.float32(2), np.array(2.0), [1, 2], ((1.0, 2), (3, 4)), range(4)],
    ids=repr,
)
@pytest.mark.parametrize("axis", [None, 0, ()], ids=repr)
def test_array_likes(scipy, name, x, axis):
    compare(scipy, name, x, axis)


@pytest.mark.parametrize("name", NAMES)
def test_pandas(scipy, name):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"count": [1, 2, 5], "score": [0.5, -1.0, 2.0]})
    for x in (frame, frame["count"], frame["score"].astype("Float64"), frame.index):
        for axis in (None, 0):
            compare(scipy, name, x, axis)
    compare(scipy, "logsumexp", frame["score"], b=frame["count"])


def test_jax_arrays_give_numpy_results(scipy):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.asarray(X, "float32")
        for name in NAMES:
            compare(scipy, name, x, 1)
        with pytest.raises(jax.errors.TracerArrayConversionError):
            jax.jit(special.logsumexp)(x)


@pytest.mark.parametrize("a", [2, 0.5, [1, 2], np.float16([1, 2]), np.float32([1, 2])], ids=repr)
@pytest.mark.parametrize(
    "b",
    [-2, 0.5, 1j, True, np.float64(2), [True, False], np.int8([3, -1]), np.longdouble([3, -1])],
    ids=repr,
)
def test_promotion_with_weights(scipy, a, b):
    for return_sign in (False, True):
        compare(scipy, "logsumexp", a, b=b, return_sign=return_sign)


@settings(max_examples=150)
@given(st.data())
def test_drawn_weights(scipy, data):
    shapes = data.draw(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=5))
    axes = arrays.valid_tuple_axes(len(shapes.result_shape))
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    a, b = [random.normal(size=shape) for shape in shapes.input_shapes]
    b = np.where(abs(b) < 0.3, 0, b) * data.draw(st.sampled_from([1, 1, 1 + 2j]))
    options = data.draw(st.none() | axes), b, data.draw(st.booleans()), data.draw(st.booleans())
    compare(scipy, "logsumexp", a, *options, roundings=1e4)  # the sums may cancel


@pytest.mark.parametrize("dtype", "dg")
def test_special_values(scipy, dtype):
    values = [-INF, -1.0, INF, NAN]
    pairs = np.array([[first, second] for first in values for second in values], dtype)
    for name in NAMES:
        compare(scipy, name, pairs, 1)
    for b in (None, [1, -1], [-2, -1]):
        for return_sign in (False, True):
            compare(scipy, "logsumexp", pairs, 1, b, return_sign=return_sign)
    for axis in (0, 1):
        compare(scipy, "logsumexp", np.zeros((0, 3), dtype), axis, return_sign=True)


@pytest.mark.parametrize("dtype", "dgD")
def test_a_weight_of_zero_and_small_terms(dtype):
    a = np.array([0, -40, INF, NAN], dtype)
    assert special.logsumexp(a, b=[1, 3, 0, 0]) == pytest.approx(3 * np.exp(-40), rel=1e-14, abs=0)
    assert special.logsumexp(a, b=0) == -INF


def test_a_phase_is_above_minus_pi(scipy):
    compare(scipy, "logsumexp", [[-np.pi * 1j], [np.pi * 1j], [4j]], 1)


def test_results_are_of_the_same_library(xp):
    a, b = X.astype("float32"), np.int8([2, -1, 0, 3, 1])
    total = (b * np.exp(a.astype(float))).sum((0, 2))
    found = [
        *special.logsumexp(xp.asarray(a), (0, 2), b.tolist(), return_sign=True),
        *special.logsumexp(a, (0, 2), xp.asarray(b), return_sign=True),
        special.logsumexp(xp.asarray(a), b=2),
        special.logsumexp(xp.asarray(a + 0j), (0, 2), xp.asarray(b)).real,
        special.softmax(xp.asarray(a), (0, 2)),
        special.log_softmax(xp.asarray(b, "int32")),
    ]
    expected = [
        *[np.log(abs(total)), np.sign(total)] * 2,
        np.log(2 * np.exp(X).sum()),
        np.log(abs(total)),
        np.exp(X) / np.exp(X).sum((0, 2), keepdims=True),
        b - np.log(np.exp(b.astype(float)).sum()),
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, (xp.ndarray, xp.generic))
        np.testing.assert_allclose(ours.tolist(), theirs, rtol=1e-5)


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    a = X.astype(bfloat16)
    for b in (2, np.full(5, 2, bfloat16)):
        logs = special.logsumexp(a, 2, b)
        assert logs.dtype == bfloat16
        expected = np.log(2 * np.exp(a.astype(float)).sum(2))
        np.testing.assert_allclose(logs.astype(float), expected, rtol=2**-8)
    assert special.log_softmax(a).dtype == bfloat16


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("kind", "message", "options"),
    [
        (IndexError, "axis is 3, which is out of range", {"axis": 3}),
        (ValueError, "axis names 0 more than once", {"axis": (0, -3)}),
        (TypeError, "axis is of type float", {"axis": 1.0}),
        (ValueError, r"b has shape \[2\]", {"b": [1, 2]}),
        (TypeError, "b (has dtype|can't be made a tensor)", {"b": ["one"]}),
    ],
)
def test_bad_input(convert, kind, message, options):
    with pytest.raises(kind, match=f"^{message}"):
        special.logsumexp(convert(X), **options)


def test_errors_have_numpys_types():
    with pytest.raises(np.exceptions.AxisError):
        special.softmax(X, -4)
    with pytest.raises(TypeError, match="x has dtype object: expected numbers"):
        special.softmax(None)


def test_it_imports_neither_scipy_nor_pytorch():
    program = """import sys, fusedops.special as special
assert "numpy" not in sys.modules
print(special.logsumexp([0, 0], b=[3, -2]), {"scipy", "torch"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0.0 set()\n"
