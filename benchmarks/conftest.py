"""`pytest benchmarks` prints one table. --results=FILE saves it."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import results
from harness.checks import FLOOR, MOST_ERROR, Step, checked, listed
from harness.peers import PACKAGES, is_installed
from harness.report import Race, Row, table
from harness.timing import batches_of, copy_bandwidth, device_time

ROUNDS = 7
BACK_TO_BACK = batches_of(device_time)
_rows: list[Row] = []
_own_seconds = [0.0]


def peer_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in PACKAGES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PACKAGES)}")
    return names


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--no-peers", action="store_true", help="time large calls against the floor only"
    )
    parser.addoption(
        "--peers",
        type=peer_names,
        default=list(PACKAGES),
        help=f"the peers of large calls, where installed (default: {','.join(PACKAGES)})",
    )
    parser.addoption("--results", type=Path, help="a file for the rows, the card and the versions")


@pytest.fixture
def peers(pytestconfig: pytest.Config) -> list[str]:
    chosen = [] if pytestconfig.getoption("--no-peers") else pytestconfig.getoption("--peers")
    return list(filter(is_installed, chosen))


def pytest_itemcollected(item: pytest.Item) -> None:
    if not item.get_closest_marker("cpu") and not torch.cuda.is_available():
        item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    # A round runs every candidate, but this timer moves only by fusedops' own time for a call.
    item.add_marker(pytest.mark.benchmark(timer=lambda: _own_seconds[0]))


@pytest.fixture
def race(benchmark: Any) -> Race:
    """Checks each candidate, interleaves their batches, and makes a row of their medians."""

    def run(
        name: str,
        steps: Mapping[str, Step],
        reference: Any,
        clock_of: Callable[[Step], Callable[[], float]] = BACK_TO_BACK,
        most_error: float = MOST_ERROR,
        compared: Callable[[Any], list[Any]] = listed,
    ) -> Row:
        errors, failures = checked(steps, reference, most_error, compared)
        clocks = {key: clock_of(step) for key, step in steps.items() if key not in failures}
        times: dict[str, list[float]] = {key: [] for key in clocks}

        def one_round() -> None:
            for key, clock in clocks.items():
                times[key].append(clock())
            _own_seconds[0] += times["fusedops"][-1] * 1e-6

        benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=1)
        medians = {key: statistics.median(each[-ROUNDS:]) for key, each in times.items()}
        own, floor = medians.pop("fusedops"), medians.pop(FLOOR, None)
        _rows.append(Row(name, own, medians, floor, errors=errors, failures=failures))
        return _rows[-1]

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats() -> list[object]:
    """No groups, so that pytest-benchmark leaves the printing to the summary below."""
    return []


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not _rows:
        return
    run = {"copy_gb_s": round(copy_bandwidth() / 1e3)} if torch.cuda.is_available() else {}
    if path := config.getoption("--results"):
        results.write(path, run, map(asdict, _rows))
    notes = (note for row in _rows for note in row.notes())
    for line in [str(results.machine() | run), *table(_rows), "", *notes]:
        terminalreporter.write_line(line)
