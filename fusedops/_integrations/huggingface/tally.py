"""Counts a patched model's calls, and warns once if it trains and has never been fused."""

import warnings
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from fusedops._integrations.status import Status
from fusedops._torch.base.private import is_exporting

_FUSED_CALLS, _UNFUSED_CALLS, _REASON, _IS_QUIET = range(4)  # a tally's entries
FUSED, NO_LABELS, EVALUATING, BYPASSED = range(4)  # how a call went
_REASONS = [
    None,
    "it was called without labels, as Trainer does under label_smoothing_factor or "
    "compute_loss_func: pass labels, and for smoothing use patch(model, label_smoothing=...) and "
    "leave label_smoothing_factor at 0",
    "it was called in eval() mode: call model.train(), or use patch(model, evaluation=True)",
    "its backbone ran and its head did not, as under TRL's trainers: for those, use "
    "fusedops.trl.enable() in place of patch",
]


def new_tally() -> Any:
    """An array, since torch.compile would compile again for each value of a Python int."""
    return numpy.zeros(4, numpy.int64)


def status_of(tally: Any) -> Status:
    calls = int(tally[_FUSED_CALLS]), int(tally[_UNFUSED_CALLS])
    return Status(True, *calls, _REASONS[tally[_REASON]])


def _add(tally: Any, way: int) -> None:
    tally[_FUSED_CALLS if way == FUSED else _UNFUSED_CALLS] += 1
    if way != FUSED:
        tally[_REASON] = way


def _note_training(tally: Any, way: int, *_gradient: Any) -> None:
    was_quiet, tally[_IS_QUIET] = tally[_IS_QUIET], True
    if way != FUSED and not was_quiet:
        message = "fusedops.transformers.patch has had no effect on this model's training, since"
        warnings.warn(f"{message} {_REASONS[way]}", stacklevel=1)


@torch.library.custom_op("fusedops::_count_call", mutates_args=["tally"])
def _count_in_graph(tally: Tensor, way: int, has_gradients: bool) -> None:
    _add(tally.numpy(), way)
    if has_gradients:
        _note_training(tally.numpy(), way)


def _differentiable(output: Any) -> list[Tensor]:
    if isinstance(output, dict):
        output = list(output.values())
    values = output if isinstance(output, (list, tuple)) else [output]
    return [each for each in values if isinstance(each, Tensor) and each.requires_grad]


def count(tally: Any, way: int, output: Any) -> None:
    """An unfused call is taken for training only once backward reaches its output."""
    if torch.compiler.is_compiling():
        if not is_exporting():
            _count_in_graph(torch.from_numpy(tally), way, len(_differentiable(output)) > 0)
        return
    _add(tally, way)
    for each in [] if tally[_IS_QUIET] else _differentiable(output):
        if way == FUSED:
            _note_training(tally, way)
        else:
            each.register_hook(partial(_note_training, tally, way))
