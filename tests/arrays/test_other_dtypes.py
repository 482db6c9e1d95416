"""bfloat16, scalars and `dtype=` on NumPy, CuPy and bare DLPack producers."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from oracle import OPERATORS
from other_arrays import NAMES, Foreign, assert_near, case_of, exactly

import fusedops

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
ONE_ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2e-6, "float64": 1e-14}
WITH_DTYPE = [*OPERATORS, "cross_entropy", "linear_cross_entropy"]


def assert_right(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, 1.01 * ONE_ROUNDING[result.dtype.name])


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_gives_what_tensors_do(xp, name):
    case = case_of(name, xp, bfloat16)
    results = case.run()
    assert_right(results, case.expected)
    dtypes = ["float32"] * 3 if "logprobs" in name else ["bfloat16", "float32"]
    assert [each.dtype.name for each in results] == dtypes[: len(results)]
    assert all(type(each) is xp.ndarray for each in results)
    outs = [xp.zeros((*each.shape, 2), each.dtype)[..., 1] for each in results]
    assert all(result is out for result, out in zip(case.run(outs), outs, strict=True))
    assert_right(outs, case.expected)


@pytest.mark.parametrize("name", WITH_DTYPE)
def test_bfloat16_as_dtype(xp, name):
    case = case_of(name, xp)
    for dtype in (bfloat16, np.dtype(bfloat16), "bfloat16"):
        results = case.run(dtype=dtype)
        assert results[0].dtype == bfloat16
        assert_right(results, case.expected)


def test_bfloat16_is_not_copied():
    x = np.random.default_rng(0).normal(size=(256, 2048)).astype(bfloat16)[::-1, ::2]
    expected = exactly(x).softmax(1)
    tracemalloc.start()
    fusedops.softmax(x, 1, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert_right([x], [expected])


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_logprobs"])
def test_a_bfloat16_head_from_another_producer(xp, name):
    case, device = case_of(name, xp, bfloat16), "cpu" if xp is np else "cuda"
    head = {
        key: Foreign(exactly(case.arrays[key]).to(device, torch.bfloat16))
        for key in ("input", "linear_weight", "linear_bias")
    }
    outs = [xp.zeros(each.shape, "float32") for each in case.expected]
    assert_right(case.run(outs, **head), case.expected)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtype", ONE_ROUNDING)
def test_scalars_keep_the_dtype(xp, name, dtype):
    x = case_of(name, xp, dtype).arrays["input"]
    for scalar in (0.1, 2, True, np.float64(0.1), np.float16(2), np.int8(2), np.True_, bfloat16(2)):
        result = getattr(fusedops, name)(x, 1, scale=scalar, bias=scalar)
        assert type(result) is xp.ndarray and result.dtype == dtype
        assert_right([result], [getattr(torch, name)((exactly(x) + 1) * float(scalar), 1)])


def test_a_scalar_bias_at_the_edges(xp):
    x = xp.zeros(4, "float32")
    assert fusedops.logsumexp(x[:1].reshape(()), 0, bias=np.float64(1)).dtype == "float32"
    assert fusedops.logsumexp(x, 0, bias=-math.inf).item() == -math.inf
    assert fusedops.softmax(x, 0, bias=1e39).tolist() == [0.25] * 4
    for wide in ({"dtype": "float64"}, {"out": xp.zeros(())}):
        result = fusedops.logsumexp(x, 0, bias=0.1, **wide)
        assert result.item() == pytest.approx(math.log(4) + 0.1, rel=1e-15, abs=0)
    with pytest.raises(TypeError, match="bias is of type str: expected a number or an array"):
        fusedops.softmax(x, 0, bias="1")
    with pytest.raises(TypeError, match="mask is of type bool"):
        fusedops.softmax(x, 0, mask=True)


def test_a_scalar_bias_beside_another_producer(xp):
    x = case_of("logsumexp", xp).arrays["input"]
    expected = (exactly(x) + 0.1).logsumexp(1)
    array = xp.zeros(len(x), "float32")
    tensor = torch.zeros(len(x), device="cpu" if xp is np else "cuda")
    for out in (array, tensor):
        fusedops.logsumexp(Foreign(x), 1, bias=0.1, out=out)
    assert_right([array, tensor.cpu().numpy()], [expected] * 2)
    bare = Foreign(xp.zeros_like(array))
    if xp is np:
        assert_right([fusedops.logsumexp(Foreign(x), 1, bias=0.1, out=bare).array], [expected])
    else:
        with pytest.raises(TypeError, match=r"bias is a number.*a CuPy array or a tensor as out="):
            fusedops.logsumexp(Foreign(x), 1, bias=0.1, out=bare)


@pytest.mark.parametrize("name", ["token_logprobs", "linear_token_logprobs"])
def test_a_numpy_scalar_as_a_temperature(xp, name):
    case = case_of(name, xp)
    expected = [exactly(each) for each in case.run(scale=xp.full((), 2, "float64"))]
    for scalar in (np.float32(2), bfloat16(2)):
        assert_right(case.run(scale=scalar), expected)


@pytest.mark.parametrize("name", WITH_DTYPE)
@pytest.mark.parametrize("dtype", ["banana", "f4,(", torch.float32, 3, object])
def test_a_dtype_that_is_none(name, dtype):
    with pytest.raises(TypeError, match=r"^dtype is .*: expected one of .*float32.*$"):
        case_of(name, np).run(dtype=dtype)
