"""The other libraries, each at its defaults and, under a name with a plus, at its best.

A peer's function imports its library when called, so that a broken one fails as a peer.
"""

import importlib.util
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch

Function = Callable[..., Any]
PACKAGES = {
    "PyTorch": "torch",
    "compile": "torch",
    "compile+": "torch",
    "QuACK": "quack",
    "QuACK+": "quack",
    "Liger": "liger_kernel",
    "Liger+": "liger_kernel",
    "TRL": "trl",
    "CCE": "cut_cross_entropy",
    "CCE+": "cut_cross_entropy",
    "FlashInfer": "flashinfer",
}
# What mode="max-autotune" does to reductions and pointwise kernels. Products stay with cuBLAS.
TUNED = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(PACKAGES[peer]) is not None


def call_named(name: str, *operands: Any, **options: Any) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(import_module(module), function)(*operands, **options)


def named(name: str, **options: Any) -> Function:
    return partial(call_named, name, **options)


def peers_of(
    chosen: Collection[str], formula: Function, others: Mapping[str, Function] | None = None
) -> dict[str, Function]:
    """Those that were chosen, of PyTorch's formula, its compiled forms and the others."""
    torch.compiler.reset()
    compiled = partial(torch.compile, formula, fullgraph=True, dynamic=False)
    every = {"PyTorch": formula, "compile": compiled(), "compile+": compiled(options=TUNED)}
    return {name: each for name, each in {**every, **(others or {})}.items() if name in chosen}
