"""The C sources as units: the CPU's kernels once for each instruction set and width."""

import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from .compiling import Unit

# As SETS in csrc/cpu/backend.c. Only the kernels get these flags: the rest must run anywhere.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx512": ["-mavx512f", "-mavx512dq", "-mfma"],
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
    },
    "aarch64": {"neon": []},
}


def variants(source: Path, machine: str | None = None) -> dict[str, list[str]]:
    """The flags of each build of a source, by a suffix for its object."""
    if "csrc/cpu/ops/" not in source.as_posix():
        return {"": []}
    machine = machine or sysconfig.get_platform().rpartition("-")[2]
    sets = {**INSTRUCTION_SETS.get(machine, {}), "portable": []}
    return {
        f"_{name}_fp{8 * size}": [
            *flags,
            f'-DFO_ISA_HEADER="cpu/isa/{name}.h"',
            f"-DFO_REAL_BYTES={size}",
        ]
        for name, flags in sets.items()
        for size in (4, 8)
    }


def c_units(
    sources: Iterable[Path], command: Sequence[str], machine: str | None = None
) -> list[Unit]:
    return [
        Unit(source, [*command, *flags], variant)
        for source in sources
        for variant, flags in variants(source, machine).items()
    ]
