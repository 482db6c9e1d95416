"""The other ways to compute a workload."""

import importlib.util

import torch
from torch import Tensor

from .workloads import Function, Workload

# Liger-Kernel holds a row in one block, and refuses longer ones.
LIGER_LONGEST_ROW = 65536


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def peers_of(workload: Workload) -> dict[str, Function]:
    peers = {"PyTorch": workload.pytorch(), "compile": compiled(workload.pytorch())}
    plain_softmax = workload.operator == "softmax" and not workload.mask and workload.dim == -1
    fits = workload.shape[-1] <= LIGER_LONGEST_ROW
    if plain_softmax and fits and is_installed("liger_kernel"):
        from liger_kernel.ops.softmax import LigerSoftmaxFunction

        peers["Liger"] = LigerSoftmaxFunction.apply
    return peers


def merge_formula(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    lse = lses.logsumexp(0)
    return ((lses - lse).exp()[..., None] * outputs).sum(0).to(outputs.dtype), lse
