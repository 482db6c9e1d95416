"""Makes a public function one node of a graph, when torch.fx calls it with proxies."""

import inspect
from collections.abc import Callable
from typing import Any

from .public import REQUIRED


def record(tracer: Any, function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """`variables` is the function's locals()."""
    first, *others = inspect.signature(function).parameters.values()
    given = {
        each.name: variables[each.name]
        for each in others
        if variables[each.name] is not each.default and variables[each.name] is not REQUIRED
    }
    return tracer.create_proxy("call_function", function, (variables[first.name],), given)
