"""Checks the Python, and finds nvcc, the cards to build for and DLPack's header."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

DEFAULT_ARCHITECTURES = "80;90+PTX"


def check_python() -> None:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            f"{sys.executable} is a free-threaded Python, which can't load an abi3 extension such "
            "as fusedops: use a Python with the GIL, whose version has no 't' at its end"
        )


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


def _too_old(architecture: int, nvcc: str, known: set[int]) -> str:
    return (
        f"sm_{architecture}, but {nvcc} builds for sm_{min(known)} and later: point CUDA_HOME at "
        "an older toolkit that supports the card, or set FUSEDOPS_CUDA_ARCHS=none for the CPU alone"
    )


def _present_architectures(nvcc: str, known: set[int]) -> str:
    cards = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", cards)}
    usable = {card for card in present if card >= min(known, default=0)}
    if present and not usable:
        raise SystemExit(f"This machine's GPU is {_too_old(max(present), nvcc, known)}")
    for card in sorted(present - usable):
        print(f"fusedops: leaving out a GPU that is {_too_old(card, nvcc, known)}", file=sys.stderr)
    # A card that is newer than nvcc runs the default build's PTX.
    return ";".join(map(str, sorted(usable))) if usable <= known else ""


def _check_named(entries: list[str], nvcc: str, known: set[int]) -> None:
    for number in (int(entry.removesuffix("+PTX").removesuffix("a")) for entry in entries):
        if number < min(known):
            raise SystemExit(f"FUSEDOPS_CUDA_ARCHS names {_too_old(number, nvcc, known)}")
        if number not in known:
            raise SystemExit(
                f"FUSEDOPS_CUDA_ARCHS names sm_{number}, which {nvcc} does not know: expected one "
                f"of {', '.join(map(str, sorted(known)))} (with +PTX it also runs on later cards), "
                "or a newer toolkit in CUDA_HOME"
            )


def choose_architectures(nvcc: str) -> list[str]:
    """Entries such as 90, 90a or 90+PTX."""
    known = set(map(int, re.findall(r"sm_(\d+)", _output_of(nvcc, "--list-gpu-code"))))
    named = os.environ.get("FUSEDOPS_CUDA_ARCHS")
    wanted = named or _present_architectures(nvcc, known)
    entries = re.findall(r"[^;, ]+", (wanted or DEFAULT_ARCHITECTURES).replace(".", ""))
    if not entries or not all(re.fullmatch(r"\d{2,3}a?(\+PTX)?", entry) for entry in entries):
        raise SystemExit(
            f"FUSEDOPS_CUDA_ARCHS is {wanted!r}: expected a list like 80;90+PTX, or none"
        )
    if named and known:
        _check_named(entries, nvcc, known)
    return entries


def architecture_flags(entries: list[str]) -> list[str]:
    flags = []
    for entry in entries:
        number = entry.removesuffix("+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry != number:
            # PTX with one card's own instructions would run on no later card.
            virtual = f"compute_{number.removesuffix('a')}"
            flags.append(f"-gencode=arch={virtual},code={virtual}")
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
