"""One measurement, and the table of them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .checks import Step
from .peers import PACKAGES
from .timing import extra_gibibytes

PEERS = [*PACKAGES, "SciPy", "NumPy"]


@dataclass
class Row:
    name: str
    microseconds: float
    peers: dict[str, float]  # their microseconds
    floor: float | None = None
    terabytes_a_second: float | None = None
    # Each candidate's peak GiB beyond the gradients.
    memory: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # each candidate's, against a reference
    failures: dict[str, str] = field(default_factory=dict)  # why a peer has no time
    # For each target: what it is measured against, our time over that, and the most it may be.
    targets: list[tuple[str, float, float]] = field(default_factory=list)

    def aim(self, against: str, microseconds: float | None, most: float | None) -> None:
        if microseconds is not None and most is not None:
            self.targets.append((against, self.microseconds / microseconds, most))

    def aim_at_floor(
        self, moved_bytes: int, bytes_a_microsecond: float, most: float | None
    ) -> None:
        self.floor = moved_bytes / bytes_a_microsecond
        self.terabytes_a_second = moved_bytes / self.microseconds / 1e6
        self.aim("floor", self.floor, most)

    def aim_at_peers(self, most: float | None) -> None:
        self.aim("fastest peer", min(self.peers.values(), default=None), most)

    def weigh(self, steps: Mapping[str, Step]) -> None:
        self.memory = {name: extra_gibibytes(steps[name]) for name in self.errors}

    def aim_at_memory(self, gibibytes: float) -> None:
        self.targets.append(("memory", self.memory["fusedops"] / gibibytes, 1))

    def cells(self) -> list[str]:
        def ratio(other: float | None) -> str:
            return f"{self.microseconds / other:.2f}" if other else ""

        misses = [
            f"{got:.3f} x {name} > {most:.3g}" for name, got, most in self.targets if got > most
        ]
        return [
            self.name,
            f"{self.microseconds:.{2 if self.microseconds < 100 else 0}f}",
            f"{self.terabytes_a_second:.2f}" if self.terabytes_a_second else "",
            ratio(self.floor),
            *["fails" if peer in self.failures else ratio(self.peers.get(peer)) for peer in PEERS],
            f"{self.memory['fusedops']:.3f}" if self.memory else "",
            "missed: " + ", ".join(misses) if misses else "met",
        ]

    def notes(self) -> list[str]:
        """What the table has no room for: the peers' memory and errors, and their failures."""
        figures = [
            f"{name} {most:.2f} GiB, error {self.errors[name]:.1e}"
            for name, most in self.memory.items()
        ]
        failures = [f"  {name} fails: {why}" for name, why in self.failures.items()]
        has_news = failures or len(figures) > 1
        return [f"{self.name}: {'; '.join(figures)}", *failures] if has_news else []


Race = Callable[..., Row]


def table(rows: list[Row]) -> list[str]:
    """Markdown lines. A column with a slash is our time over that one's."""
    head = ["Call", "us", "TB/s", "/ floor", *[f"/ {peer}" for peer in PEERS], "GiB", "Target"]
    lines = [head, *[row.cells() for row in rows]]
    lines = [
        list(each)
        for each in zip(
            *[column for column in zip(*lines, strict=True) if any(column[1:])], strict=True
        )
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = len(head[-1])
    lines.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
