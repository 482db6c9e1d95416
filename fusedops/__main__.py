"""`python -m fusedops`: shows the build, then checks and times a logsumexp across ranks."""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from . import _C, __version__, logsumexp

SHAPE = (4, 10, 32)
TOLERANCE = 5e-7
CALLS = 2000


def _microseconds(call: Callable[[], object], wait: Callable[[], None]) -> float:
    def batch() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        return (time.perf_counter() - start) * 1e6 / CALLS

    return statistics.median(batch() for _ in range(5))


def _report(
    x: Any, exact: Any, peer: str, theirs: Callable[[], object], wait: Callable[[], None]
) -> int:
    error = float(abs(logsumexp(x, 0) - exact).max())
    right = error <= TOLERANCE
    print(f"call:     logsumexp(x, dim=0), x of shape {SHAPE} in float32")
    print(f"error:    {error:.1e} against float64, {'ok' if right else 'WRONG'}")
    print(f"fusedops: {_microseconds(lambda: logsumexp(x, 0), wait):.1f} us a call")
    print(f"{peer + ':':9} {_microseconds(theirs, wait):.1f} us a call")
    return 0 if right else 1


def _with_pytorch() -> int:
    import torch

    has_gpu = torch.cuda.is_available()
    on_gpu = has_gpu and bool(_C.CUDA_ARCHITECTURES)
    unused = " (this build can't use the GPU)" if has_gpu else ""
    print(f"device:   {torch.cuda.get_device_name() if on_gpu else 'CPU' + unused}")
    x = torch.randn(SHAPE, generator=torch.manual_seed(0)).to("cuda" if on_gpu else "cpu")
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    return _report(x, x.double().logsumexp(0), "PyTorch", lambda: torch.logsumexp(x, 0), wait)


def _with_numpy() -> int:
    import numpy

    print("device:   CPU (PyTorch is not installed)")
    x = numpy.random.default_rng(0).standard_normal(SHAPE, dtype=numpy.float32)
    reduce = numpy.logaddexp.reduce
    return _report(x, reduce(x.astype(float)), "NumPy", lambda: reduce(x), lambda: None)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fusedops",
        description="Shows what was built, then checks and times a small logsumexp.",
        epilog="It needs PyTorch or NumPy. The exit status is 1 if the result is wrong.",
    )
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    parser.parse_args()
    cuda = _C.CUDA_ARCHITECTURES
    built = f"CPU and CUDA (architectures {cuda})" if cuda else "CPU only, built without nvcc"
    print(f"build:    fusedops {__version__}, {built}")
    print(f"CPU:      {_C.instruction_sets()[0]}")
    if importlib.util.find_spec("torch"):
        return _with_pytorch()
    if importlib.util.find_spec("numpy"):
        return _with_numpy()
    print("There is no array library to run it with: install torch or numpy.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
