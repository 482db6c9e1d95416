"""Times logsumexp and softmax as the reduced length goes from 2 to 2^20, and charts the result.

python benchmarks/sweep.py measure FILE.json     on a GPU; lists the dips
python benchmarks/sweep.py draw FILE.json FILE.svg
"""

import itertools
import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness.timing import copy_bandwidth, device_time

import fusedops

OPERATORS, DTYPES = ("logsumexp", "softmax"), {"bf16": torch.bfloat16, "fp32": torch.float32}
PLACES = ("first", "middle", "last")
LENGTHS = sorted(
    {n for k in range(1, 21) for n in (2**k, 2**k + 1, 3 * 2 ** (k - 1)) if n <= 2**20}
)
INPUT_BYTES = 512 << 20
MIDDLE_INNER = 128
DIP = 0.8  # of the floor's speed


def shape_and_dim(place: str, length: int, elements: int) -> tuple[tuple[int, ...], int]:
    others = elements // length // MIDDLE_INNER * MIDDLE_INNER
    if place == "middle":
        return (others // MIDDLE_INNER, length, MIDDLE_INNER), 1
    return ((length, others), 0) if place == "first" else ((others, length), 1)


def speed_of(operator: str, values: torch.Tensor, place: str, length: int) -> float:
    shape, dim = shape_and_dim(place, length, len(values))
    input = values[: torch.Size(shape).numel()].view(shape)
    call = partial(getattr(fusedops, operator), input, dim)
    floor = (input.nbytes + call().nbytes) / copy_bandwidth()
    return floor / statistics.median(device_time(call, 3) for _ in range(3))


def measure(path: str) -> None:
    curves = {}
    for name, dtype in DTYPES.items():
        values = torch.randn(INPUT_BYTES // dtype.itemsize, dtype=dtype, device="cuda")
        for operator, place in itertools.product(OPERATORS, PLACES):
            speeds = [round(speed_of(operator, values, place, length), 3) for length in LENGTHS]
            curves[f"{operator} {place} {name}"] = speeds
            dips = [f"{n}: {s:.2f}" for n, s in zip(LENGTHS, speeds, strict=True) if s < DIP]
            print(f"{operator}, {place} dim, {name}: {', '.join(dips) or 'no dip'}")
    card = torch.cuda.get_device_name()
    Path(path).write_text(json.dumps({"card": card, "lengths": LENGTHS, "curves": curves}))


def draw(path: str, chart: str) -> None:
    import matplotlib.pyplot as plt

    sweep: dict[str, Any] = json.loads(Path(path).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusedops"})
    figure, rows = plt.subplots(
        2, 3, figsize=(11, 5), sharex=True, sharey=True, layout="constrained"
    )
    for (operator, place), panel in zip(
        itertools.product(OPERATORS, PLACES), rows.flat, strict=True
    ):
        for name in DTYPES:
            panel.plot(sweep["lengths"], sweep["curves"][f"{operator} {place} {name}"], label=name)
        panel.axhline(DIP, color="grey", linestyle=":")
        panel.set_xscale("log", base=2)
        panel.set(title=f"{operator}, {place} dim", ylim=(0, 1.1))
    rows[0, 0].legend(loc="lower left")
    figure.supxlabel("reduced length")
    figure.supylabel("share of the floor's speed")
    figure.suptitle(sweep["card"])
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    steps = {("measure", 1): measure, ("draw", 2): draw}
    step = steps.get((*sys.argv[1:2], len(sys.argv) - 2))
    sys.exit(__doc__ if step is None else step(*sys.argv[2:]))
