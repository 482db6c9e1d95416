"""For scripts/check-abi: a CPU-only copy of the package, built with another Python's headers."""

import shutil
import subprocess
import sys
from pathlib import Path

from .compiling import Unit, compile_all
from .extension import WARNINGS, c_flags
from .host_code import c_units


def build(headers: str, folder: Path) -> None:
    flags = [*c_flags([]), *WARNINGS, "-Werror", "-fPIC", "-DNDEBUG"]
    bindings = sorted(Path("csrc/python").rglob("*.c"))
    others = sorted(set(Path("csrc").rglob("*.c")) - set(bindings))
    units = [Unit(path, ["cc", "-O2", "-isystem", headers, *flags]) for path in bindings]
    objects = compile_all(units, folder / "objects")
    # These include no header of Python's, so all builds share them.
    objects += compile_all(c_units(others, ["cc", *flags]), folder.parent / "objects")
    package = folder / "fusedops"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree("fusedops", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    libraries = ["-lm", "-ldl", "-lpthread"]
    subprocess.run(
        ["cc", "-shared", *objects, *libraries, "-o", package / "_C.abi3.so"], check=True
    )


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
