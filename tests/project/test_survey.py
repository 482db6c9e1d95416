"""The survey of drawn shapes, on tiny draws."""

import importlib
import json
import sys
from pathlib import Path

import pytest

import fusedops


@pytest.fixture
def survey(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(importlib.import_module("harness.timing"), "SHORTEST_HOST_BATCH", 1e-9)
    path = tmp_path / "rows.json"

    def run(*flags):
        tiny = ["--device=cpu", "--megabytes=0.01", f"--json={path}"]
        monkeypatch.setattr(sys, "argv", ["survey.py", *tiny, *flags])
        status = importlib.import_module("survey").main()
        return status, capsys.readouterr().out, json.loads(path.read_text())["rows"]

    return run


@pytest.mark.parametrize(("name", "operators"), [("plain", 4), ("wide", 6)])
def test_every_draw_is_right_and_timed(survey, name, operators):
    status, printed, rows = survey(f"--set={name}", "--draws=60")
    assert not status, printed
    assert len(rows) == 60 and all(row["fusedops"] > 0 and row["pytorch"] > 0 for row in rows)
    assert len({row["kinds"]["operator"][0] for row in rows}) == operators
    assert "60 draws over the floor" in printed and "By layout" in printed


def off_in_one_result(right, x, *args, **options):
    result = right(x, *args, **options).clone()
    result.view(-1)[0] += 0.1
    return result


def off_in_the_gradient(right, x, *args, **options):
    return right(x + (x - x.detach()) / 2, *args, **options)


def raising(*_, **__):
    raise RuntimeError("planted\nin two lines")


@pytest.mark.parametrize(
    ("planted", "fault"),
    [(off_in_one_result, "result 0"), (off_in_the_gradient, "gradient 0"), (raising, "planted")],
)
def test_a_planted_fault_is_reported_and_the_run_goes_on(survey, monkeypatch, planted, fault):
    right = fusedops.softmax
    monkeypatch.setattr(fusedops, "softmax", lambda *a, **k: planted(right, *a, **k))
    status, printed, rows = survey("--draws=60", "--only=+bwd", "--no-peers")
    assert status and fault in printed and all("+bwd" in row["case"] for row in rows)
    for row in rows:
        assert bool(row.get("fault")) == row["case"].startswith("softmax"), row
    assert {bool(row.get("fault")) for row in rows} == {False, True}
