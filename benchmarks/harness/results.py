"""A run's rows as a file, with the machine and the versions that made them."""

import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fusedops
from fusedops import _C

DISTRIBUTIONS = (
    "torch",
    "triton",
    "numpy",
    "scipy",
    "transformers",
    "trl",
    "liger-kernel",
    "quack-kernels",
    "cut-cross-entropy",
    "flashinfer-python",
)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return ", ".join([*names[:1], f"{torch.get_num_threads()} threads", _C.instruction_sets()[0]])


def machine() -> dict[str, Any]:
    versions = {
        name: each.version for name in DISTRIBUTIONS for each in metadata.distributions(name=name)
    }
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "processor": processor(),
        "versions": {"fusedops": fusedops.__version__, **versions},
    }


def write(path: Path, run: Mapping[str, Any], rows: Iterable[Mapping[str, Any]]) -> None:
    """A row to a line and five digits to a figure, so that a later run's changes can be read."""

    def line(row: Mapping[str, Any]) -> str:
        rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))
        return json.dumps(
            {key: each for key, each in rounded.items() if each not in (None, {}, [])}
        )

    head = json.dumps({**machine(), **run}).removesuffix("}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + ', "rows": [\n' + ",\n".join(map(line, rows)) + "\n]}\n")
