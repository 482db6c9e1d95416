"""Finds nvcc, the cards to build for and DLPack's header."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

DEFAULT_ARCHITECTURES = "80;90+PTX"


def find_nvcc() -> str | None:
    if os.environ.get("FUSEDOPS_CUDA_ARCHS", "").lower() == "none":
        return None
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc"]
    return next(filter(None, map(shutil.which, [*candidates, "/usr/local/cuda/bin/nvcc"])), None)


def _output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout + done.stderr


def cuda_library_folders(nvcc: str) -> list[str]:
    """Asks nvcc, since the one on PATH may be a link or a wrapper script."""
    settings = _output_of(nvcc, "--dryrun", "-x", "cu", "-E", os.devnull)
    folders = re.findall(r'"-L([^"]+)"', settings)
    folders += [f"{top}/lib" for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE)]
    return [folder for folder in folders if Path(folder, "libcudart_static.a").exists()]


def _present_architectures(nvcc: str) -> str:
    cards = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", cards)}
    known = set(map(int, re.findall(r"sm_(\d+)", _output_of(nvcc, "--list-gpu-code"))))
    # A card that is newer than nvcc runs the default build's PTX.
    return ";".join(map(str, sorted(present))) if present <= known else ""


def choose_architectures(nvcc: str) -> list[str]:
    """Entries such as 90 or 90+PTX."""
    wanted = os.environ.get("FUSEDOPS_CUDA_ARCHS") or _present_architectures(nvcc)
    entries = re.findall(r"[^;, ]+", (wanted or DEFAULT_ARCHITECTURES).replace(".", ""))
    if not entries or not all(re.fullmatch(r"\d{2,3}(\+PTX)?", entry) for entry in entries):
        raise SystemExit(
            f"FUSEDOPS_CUDA_ARCHS is {wanted!r}: expected a list like 80;90+PTX, or none"
        )
    return entries


def architecture_flags(entries: list[str]) -> list[str]:
    flags = []
    for entry in entries:
        number = entry.removesuffix("+PTX")
        code = f"sm_{number}" if entry == number else f"[sm_{number},compute_{number}]"
        flags.append(f"-gencode=arch=compute_{number},code={code}")
    return flags


def find_dlpack_header() -> Path:
    """Looks inside the packages without importing them."""
    for package, header in (
        ("tvm_ffi", "include/dlpack/dlpack.h"),
        ("torch", "include/ATen/dlpack.h"),
    ):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or []:
            path = Path(folder, header)
            if path.exists() and "DLPackExchangeAPI" in path.read_text():
                return path
    raise SystemExit(
        "DLPack's header was not found: install apache-tvm-ffi, or torch 2.10 or later"
    )
