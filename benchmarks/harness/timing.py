"""The clocks. Each returns microseconds a call, for one batch."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

Call = Callable[[], object]
HEAD_START_CYCLES = 500_000  # for each call
SHORTEST_HOST_BATCH = 0.002  # seconds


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


def batches_of(clock: Callable[..., float], *size: float) -> Callable[[Call], Callable[[], float]]:
    return lambda call: partial(clock, call, *size)


def graph_clock(call: Call, calls: int = 100) -> Callable[[], float]:
    """Captures the calls in one CUDA graph, and times its replays."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return lambda: device_time(graph.replay) / calls


@cache
def graph_of_the_pool() -> torch.cuda.CUDAGraph:
    """Keeps a pool of memory alive, so that later graphs don't each allocate and free theirs."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def replay_median(call: Call, calls: int = 5, batches: int = 3) -> float:
    """The median of a graph's replays, each right behind another, on the current stream.

    `torch.cuda.graph` would collect garbage and empty the cache, which takes longer than this.
    """
    call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=graph_of_the_pool().pool())
    try:
        for _ in range(calls):
            call()
    finally:
        graph.capture_end()
    times = []
    for _ in range(batches):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times)


def host_time(call: Call, seconds: float = 0.02) -> float:
    """Calls on the CPU for that long. One thread is charged only for the time that it runs."""
    now = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start, calls, spent = now(), 0, 0.0
    while spent < seconds:
        call()
        calls, spent = calls + 1, now() - start
    return spent * 1e6 / calls


def host_medians(calls: Sequence[Call], rounds: int = 5) -> list[float]:
    """The calls take turns, so that a busy neighbour slows them alike."""
    times = [[host_time(each, SHORTEST_HOST_BATCH) for each in calls] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


@cache
def copy_bandwidth() -> float:
    """Bytes read and written a microsecond, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    times = [device_time(lambda: target.copy_(source)) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)


def extra_gibibytes(call: Callable[[], Sequence[torch.Tensor]]) -> float:
    """The most memory that a call holds, beyond the results and gradients that it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(each.nbytes for each in call())
    return (torch.cuda.max_memory_allocated() - before - gradients) / 2**30
