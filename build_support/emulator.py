"""Builds the CUDA kernels for the host, as a library that exports the CUDA back end's table."""

import fcntl
import subprocess
from pathlib import Path

from .compiling import Unit, compile_all

ROOT = Path(__file__).resolve().parent.parent
# These call NVIDIA's libraries. The emulator's own .cpp files do what it needs of them.
REPLACED = {"runtime", "gemm"}


def build_emulator() -> Path:
    folder = ROOT / "build/emulator"
    folder.mkdir(parents=True, exist_ok=True)
    shared = ["-O1", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/csrc"]
    # The emulator's folder comes first, so that its hardware.cuh hides the real one.
    cxx = ["c++", "-std=c++17", *shared, f"-I{ROOT}/cuda/emulator", f"-I{ROOT}/cuda"]
    cxx += [
        "-DFO_HOPPER",
        "-fno-strict-aliasing",
        "-Wno-maybe-uninitialized",
        "-Wno-missing-field-initializers",
    ]
    cxx += ["-x", "c++"]
    kernels = [
        path for path in sorted(ROOT.glob("cuda/**/*.cu")) if path.parent.name not in REPLACED
    ]
    units = [Unit(path, cxx) for path in [*kernels, *sorted(ROOT.glob("cuda/emulator/*.cpp"))]]
    units += [
        Unit(ROOT / "csrc" / name, ["cc", *shared]) for name in ("core/error.c", "core/convert.c")
    ]
    library = folder / "emulator.so"
    with (folder / "lock").open("w") as lock:  # test processes may get here together
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = compile_all(units, folder)
        newest = max(Path(name).stat().st_mtime_ns for name in objects)
        if not library.exists() or library.stat().st_mtime_ns < newest:
            subprocess.run(["c++", "-shared", *objects, "-o", str(library)], check=True)
    return library
