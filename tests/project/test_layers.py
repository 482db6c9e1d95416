"""Imports and includes follow the layers in docs/architecture.md, and folders stay small."""

import ast
import graphlib
import re
from pathlib import Path, PurePath

import pytest

ROOT = Path(__file__).parents[2]
MOST_FILES = 20  # a header and its source count as one
INCLUDE_PATH = ["csrc", "cuda", "cuda/device"]

# A layer may use itself, those that it lists, and whatever they may use. A file is in the longest
# entry that it matches. Each folder that a * matches is a layer of its own.
LAYERS = {
    "fusedops/_C.pyi": [],
    "fusedops/_plans.py": ["fusedops/_C.pyi"],
    "fusedops/_spec": ["fusedops/_C.pyi"],
    "fusedops/_arrays": ["fusedops/_spec"],
    "fusedops/_torch/base": ["fusedops/_spec"],
    "fusedops/_torch/parallel": ["fusedops/_torch/base"],
    "fusedops/_torch/logits": ["fusedops/_torch/parallel", "fusedops/_plans.py"],
    "fusedops/_torch/ops/*": ["fusedops/_torch/logits"],
    "fusedops/_torch/sharded": ["fusedops/_torch/ops/*"],
    "fusedops/_torch": ["fusedops/_torch/sharded"],
    "fusedops/_api": ["fusedops/_arrays", "fusedops/_torch"],
    "fusedops/_integrations": ["fusedops/_api"],
    "fusedops": ["fusedops/_integrations"],
    "csrc/core": [],
    "csrc/plan": ["csrc/core"],
    "csrc/cpu": ["csrc/plan"],
    "csrc/ops": ["csrc/plan"],
    "csrc/ops/*": ["csrc/ops"],
    "csrc/python": ["csrc/ops/*"],
    "cuda/runtime": ["csrc/plan"],
    "cuda/device": ["cuda/runtime"],
    "cuda/tiles": ["cuda/device"],
    "cuda/skeletons": ["cuda/tiles"],
    "cuda/gemm": ["cuda/device"],
    "cuda/ops/*": ["cuda/skeletons", "cuda/gemm"],
    "cuda/emulator": ["cuda/gemm", "csrc/cpu"],
    "cuda": ["cuda/ops/*", "cuda/emulator"],
}
# The head's steps run the passes over logits.
BETWEEN_FAMILIES = {
    ("csrc/ops/linear", "csrc/ops/tokens"),
    ("csrc/ops/linear", "csrc/ops/soft"),
    ("cuda/ops/linear", "cuda/ops/tokens"),
}


def layer_of(file):
    """Its entry in LAYERS, and the folder that the entry stands for."""
    places = [file, *file.parents] if str(file) in LAYERS else file.parents
    for place in places:
        for entry in (str(place), f"{place.parent}/*"):
            if entry in LAYERS:
                return entry, str(place)
    raise AssertionError(f"{file} is in no layer")


def below(entry):
    return {each for listed in LAYERS[entry] for each in (listed, *below(listed))}


def first_file(root, candidates):
    found = [path.resolve() for path in candidates if path.is_file()]
    return found[0].relative_to(root.resolve()) if found else None


def imported(root, file):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse((root / file).read_text())):
        if isinstance(node, ast.Import):
            modules = [[PurePath(*each.name.split("."))] for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else PurePath()
            module = start.joinpath(*(node.module or "").split("."))
            modules = [[module / each.name, module] for each in node.names]
        else:
            continue
        for options in modules:
            ends = ".py", ".pyi", "/__init__.py"
            yield first_file(root, [root / f"{each}{end}" for each in options for end in ends])


def included(root, file):
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', (root / file).read_text(), re.M):
        yield first_file(root, [root / folder / name for folder in (file.parent, *INCLUDE_PATH)])


def uses(root):
    """For each source file, the project's files that it names."""
    graph = {}
    for top, suffixes, read in [
        ("fusedops", {".py"}, imported),
        ("csrc", {".c", ".h"}, included),
        ("cuda", {".cu", ".cuh", ".cpp", ".h"}, included),
    ]:
        for path in (root / top).rglob("*"):
            if path.suffix in suffixes:
                file = path.relative_to(root)
                graph[file] = set(read(root, file)) - {None}
    return graph


def against_the_layers(graph):
    found = []
    for file, targets in graph.items():
        entry, folder = layer_of(file)
        for target in targets:
            its_entry, its_folder = layer_of(target)
            is_allowed = its_entry in below(entry) or (folder, its_folder) in BETWEEN_FAMILIES
            if its_folder != folder and not is_allowed:
                found.append(f"{file} -> {target}")
    return sorted(found)


def circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return {str(file) for file in error.args[1]}
    return None


def crowded(root):
    tops = [
        "benchmarks",
        "build_support",
        "csrc",
        "cuda",
        "docs",
        "examples",
        "fusedops",
        "scripts",
        "tests",
    ]
    folders = [
        each for top in tops for each in (root / top).glob("**/") if each.name != "__pycache__"
    ]
    sizes = {
        each: len({path.stem for path in each.iterdir() if path.is_file()}) for each in folders
    }
    return {str(each.relative_to(root)): size for each, size in sizes.items() if size > MOST_FILES}


def test_the_tree():
    graph = uses(ROOT)
    assert {layer_of(each)[0] for targets in graph.values() for each in targets} >= {
        "fusedops/_spec",
        "csrc/core",
        "cuda/device",
    }
    assert against_the_layers(graph) == []
    assert circle(graph) is None
    assert crowded(ROOT) == {}


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("file", "text", "target"),
    [
        ("fusedops/_spec/a.py", "from fusedops._arrays import b", "fusedops/_arrays/b.py"),
        ("fusedops/_torch/a.py", "def f():\n import fusedops._api.b", "fusedops/_api/b.py"),
        ("fusedops/_torch/a.py", "from fusedops import softmax", "fusedops/__init__.py"),
        ("fusedops/_torch/a.py", "from .._arrays.b import c", "fusedops/_arrays/b.py"),
        ("fusedops/_torch/ops/x/a.py", "from ..y import b", "fusedops/_torch/ops/y/b.py"),
        ("csrc/core/a.h", '#include "plan/b.h"', "csrc/plan/b.h"),
        ("csrc/ops/a.c", '#include "ops/merge/b.h"', "csrc/ops/merge/b.h"),
        ("csrc/ops/tokens/a.c", '#include "../linear/b.h"', "csrc/ops/linear/b.h"),
        ("cuda/tiles/a.cuh", '#include "skeletons/b.cuh"', "cuda/skeletons/b.cuh"),
        ("cuda/ops/merge/a.cu", "#include <ops/b.h>", "csrc/ops/b.h"),
    ],
)
def test_a_planted_use_is_caught(tmp_path, file, text, target):
    plant(tmp_path, {file: text, target: ""})
    assert against_the_layers(uses(tmp_path)) == [f"{file} -> {target}"]


@pytest.mark.parametrize(
    "files",
    [
        {"fusedops/a.py": "from . import b", "fusedops/b.py": "def f():\n from .a import g"},
        {"csrc/core/a.h": '#include "core/b.h"', "csrc/core/b.h": '#include "a.h"'},
    ],
)
def test_a_planted_circle_is_caught(tmp_path, files):
    plant(tmp_path, files)
    assert circle(uses(tmp_path)) == set(files)


def test_a_crowded_folder_is_caught(tmp_path):
    plant(tmp_path, {f"tests/a/{i}.py": "" for i in range(MOST_FILES + 1)})
    assert crowded(tmp_path) == {"tests/a": MOST_FILES + 1}
