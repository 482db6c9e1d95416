"""fusedops.transformers.patch under FSDP2, in real processes."""

import sys

import pytest
from test_distributed import ON_GPU, run_together


@pytest.mark.parametrize(
    ("backend", "device", "size"),
    [("gloo", "cpu", 2), pytest.param("nccl", "cuda", 1, marks=ON_GPU)],
)
def test_language_models(tmp_path, backend, device, size):
    pytest.importorskip("peft")
    program = [sys.executable, "-m", "ranks.main", backend, device, str(tmp_path / "store")]
    commands = [[*program, str(size), str(rank), "language_models"] for rank in range(size)]
    assert run_together(commands, tmp_path).count("checks passed") == size
