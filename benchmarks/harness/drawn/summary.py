"""What a survey comes to."""

import statistics
from collections import defaultdict

from .measure import Outcome

NEAR, FAR = 1.10, 1.5  # times the floor


def line_of(outcome: Outcome) -> str:
    peer = f" (PyTorch {outcome.pytorch:.2f})" if outcome.pytorch else ""
    return f"  {outcome.fusedops:.2f}{peer} {outcome.case}"


def means_by_kind(timed: list[Outcome]) -> list[str]:
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for outcome in timed:
        for group, kinds in outcome.kinds.items():
            for kind in kinds:
                groups[group][kind].append(outcome.fusedops)
    lines = []
    for group, kinds in groups.items():
        means = [(statistics.geometric_mean(each), kind, len(each)) for kind, each in kinds.items()]
        cells = [f"{kind} {mean:.2f} ({count})" for mean, kind, count in sorted(means)]
        lines.append(f"By {group}: {', '.join(cells)}")
    return lines


def against_pytorch(timed: list[Outcome], listed: int) -> list[str]:
    raced = [each for each in timed if each.pytorch]
    if not raced:
        return []
    raced.sort(key=lambda each: each.pytorch / each.fusedops)
    slower = [each for each in raced if each.fusedops > each.pytorch]
    ratios = [each.fusedops / each.pytorch for each in raced]
    head = f"Over PyTorch: geometric mean {statistics.geometric_mean(ratios):.2f}"
    return [f"{head}, worst {ratios[0]:.2f}; slower: {len(slower)}", *map(line_of, slower[:listed])]


def summary(outcomes: list[Outcome], listed: int) -> list[str]:
    """Each list is cut to its `listed` worst."""
    timed = sorted((each for each in outcomes if each.fusedops), key=lambda each: -each.fusedops)
    faults = [f"  {each.case}: {each.fault}" for each in outcomes if each.fault]
    lines = []
    if ratios := [each.fusedops for each in timed]:
        lines = [
            f"{len(ratios)} draws over the floor: "
            f"geometric mean {statistics.geometric_mean(ratios):.3f}, "
            f"median {statistics.median(ratios):.2f}, worst {ratios[0]:.2f}; "
            f"within {NEAR:.2f}: {sum(each <= NEAR for each in ratios)}; "
            f"over {FAR}: {sum(each > FAR for each in ratios)}",
            *map(line_of, timed[:listed]),
            *means_by_kind(timed),
            *against_pytorch(timed, listed),
        ]
    return [*lines, f"Wrong or failed: {len(faults)}", *faults[:listed]]
