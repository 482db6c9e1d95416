"""A stand-in back end that runs each job on the NEON kernels, cross-compiled, under qemu-user."""

import ctypes
import fcntl
import shutil
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

from build_support.compiling import compile_all
from build_support.host_code import c_units
from fusedops import _C, _plans

ROOT = Path(__file__).resolve().parents[2]
COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
OPERATORS = [name for name in vars(_C) if hasattr(_C, f"try_{name}")]
OPERATORS += ["merge_attention_backward", "logsumexp_backward_sums", "softmax_backward_sums"]
OPERATORS += [name for name in vars(_C) if name.startswith(("tokens_", "linear", "soft_"))]
MERGE = 1


def is_available():
    return all(map(shutil.which, (COMPILER, QEMU)))


def build():
    folder = ROOT / "build/neon"
    folder.mkdir(parents=True, exist_ok=True)
    flags = [
        COMPILER,
        "-std=c11",
        "-O3",
        "-ffp-contract=off",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{ROOT}/csrc",
    ]
    sources = [
        *(ROOT / "csrc/cpu").rglob("*.c"),
        ROOT / "csrc/core/convert.c",
        ROOT / "csrc/core/error.c",
        ROOT / "csrc/core/layout.c",
        ROOT / "csrc/plan/sums/dims.c",
        ROOT / "tests/support/neon_server.c",
    ]
    with (folder / "lock").open("w") as lock:  # test processes may get here together
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = compile_all(c_units(sources, flags, "aarch64"), folder)
        # Beside the old one, which another process may be running.
        subprocess.run(
            [COMPILER, "-static", *objects, "-lm", "-o", folder / "new"],
            check=True,
            capture_output=True,
        )
        return (folder / "new").replace(folder / "server")


class Server:
    def __init__(self):
        self.process = subprocess.Popen(
            [QEMU, build()], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        name, *numbers = self.process.stdout.readline().split()
        assert name == b"neon"
        *self._job_bytes, self._words_at = map(int, numbers)
        self._storages = []
        runner = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 4)
        self._callbacks = [runner(lambda _, limits, *rest: bool(ctypes.memset(limits, 0, 20)))]
        self._callbacks += [
            runner(lambda job, *_, kind=kind: self._run(kind, job))
            for kind in range(len(self._job_bytes))
        ]
        *entries, sums, soft = [ctypes.cast(each, ctypes.c_void_p) for each in self._callbacks]
        entries += [None, None, sums, soft]  # it has no products and no fused head
        self._table = (ctypes.c_void_p * len(entries))(*entries)

    def _run(self, kind, job):
        regions = [(job, self._job_bytes[kind]), *self._storages]
        if kind == MERGE:
            words, table = struct.unpack("iP", ctypes.string_at(job + self._words_at, 16))
            regions.append((table, 8 * words))
        numbers = [kind, job, len(regions), *[number for region in regions for number in region]]
        contents = [ctypes.string_at(*region) for region in regions]
        self.process.stdin.write(struct.pack(f"{len(numbers)}Q", *numbers) + b"".join(contents))
        self.process.stdin.flush()
        for start, size in regions:
            answer = self.process.stdout.read(size)
            assert len(answer) == size, "the NEON kernels crashed"
            ctypes.memmove(start, answer, size)
        return True

    def _noting_storages(self, operator):
        def call(*args):
            leaves = torch.utils._pytree.tree_leaves(args)
            leaves += [getattr(each, "weight", None) for each in args]  # a vocabulary's
            storages = [each.untyped_storage() for each in leaves if torch.is_tensor(each)]
            self._storages = {
                (each.data_ptr(), each.nbytes()) for each in storages if each.nbytes()
            }
            return operator(*args)

        return call

    @contextmanager
    def standing_in(self):
        with ExitStack() as stack:
            for name in vars(_C):
                if name in OPERATORS or name.startswith("try_"):
                    stand_in = (
                        self._noting_storages(getattr(_C, name))
                        if name in OPERATORS
                        else lambda *_: None
                    )
                    stack.enter_context(mock.patch.object(_C, name, stand_in))
            stack.enter_context(_plans.forced(backend=ctypes.addressof(self._table)))
            yield
