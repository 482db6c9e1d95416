"""Times each workload under other plans than the planner's: `python benchmarks/tune.py [TEXT]`.

TEXT keeps the workloads whose name holds it. Figures are times over the floor, best first.
"""

import itertools
import sys
from collections.abc import Iterator

import torch
from harness.timing import Call, copy_bandwidth, device_time
from harness.workloads import FUSED, LOGSUMEXP, NEIGHBOURS, SOFTMAX, Workload

from fusedops import _plans

SHOWN = (
    "strategy",
    "access",
    "threads",
    "lanes",
    "splits",
    "join",
    "resident_tiles",
    "shared_bytes",
)


def variations(chosen: dict, length: int) -> Iterator[dict]:
    near = [int(chosen["lanes"] * factor) for factor in (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)]
    lanes_to_try = [lanes for lanes in near if 1 <= lanes <= min(256, length)]
    splits_to_try = {max(1, int(chosen["splits"] * f)) for f in (0.25, 0.5, 0.75, 1, 1.5, 2, 4)}
    walk = chosen["strategy"] if chosen["strategy"] in ("rows", "columns") else None
    for tiles in (1, 2, 4):
        yield {"resident_tiles": tiles}
    for threads in (64, 128, 256):
        yield {"strategy": "registers", "threads": threads}
        for lanes in (1, 2, 4, 8, 16, 32):
            yield {"strategy": "short_rows", "threads": threads, "lanes": lanes}
        for strategy, lanes, thread_bytes in itertools.product(
            ("packed", "panels", "staged"), (1, 4, 8, 16, 32), (128, 256, 384)
        ):
            sizes = {"threads": threads, "lanes": lanes, "thread_bytes": thread_bytes}
            yield {"strategy": strategy, **sizes}
        for lanes, strategy in itertools.product(
            lanes_to_try, [walk] if walk else ["rows", "columns"]
        ):
            team = {"strategy": strategy, "threads": threads, "lanes": lanes}
            yield team
            if length >= 64 * lanes:
                for splits, join in itertools.product(splits_to_try, ("cluster", "grid")):
                    yield {**team, "splits": splits, "join": join}


def sweep(call: Call, floor: float, length: int) -> None:
    def describe() -> str:
        return " ".join(str(_plans.last()[key]) for key in SHOWN)

    with _plans.forced():
        times = {"planned": min(device_time(call, 3) for _ in range(3))}
        chosen, planned = _plans.last(), describe()
    for choices in variations(chosen, length):
        with _plans.forced(**choices):
            call()
            if describe() not in times:
                times[describe()] = device_time(call, 3)
    print(f"  planned {times.pop('planned') / floor:.3f} {planned}")
    for plan, time in sorted(times.items(), key=lambda item: item[1]):
        print(f"          {time / floor:.3f} {plan}")


def tune(workload: Workload) -> None:
    """For a workload with a backward pass, only that pass."""
    inputs = workload.inputs()
    function = workload.ours()
    result = function(*inputs)
    moved = workload.floor_bytes(inputs, result)
    upstream = torch.randn_like(result)

    def call() -> object:
        if workload.backward:
            return torch.autograd.grad(result, inputs[0], upstream, retain_graph=True)
        return function(*inputs)

    if workload.backward:
        moved -= inputs[0].nbytes + result.nbytes
    print(workload, flush=True)
    sweep(call, moved / copy_bandwidth(), workload.shape[workload.dim])


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)
    print(torch.cuda.get_device_name(), "columns:", *SHOWN)
    for each in [*LOGSUMEXP, *SOFTMAX, *FUSED, *NEIGHBOURS]:
        if "".join(sys.argv[1:]) in str(each):
            tune(each)
