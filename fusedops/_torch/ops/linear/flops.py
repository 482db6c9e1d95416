"""Tells FlopCounterMode about operators whose products it can't see."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from fusedops._torch.base import private
from fusedops._torch.base.operator import Operator

_FORMULAS: dict[Any, Callable[..., int]] = {}


def register(operator: Operator, count: Callable[[Any], int]) -> None:
    """`count` takes the operator's call."""

    def formula(*args: Any, **_: Any) -> int:
        return count(operator.signature.record(args))

    packet = operator.registered.overloadpacket
    _FORMULAS[packet] = formula
    # It is not imported for this, since it loads Triton.
    if module := sys.modules.get("torch.utils.flop_counter"):
        module.register_flop_formula(packet, get_raw=True)(formula)


def join_counters() -> bool:
    """A counter copies the formulas when it is made, which may be before ours were there.

    Returns whether there are modes, and all of them only count.
    """
    modes: list[Any] = [] if torch.compiler.is_compiling() else private.dispatch_modes()
    if not modes:
        return False
    tables = [getattr(getattr(mode, "counter", None), "flop_registry", None) for mode in modes]
    for table in tables:
        if table is not None:
            table.update(_FORMULAS | table)
    return None not in tables
