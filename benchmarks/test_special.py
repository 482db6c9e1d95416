"""fusedops.special beside SciPy on the CPU, and its weights beside the floor on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from harness.checks import most_error
from harness.report import Race
from harness.timing import batches_of, copy_bandwidth, host_time

from fusedops import special

CALLS = {
    "logsumexp": ("logsumexp", None),
    "logsumexp, signed b": ("logsumexp", slice(None)),
    "logsumexp, signed b along the axis": ("logsumexp", slice(1, None)),
    "softmax": ("softmax", None),
    "log_softmax": ("log_softmax", None),
}


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(1024, 4096), (4, 32)], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_against_scipy(race: Race, call: str, shape: tuple[int, ...], dtype: str) -> None:
    name, dims_of_b = CALLS[call]
    random, options = np.random.default_rng(0), {}
    x = random.standard_normal(shape, dtype=dtype)
    if dims_of_b:
        # Mostly of one sign, so that no sum cancels to less than its roundings.
        b = random.standard_normal(shape[dims_of_b], dtype=dtype) - 1
        options = {"b": b, "return_sign": True}
    libraries = {"fusedops": special, "SciPy": pytest.importorskip("scipy.special")}
    calls = {key: partial(getattr(each, name), x, 1, **options) for key, each in libraries.items()}
    name = f"CPU special.{call} {'x'.join(map(str, shape))} {dtype}"
    row = race(name, calls, calls["SciPy"](), batches_of(host_time), 64 * np.finfo(dtype).eps)
    row.aim("SciPy", row.peers["SciPy"], 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_broadcast", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((8192, 16384), 1), ((8192, 16384), 0), ((1 << 21, 64), 1), ((1 << 22, 21), 1)],
    ids=str,
)
def test_weights_on_a_gpu(
    race: Race,
    shape: tuple[int, ...],
    axis: int,
    is_broadcast: bool,
    dtype: torch.dtype,
) -> None:
    weights_shape = [1 if is_broadcast and d != axis else size for d, size in enumerate(shape)]
    a = torch.randn(shape, dtype=dtype, device="cuda")
    b = torch.rand(weights_shape, dtype=dtype, device="cuda") - 1
    call = partial(special.logsumexp, a, axis, b, return_sign=True)
    logs = (a.double() + (-b.double()).log()).logsumexp(axis)
    name = f"special.logsumexp {list(shape)} axis {axis}, b {weights_shape}, {dtype}"
    reference = logs, -torch.ones_like(logs)
    row = race(name, {"fusedops": call}, reference, most_error=most_error(dtype))
    row.aim_at_floor(a.nbytes + b.nbytes + 2 * logs.numel() * a.itemsize, copy_bandwidth(), 1.25)
