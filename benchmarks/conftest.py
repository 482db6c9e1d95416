"""`pytest benchmarks` prints one table. --benchmark-json=FILE saves it."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pytest
import torch
from harness.head_peers import PEERS
from harness.report import Row, processor, table
from harness.timing import copy_bandwidth

ROUNDS = 7
Clocks = dict[str, Callable[[], float]]
_rows: list[Row] = []
_own_seconds = [0.0]


def machine() -> str:
    named = f"PyTorch {torch.__version__}, {processor()}"
    if not torch.cuda.is_available():
        return named
    return f"{torch.cuda.get_device_name()}, copy {copy_bandwidth() / 1e6:.2f} TB/s, {named}"


def peer_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)}")
    return names


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--no-peers", action="store_true", help="time large calls against the floor only"
    )
    parser.addoption(
        "--peers",
        type=peer_names,
        default=list(PEERS),
        help=f"the linear forms' peers, where installed (default: {','.join(PEERS)})",
    )


@pytest.fixture
def peers(pytestconfig: pytest.Config) -> list[str]:
    return [] if pytestconfig.getoption("--no-peers") else pytestconfig.getoption("--peers")


def pytest_itemcollected(item: pytest.Item) -> None:
    if not item.get_closest_marker("cpu") and not torch.cuda.is_available():
        item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    # A round runs every candidate, but this timer moves only by fusedops' own time for a call.
    item.add_marker(pytest.mark.benchmark(timer=lambda: _own_seconds[0]))


@pytest.fixture
def race(benchmark: Any) -> Iterator[Callable[[str, Clocks], Row]]:
    """Interleaves the candidates' batches, and makes a row of their medians."""
    rows = []

    def run(name: str, clocks: Clocks) -> Row:
        times: dict[str, list[float]] = {candidate: [] for candidate in clocks}

        def one_round() -> None:
            for candidate, clock in clocks.items():
                times[candidate].append(clock())
            _own_seconds[0] += times["fusedops"][-1] * 1e-6

        benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=1)
        medians = {
            candidate: statistics.median(each[-ROUNDS:]) for candidate, each in times.items()
        }
        rows.append(Row(name, medians.pop("fusedops"), medians))
        return rows[-1]

    yield run
    for row in rows:
        benchmark.extra_info.update(asdict(row), machine=machine())
    _rows.extend(rows)


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats() -> list[object]:
    """No groups, so that pytest-benchmark leaves the printing to the summary below."""
    return []


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _rows:
        terminalreporter.section(machine())
        for line in [*table(_rows), "", *(note for row in _rows for note in row.notes())]:
            terminalreporter.write_line(line)
