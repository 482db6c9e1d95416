"""What the build makes of its tools, which scripts stand in for."""

import runpy
import sys
import sysconfig
from pathlib import Path

import pytest

from build_support import toolchain

SETUP = Path(__file__).parents[2] / "setup.py"
REMEDY = "builds for sm_75 and later: point CUDA_HOME at an older toolkit.*FUSEDOPS_CUDA_ARCHS=none"


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def script(name, lines):
        path = tmp_path / name
        path.write_text("#!/bin/sh\n" + "".join(f"echo {line}\n" for line in lines))
        path.chmod(0o755)
        return str(path)

    def with_cards(cards, named=""):
        script("nvidia-smi", cards)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("FUSEDOPS_CUDA_ARCHS", named)
        return toolchain.choose_architectures(script("nvcc", ["sm_75", "sm_80", "sm_90", "sm_100"]))

    return with_cards


@pytest.mark.parametrize(
    ("cards", "named", "chosen"),
    [
        (["9.0", "7.5", "9.0"], "", ["75", "90"]),
        ([], "", ["80", "90+PTX"]),
        (["12.0"], "", ["80", "90+PTX"]),
        (["7.0"], "8.0;100+PTX", ["80", "100+PTX"]),
    ],
)
def test_cards_to_build_for(choose, cards, named, chosen):
    assert choose(cards, named) == chosen


@pytest.mark.parametrize(
    ("cards", "named", "message"),
    [
        (["7.0", "6.1"], "", f"This machine's GPU is sm_70, but .*nvcc {REMEDY}"),
        (["9.0"], "90;7.0+PTX", f"FUSEDOPS_CUDA_ARCHS names sm_70, but .*nvcc {REMEDY}"),
        ([], "120", "names sm_120, which .*nvcc does not know: expected one of 75, 80, 90, 100"),
        ([], "hopper", "FUSEDOPS_CUDA_ARCHS is 'hopper': expected a list"),
    ],
)
def test_cards_that_nvcc_cannot_build_for(choose, cards, named, message):
    with pytest.raises(SystemExit, match=message):
        choose(cards, named)


def test_one_cards_own_instructions(choose):
    flags = toolchain.architecture_flags(choose([], "90a+PTX"))
    assert flags == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_an_old_card_beside_a_usable_one_is_left_out_aloud(choose, capsys):
    assert choose(["6.1", "9.0"]) == ["90"]
    assert "leaving out a GPU that is sm_61" in capsys.readouterr().err


def test_a_free_threaded_python(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=r"is a free-threaded Python.*use a Python with the GIL"):
        runpy.run_path(str(SETUP))
