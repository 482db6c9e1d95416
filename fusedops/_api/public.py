"""Marks what `fusedops` exports."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function) -> Function:
    """A pickle names a function's module, so that must be one that will not move."""
    function.__module__ = "fusedops"
    return function
