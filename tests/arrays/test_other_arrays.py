"""NumPy, CuPy and bare DLPack producers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from oracle import OPERATORS, check
from other_arrays import Foreign

import fusedops

every_name = pytest.mark.parametrize("name", OPERATORS)


def values(*shape):
    return np.random.default_rng(0).normal(size=shape)


def as_tensor(array):
    return torch.tensor(np.array(array.get() if hasattr(array, "get") else array).copy())


def assert_matches(name, result, array, dim, **options):
    options = {key: as_tensor(v) if hasattr(v, "shape") else v for key, v in options.items()}
    got = as_tensor(result)
    expected = check(name, as_tensor(array), dim, dtype=got.dtype, **options)
    torch.testing.assert_close(got, expected, rtol=32 * torch.finfo(got.dtype).eps, atol=0)


@every_name
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_results_are_of_the_same_kind(xp, name, dtype):
    x = xp.asarray(values(6, 40), dtype)[::-1, ::-2]
    options = {"scale": 0.5, "bias": x[0], "mask": xp.asarray(values(20) < 1)}
    for given in ({}, options):
        result = getattr(fusedops, name)(x, axis=1, **given)
        assert type(result) is xp.ndarray and result.dtype == dtype
        assert_matches(name, result, x, 1, **given)


def test_dtypes(xp):
    x = xp.arange(6).reshape(2, 3)
    assert fusedops.logsumexp(x, 1).dtype == "float64"
    assert fusedops.softmax(x.astype("float16"), 1, xp.float32).dtype == "float32"
    assert fusedops.logsumexp(x, (0, 1), keepdims=True).shape == (1, 1)
    assert_matches("logsumexp", fusedops.logsumexp(x, 1), x.astype("float64"), 1)


def test_a_slice_long_enough_to_need_workspace(xp):
    x = xp.asarray(values(3_000_000), "float32")
    assert_matches("logsumexp", fusedops.logsumexp(x, 0), x, 0)
    out = xp.empty((), "float32")
    fusedops.logsumexp(Foreign(x), 0, out=Foreign(out))
    assert_matches("logsumexp", out, x, 0)


def test_unusual_numpy_memory():
    x = values(4, 5)
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float64).reshape(x.shape)
    shifted[:] = x
    record = np.zeros(x.shape, [("tag", "u1"), ("value", "f8")])
    record["value"] = x
    for array in (shifted, record["value"], x.astype(">f8"), np.broadcast_to(x, x.shape)):
        assert np.array_equal(fusedops.softmax(array, 1), fusedops.softmax(x, 1))


@every_name
def test_any_producer_works_with_out(xp, name):
    x = xp.asarray(values(4, 5))
    out = Foreign(xp.empty_like(getattr(fusedops, name)(x, 1)))
    assert getattr(fusedops, name)(Foreign(x), 1, out=out) is out
    assert_matches(name, out.array, x, 1)
    with pytest.raises(TypeError, match="expected out="):
        getattr(fusedops, name)(Foreign(x), 1)


def test_bad_arrays():
    x = values(4, 5)
    for kind, message, arguments in [
        (RuntimeError, "out is read-only", {"out": np.broadcast_to(x.copy(), x.shape)}),
        (RuntimeError, "out overlaps input", {"out": x[::-1]}),
        (RuntimeError, "out has dtype int64", {"out": np.zeros(x.shape, "int64")}),
        (RuntimeError, r"out has shape \[5\]", {"out": np.zeros(5)}),
        (RuntimeError, "mask has dtype float64", {"mask": x}),
        (TypeError, "bias has dtype complex128", {"bias": x + 1j}),
        (TypeError, "bias is a masked array", {"bias": np.ma.masked_less(x, 0)}),
        (TypeError, "dtype is int32", {"dtype": np.int32}),
        (
            RuntimeError,
            "bias is a tensor that requires grad",
            {"bias": torch.ones(5, requires_grad=True)},
        ),
    ]:
        with pytest.raises(kind, match=message):
            fusedops.softmax(x, 1, **arguments)


@pytest.mark.gpu
def test_cupy_stream_and_device():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.zeros((4, 8), "float32"), cupy.zeros(8, "float32")
        fusedops.logsumexp(x, 0)
        stream.begin_capture()
        fusedops.logsumexp(x, 0, out=out)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch(stream)
        assert_matches("logsumexp", out, x, 0)
    with pytest.raises(RuntimeError, match="bias is on cpu: expected cuda:0"):
        fusedops.logsumexp(x, 0, bias=values(8))


def test_import_loads_no_framework():
    program = """
import sys, fusedops
print([name for name in ("torch", "numpy", "cupy") if name in sys.modules])
print("libcuda.so" in open("/proc/self/maps").read())
import numpy
fusedops.logsumexp(numpy.ones(3), 0)
print("torch" in sys.modules)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\nFalse\nFalse\n"
    )
