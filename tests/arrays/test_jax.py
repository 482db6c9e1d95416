"""JAX's arrays, which are immutable and can be deleted under a reader."""

import os
import re

import numpy as np
import pytest
import torch
from other_arrays import NAMES, assert_near, case_of

import fusedops

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # test processes share the card


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def to_jax(jax, xp):
    try:
        device = jax.devices("cpu" if xp is np else "gpu")[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    return lambda array: jax.device_put(np.array(array if xp is np else array.get()), device)


def test_a_scale_of_one_element_and_details(xp, to_jax):
    logits, target = np.random.default_rng(0).normal(size=(3, 5)).astype("float32"), np.arange(3)
    wanted = torch.tensor(2.0 * logits).double().log_softmax(1).diagonal()
    arrays = [to_jax(xp.asarray(each)) for each in (logits, target, np.float32([2]))]
    out = xp.zeros(3, "float32")
    fusedops.cross_entropy(*arrays[:2], scale=arrays[2], reduction="none", out=out)
    assert out.tolist() == pytest.approx((-wanted).tolist(), rel=1e-5)
    _, details = fusedops.token_logprobs(*arrays[:2], details=("argmax",), out=(out, out.copy()))
    assert details["argmax"].tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_tracers_are_refused(jax, transform):
    function = getattr(jax, transform)(lambda x: fusedops.logsumexp(x, -1, out=np.zeros(2)))
    with pytest.raises(TypeError, match=r"^input is of type \w+Tracer"):
        function(jax.numpy.ones((2, 3)))


@pytest.mark.parametrize("name", NAMES)
def test_out_is_refused(xp, to_jax, name):
    case = case_of(name, xp)
    outs = [xp.full_like(each, 7) for each in case.run()]
    outs[-1] = to_jax(outs[-1])
    with pytest.raises(RuntimeError, match=r"^out\S* is of type \w+, which is immutable"):
        case.run(outs)
    assert all(bool((each == 7).all()) for each in outs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_advice_for_a_missing_out_works(xp, to_jax, name, dtype):
    case = case_of(name, xp, dtype)
    arrays = {key: to_jax(each) for key, each in case.arrays.items()}
    with pytest.raises(TypeError, match="out=") as refusal:
        case.run(**arrays)
    advised = re.findall("NumPy array|CuPy array|tensor", str(refusal.value))
    assert advised[0] == ("NumPy array" if xp is np else "CuPy array")
    outs = [xp.zeros(each.shape, "float32") for each in case.expected]
    results = case.run(outs, **arrays)
    if "tensor" in advised:
        outs = [torch.zeros(each.shape, device="cpu" if xp is np else "cuda") for each in outs]
        results += [each.cpu().numpy() for each in case.run(outs, **arrays)]
    for result, expected in zip(results, case.expected * len(advised), strict=True):
        assert_near(result, expected, 2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
@pytest.mark.parametrize("ending", ["dropped", "deleted"])
def test_an_input_outlives_its_kernel(xp, to_jax, ending):
    stream, zeros = torch.cuda.Stream(), to_jax(xp.zeros((64, 1024), "float32"))
    out = torch.zeros(64, device="cuda")
    for cycles in (1, 2 * 10**9):  # the first round loads every kernel
        torch.cuda.synchronize()
        x = (zeros + 1).block_until_ready()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
            fusedops.logsumexp(x, 1, out=out)
        if ending == "deleted":
            x.delete()
        del x
        others = [(zeros + 100).block_until_ready() for _ in range(8)]
    assert not stream.query() and len(others) == 8
    stream.synchronize()
    assert_near(out.cpu().numpy(), torch.ones(64, 1024, dtype=torch.float64).logsumexp(1), 2e-6)
