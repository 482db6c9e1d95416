"""What the examples share: the device, and a comparison of two ways to one result."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def _milliseconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    return statistics.median([once() for _ in range(6)][1:])


def compare(
    what: str,
    fused: Callable[[], Sequence[Tensor]],
    plain: Callable[[], Sequence[Tensor]],
    tolerance: float = 1e-3,
) -> None:
    """Prints both times, and fails if the results differ by more than `tolerance`, relatively."""
    pairs = zip(fused(), plain(), strict=True)
    error = (
        torch.stack([(a.double() - b).norm() / b.double().norm() for a, b in pairs]).max().item()
    )
    card = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"{what}, on {card}: relative difference {error:.1e}")
    print(f"  fusedops {_milliseconds(fused):8.2f} ms\n  PyTorch  {_milliseconds(plain):8.2f} ms")
    if not error <= tolerance:
        raise SystemExit(f"the results differ by more than {tolerance}")
