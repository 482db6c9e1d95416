"""fusedops.special beside SciPy, on NumPy's arrays."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytest
from harness.report import Row
from harness.timing import host_time

from fusedops import special

pytestmark = pytest.mark.cpu
CALLS = {
    "logsumexp": ("logsumexp", None),
    "logsumexp, signed b": ("logsumexp", slice(None)),
    "logsumexp, signed b along the axis": ("logsumexp", slice(1, None)),
    "softmax": ("softmax", None),
    "log_softmax": ("log_softmax", None),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(1024, 4096), (4, 32)], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_against_scipy(
    race: Callable[..., Row], call: str, shape: tuple[int, ...], dtype: str
) -> None:
    name, dims_of_b = CALLS[call]
    random, options = np.random.default_rng(0), {}
    x = random.standard_normal(shape, dtype=dtype)
    if dims_of_b:
        # Mostly of one sign, so that no sum cancels to less than its roundings.
        b = random.standard_normal(shape[dims_of_b], dtype=dtype) - 1
        options = {"b": b, "return_sign": True}
    libraries = {"fusedops": special, "SciPy": pytest.importorskip("scipy.special")}
    calls = {key: partial(getattr(each, name), x, 1, **options) for key, each in libraries.items()}
    np.testing.assert_allclose(calls["fusedops"](), calls["SciPy"](), rtol=64 * np.finfo(dtype).eps)
    row = race(
        f"CPU special.{call} {'x'.join(map(str, shape))} {dtype}",
        {key: partial(host_time, each) for key, each in calls.items()},
    )
    row.aim("SciPy", row.peers["SciPy"], 1)
