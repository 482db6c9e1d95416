"""Makes a public function one node of a graph, when torch.fx calls it with proxies."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function) -> Function:
    """A pickled graph imports its functions by name, so that must be the public one."""
    function.__module__ = "fusedops"
    return function


def record(tracer: Any, function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """`variables` is the function's locals()."""
    first, *others = inspect.signature(function).parameters.values()
    given = {
        each.name: variables[each.name]
        for each in others
        if variables[each.name] is not each.default
    }
    return tracer.create_proxy("call_function", function, (variables[first.name],), given)
