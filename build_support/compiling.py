"""Compiles sources in parallel, skipping those whose command and headers are unchanged."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: Sequence[str]  # the compiler first
    variant: str = ""  # tells apart the objects of one source


def _is_current(target: Path, command: str) -> bool:
    try:
        if target.with_suffix(".command").read_text() != command:
            return False
        rule = target.with_suffix(".d").read_text().replace("\\\n", " ").split(":", 1)[1]
        built = target.stat().st_mtime_ns
        needs = (name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", rule))
        return all(os.stat(name).st_mtime_ns <= built for name in needs)
    except (OSError, IndexError):
        return False


def _compile(unit: Unit, folder: Path) -> Path:
    target = folder / f"{'_'.join(unit.source.with_suffix('').parts[-4:])}{unit.variant}.o"
    command = [*unit.flags, "-MMD", "-MF", str(target.with_suffix(".d"))]
    command += ["-c", str(unit.source), "-o", str(target)]
    if not _is_current(target, shlex.join(command)):
        print(f"compiling {unit.source}", flush=True)
        target.with_suffix(".command").unlink(missing_ok=True)
        subprocess.run(command, check=True)
        target.with_suffix(".command").write_text(shlex.join(command))
    return target


def compile_all(units: Sequence[Unit], folder: Path) -> list[str]:
    """Returns the object files. MAX_JOBS limits the compilers that run at once."""
    folder.mkdir(parents=True, exist_ok=True)
    # One more than the cores, so that none idles while the last long kernel file compiles.
    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)) + 1)
    with ThreadPoolExecutor(jobs) as pool:
        return [str(path) for path in pool.map(lambda unit: _compile(unit, folder), units)]
