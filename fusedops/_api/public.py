"""Marks what `fusedops` exports."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
# The default of an argument that may be left out only for its second spelling.
REQUIRED: Any = object()


def public(function: Function) -> Function:
    """A pickle names a function's module, so that must be one that will not move.

    help() shows a REQUIRED argument with no default.
    """
    function.__module__ = "fusedops"
    signature = inspect.signature(function)
    shown = [
        each.replace(default=each.empty) if each.default is REQUIRED else each
        for each in signature.parameters.values()
    ]
    function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
    return function
