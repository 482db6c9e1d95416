"""Fills the manual's tables, and draws its chart, from the runs in benchmarks/results.

A table is filled if it follows the mark below. A line's key is the comment in it, or else its first
cell: a benchmark's row, or a survey's file. Cells under other headings are left alone.
"""

import json
import re
import statistics
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
MARK = "<!-- benchmarks/tables.py -->"
Record = dict[str, Any]
PEER_NAMES = {"compile": "torch.compile", "compile+": "torch.compile+"}


def time_of(row: Record) -> str:
    time = row["microseconds"]
    return f"{time / 1e3:.3g} ms" if time >= 999.5 else f"{time:.3g} us"


def slowdown(row: Record, peer: str) -> str:
    times = row.get("peers", {}).get(peer, 0) / row["microseconds"]
    return "" if not times else f"{times:.{2 if times < 2 else 1 if times < 20 else 0}f}"


def best_peer(row: Record) -> str:
    peer = min(row["peers"], key=row["peers"].get)
    return f"{slowdown(row, peer)} ({PEER_NAMES.get(peer, peer)})"


def missed(row: Record) -> str:
    misses = [(name, got, most) for name, got, most in row["targets"] if got > most]
    return "; ".join(f"{got:.2f} x {name}, for {most:.2f}" for name, got, most in misses) or "met"


def ratios(survey: Record, whose: str = "fusedops") -> list[float]:
    return sorted(each[whose] for each in survey["rows"])


def slower_than_pytorch(survey: Record) -> str:
    return str(sum(each["fusedops"] > each["pytorch"] for each in survey["rows"]))


def pytorch_slowdown(survey: Record) -> str:
    times = [each["pytorch"] / each["fusedops"] for each in survey["rows"]]
    return f"{statistics.geometric_mean(times):.1f}"


CELLS: dict[str, Callable[[Record], str]] = {
    "Time": time_of,
    "Over the floor": lambda row: (
        f"{row['microseconds'] / row['floor']:.2f}" if "floor" in row else ""
    ),
    "PyTorch": lambda row: slowdown(row, "PyTorch"),
    "torch.compile": lambda row: slowdown(row, "compile"),
    "Best peer": best_peer,
    "GiB": lambda row: f"{row['memory']['fusedops']:.2f}" if "memory" in row else "",
    "Against its target": missed,
    "Draws": lambda survey: str(len(survey["rows"])),
    "Geometric mean": lambda survey: f"{statistics.geometric_mean(ratios(survey)):.2f}",
    "Within 1.10": lambda survey: str(sum(each <= 1.10 for each in ratios(survey))),
    "Over 1.5": lambda survey: str(sum(each > 1.5 for each in ratios(survey))),
    "Worst": lambda survey: f"{ratios(survey)[-1]:.1f}",
    "PyTorch over ours": pytorch_slowdown,
    "Slower than PyTorch": slower_than_pytorch,
}


def records() -> dict[str, Record]:
    found = {}
    for path in sorted((ROOT / "benchmarks/results").glob("*.json")):
        run = json.loads(path.read_text())
        found |= {path.stem: run} if "seed" in run else {row["name"]: row for row in run["rows"]}
    return found


def filled(page: str, known: dict[str, Record]) -> str:
    def table(match: re.Match[str]) -> str:
        head, rule, *lines = [re.split(r" *\| *", line)[1:-1] for line in match[1].splitlines()]
        for cells in lines:
            comment = re.search(r"<!-- (.*) -->", cells[0])
            record = known[comment[1] if comment else cells[0]]
            cells[:] = [
                CELLS[name](record) if name in CELLS else cell
                for name, cell in zip(head, cells, strict=True)
            ]
        return MARK + "\n" + "".join(f"| {' | '.join(each)} |\n" for each in [head, rule, *lines])

    return re.sub(re.escape(MARK) + r"\n((?:\|.*\n)+)", table, page)


def draw(known: dict[str, Record]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusedops"})
    figure, panel = plt.subplots(figsize=(8, 3.5), layout="constrained")
    plain = [run for run in known.values() if run.get("set") == "plain" and run["device"] == "cuda"]
    for run, style in zip(plain, cycle(["-", "--", ":"])):
        for whose, label, colour in (("fusedops", "fusedops", "C0"), ("pytorch", "PyTorch", "C1")):
            panel.plot(ratios(run, whose), style, color=colour, label=f"{label}, {run['card']}")
    ticks = [1, 1.5, 2, 3, 5, 10, 20, 50]
    panel.set(yscale="log", ylim=(0.9, 50), xlabel="draws, sorted", ylabel="time over the floor")
    panel.set_yticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.grid(axis="y")
    panel.legend()
    figure.savefig(ROOT / "docs/survey.svg", metadata={"Date": None})


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text(), records()))
    draw(records())
