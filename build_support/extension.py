"""The build_ext command: C through the host compiler, CUDA through nvcc if there is one."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from . import toolchain
from .compiling import Unit, compile_all
from .host_code import c_units

WARNINGS = ["-Wall", "-Wextra"]


def _warnings_are_errors() -> bool:
    return os.environ.get("FUSEDOPS_WERROR") == "1"


def _from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def c_flags(architectures: list[str]) -> list[str]:
    """What the C sources need, for the compiler and for clang-tidy."""
    flags = ["-std=c11", "-Icsrc", "-isystem", sysconfig.get_path("include")]
    flags += ["-DPy_LIMITED_API=0x030A0000"]
    flags += [f'-DFO_DLPACK_HEADER="{toolchain.find_dlpack_header()}"']
    if architectures:
        flags += [f'-DFO_CUDA_ARCHITECTURES="{" ".join(architectures)}"']
    return flags


def _c_command(architectures: list[str]) -> list[str]:
    command = [*_from_environment("CC", "cc"), *c_flags(architectures), *WARNINGS, "-Wpedantic"]
    command += [
        "-O3",
        "-ffp-contract=off",
        "-fPIC",
        "-fvisibility=hidden",
        *_from_environment("CFLAGS"),
    ]
    return command + ["-Werror"] * _warnings_are_errors()


def _cuda_command(nvcc: str, architectures: list[str]) -> list[str]:
    host_flags = [*WARNINGS, "-Wno-missing-field-initializers", "-fPIC", "-fvisibility=hidden"]
    command = [nvcc, "-std=c++17", "-O3", "-Icsrc", "-Icuda", "-Icuda/device"]
    command += [f"-Xcompiler={','.join(host_flags)}"]
    command += toolchain.architecture_flags(architectures)
    command += ["-Xfatbin=-compress-all"]
    return command + ["-Werror=all-warnings", "-Xcompiler=-Werror"] * _warnings_are_errors()


def _cuda_units(nvcc: str, architectures: list[str]) -> list[Unit]:
    """A folder named hopper is for sm_90a alone. Other cards never launch its kernels."""
    has_hopper = any(each.removesuffix("+PTX") in ("90", "90a") for each in architectures)
    command = _cuda_command(nvcc, architectures) + ["-DFO_HOPPER"] * has_hopper
    for_hopper = [*_cuda_command(nvcc, ["90a"]), "-Icuda/gemm/hopper"]
    sources = sorted(Path("cuda").rglob("*.cu"), reverse=True)
    return [
        Unit(path, for_hopper if path.parent.name == "hopper" else command)
        for path in sources
        if has_hopper or path.parent.name != "hopper"
    ]


class BuildExtension(build_ext):
    def build_extension(self, extension: Extension) -> None:
        nvcc = toolchain.find_nvcc()
        architectures = toolchain.choose_architectures(nvcc) if nvcc else []
        units, libraries = [], ["-lm", "-ldl", "-lpthread"]
        if nvcc:
            print(f"fusedops: building for CUDA architectures {', '.join(architectures)}")
            units += _cuda_units(nvcc, architectures)
            libraries += [f"-L{folder}" for folder in toolchain.cuda_library_folders(nvcc)]
            # Hidden, so that this runtime and the framework's own never mix.
            libraries += ["-lcudart_static", "-Wl,--exclude-libs,ALL"]
            libraries += ["-lstdc++", "-lrt"]
        else:
            print("fusedops: no nvcc to use, so building the CPU back end alone", file=sys.stderr)
        units += c_units(map(Path, extension.sources), _c_command(architectures))

        # Not build_temp: pip makes that anew for each editable install.
        objects = compile_all(units, Path("build/objects"))
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        linker = [*_from_environment("CC", "cc"), "-shared", *_from_environment("LDFLAGS")]
        subprocess.run([*linker, *objects, *libraries, "-o", str(target)], check=True)
