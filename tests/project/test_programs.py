"""The examples and `python -m fusedops`, from the checkout and from each way of installing."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import fusedops

ROOT = Path(__file__).parents[2]
SOURCES = ["build_support", "csrc", "cuda", "fusedops"]
FILES = ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def visible(device):
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


@pytest.mark.parametrize("example", ["crf", "sinkhorn", "split_attention"])
def test_example(real_device, example):
    script = f"examples/{example}.py"
    printed = run(sys.executable, script, cwd=ROOT, PYTHONPATH=str(ROOT), **visible(real_device))
    print(printed)
    assert "relative difference" in printed and ("the CPU" in printed) == (real_device == "cpu")


@pytest.mark.parametrize("example", ["finetune", "distil"])
def test_training_a_pretrained_model(example):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs distilgpt2 from the Hugging Face Hub")
    printed = run(sys.executable, f"examples/{example}.py", "4", cwd=ROOT, PYTHONPATH=str(ROOT))
    assert "relative difference" in printed


def test_notebook(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=300)
    assert "image/png" in notebook.cells[-1].outputs[-1].data


@pytest.mark.gpu
def test_notebook_cells_on_a_gpu():
    cells = json.loads((ROOT / "examples/tour.ipynb").read_text())["cells"]
    program = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert run(sys.executable, "-c", program, cwd=ROOT, MPLBACKEND="agg").count("difference") == 6


def test_main(real_device):
    printed = run(sys.executable, "-m", "fusedops", cwd=ROOT, **visible(real_device))
    assert "against float64, ok" in printed and "PyTorch:" in printed
    assert ("device:   CPU" in printed) == (real_device == "cpu")


def test_main_options():
    command = sys.executable, "-m", "fusedops"
    assert run(*command, "--version", cwd=ROOT) == f"fusedops {fusedops.__version__}\n"
    printed = run(*command, "--help", cwd=ROOT)
    assert printed.startswith("usage: python -m fusedops") and "build:" not in printed
    refused = subprocess.run([*command, "--fast"], cwd=ROOT, capture_output=True, text=True)
    assert refused.returncode == 2 and "--fast" in refused.stderr


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A clean copy, to be built without CUDA, which takes seconds."""
    monkeypatch.setenv("FUSEDOPS_CUDA_ARCHS", "none")
    copy = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in FILES:
        shutil.copy(ROOT / name, copy)
    return copy


def distribution(source, kind):
    hook = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    printed = run(sys.executable, "-c", hook, cwd=source)
    (built,) = (source / "dist").iterdir()
    if kind == "wheel":
        assert "-cp310-abi3-" in built.name and "CPU back end alone" in printed
    else:
        with tarfile.open(built) as archive:
            packed = {name.partition("/")[2] for name in archive.getnames()}
        assert {str(path.relative_to(ROOT)) for path in ROOT.glob("cuda/*.cu*")} <= packed
    return str(built)


def repository(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step, cwd=source)
    return f"git+file://{source}"


def install(requirement, folder):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "-t", "site", requirement, cwd=folder)
    return folder / "site"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(source, tmp_path, kind):
    site = install(repository(source) if kind == "git" else distribution(source, kind), tmp_path)
    shutil.rmtree(source)
    printed = run(sys.executable, "-m", "fusedops", cwd=site)
    assert "CPU only" in printed and "against float64, ok" in printed


@pytest.mark.gpu
def test_a_build_without_cuda_says_how_to_get_it(source, tmp_path):
    program = """
import fusedops, torch
try:
    fusedops.logsumexp(torch.ones(3, device="cuda"), 0)
except RuntimeError as error:
    print(error)
"""
    printed = run(sys.executable, "-c", program, cwd=install(str(source), tmp_path))
    assert "built without CUDA" in printed and "rebuild" in printed
