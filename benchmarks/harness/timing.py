"""The clocks. Each returns microseconds a call, for one batch."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

Call = Callable[[], object]
HEAD_START_CYCLES = 500_000  # for each call


def device_time(call: Call, calls: int = 10) -> float:
    """Launches back to back, between two CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues the batch, so that a slow host leaves no gaps in it.
    torch.cuda._sleep(HEAD_START_CYCLES * calls)
    call()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def wall_time(call: Call, calls: int = 2000) -> float:
    """Many calls, with one wait at the end."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def graph_clock(call: Call, calls: int = 100) -> Callable[[], float]:
    """Captures the calls in one CUDA graph, and times its replays."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return lambda: device_time(graph.replay) / calls


@cache
def copy_bandwidth() -> float:
    """Bytes read and written a microsecond, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    times = [device_time(lambda: target.copy_(source)) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)


def extra_gibibytes(call: Callable[[], Sequence[torch.Tensor]]) -> float:
    """The most memory that a call holds, beyond the gradients that it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(each.nbytes for each in call())
    return (torch.cuda.max_memory_allocated() - before - gradients) / 2**30
