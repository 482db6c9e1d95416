"""Real processes on loopback. Each runs the checks of one module in ranks/."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fusedops

ROOT = Path(__file__).parents[2]
PATHS = ROOT, ROOT / "tests/support", ROOT / "tests/parallel"
SECONDS = 240
ON_GPU = [pytest.mark.gpu]
GROUPS = [
    ("gloo", "cpu", 2),
    ("gloo", "cpu", 3),
    pytest.param("gloo", "cuda", 2, marks=ON_GPU),
    pytest.param("nccl", "cuda", 1, marks=ON_GPU),
]


def run_together(commands, folder, **more):
    """Fails as soon as one process does, or when the time is up."""
    paths = os.pathsep.join([*map(str, PATHS), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **more}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            for command in commands
        ]
    deadline, codes = time.monotonic() + SECONDS, [None]
    try:
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    printed = (folder / "log").read_text()
    assert codes == [0] * len(commands), printed
    return printed


@pytest.mark.parametrize(("backend", "device", "size"), GROUPS)
def test_ranks(tmp_path, backend, device, size):
    # DTensor's own collectives can't take CUDA tensors over gloo.
    modules = ["sharded"] if (backend, device) == ("gloo", "cuda") else ["sharded", "dtensors"]
    modules += ["options"] * (size < 3)
    program = [
        sys.executable,
        "-m",
        "ranks.main",
        backend,
        device,
        str(tmp_path / "store"),
        str(size),
    ]
    printed = run_together([[*program, str(rank), *modules] for rank in range(size)], tmp_path)
    assert printed.count("checks passed") == size * len(modules)


@pytest.mark.parametrize(("backend", "device", "size"), GROUPS)
def test_ranks_that_differ(tmp_path, backend, device, size):
    program = [sys.executable, "-m", "ranks.main", backend, device, str(tmp_path / "store")]
    commands = [[*program, str(size), str(rank), "unlike"] for rank in range(size)]
    assert run_together(commands, tmp_path).count("checks passed") == size


def test_the_fused_head_across_ranks(tmp_path, head_device):
    program = [
        sys.executable,
        "-m",
        "ranks.main",
        "gloo",
        head_device,
        str(tmp_path / "store"),
        "2",
    ]
    printed = run_together([[*program, str(rank), "fused_head"] for rank in range(2)], tmp_path)
    assert printed.count("checks passed") == 2


def test_a_mesh_of_two_dims(tmp_path):
    program = [sys.executable, "-m", "ranks.main", "gloo", "cpu", str(tmp_path / "store"), "4"]
    printed = run_together([[*program, str(rank), "dtensors"] for rank in range(4)], tmp_path)
    assert printed.count("checks passed") == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_example(tmp_path, device):
    size, visible = ("2", {"CUDA_VISIBLE_DEVICES": ""}) if device == "cpu" else ("1", {})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = run_together([[*torchrun, "examples/vocab_parallel.py"]], tmp_path, **visible)
    assert "relative difference" in printed


def test_there_must_be_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        fusedops.distributed.logsumexp(torch.ones(3))
