"""`pytest benchmarks` prints one table. --benchmark-json=FILE saves it."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pytest
import torch
from report import Row, table
from timing import copy_bandwidth

ROUNDS = 7
Clocks = dict[str, Callable[[], float]]
_rows: list[Row] = []
_own_seconds = [0.0]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--no-peers", action="store_true", help="time large calls against the floor only"
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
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
        benchmark.extra_info.update(asdict(row), card=torch.cuda.get_device_name())
    _rows.extend(rows)


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats() -> list[object]:
    """No groups, so that pytest-benchmark leaves the printing to the summary below."""
    return []


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _rows:
        card, bandwidth = torch.cuda.get_device_name(), copy_bandwidth() / 1e6
        terminalreporter.section(f"{card}, PyTorch {torch.__version__}, copy {bandwidth:.2f} TB/s")
        for line in table(_rows):
            terminalreporter.write_line(line)
